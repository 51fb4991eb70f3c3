"""Checkpoints: every so many steps, at the last, when a hook asks for one, and when the run is asked to stop."""

import time
from collections.abc import Callable

from llm_jax.runs.saver import Saver
from llm_jax.training.hooks.hook import FinishedStep, Hook
from llm_jax.training.hooks.stopping import Stopping
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import changing_part


class Saving(Hook):
    def __init__(self, recipe: Recipe, saver: Saver, stopping: Stopping, sync_metrics: Callable[[], None]) -> None:
        self._recipe, self._stopping = recipe, stopping
        self._saver, self._sync_metrics = saver, sync_metrics
        self._requested: set[int] = set()
        self.seconds_waited = 0.0  # in all, for which saves have held up the loop

    def request(self, number: int) -> None:
        """Asks for a checkpoint of a step to come or, from an earlier hook, of the one that the loop has paused at.

        Every process has to ask for the same step.
        """
        self._requested.add(number)

    def pauses_at(self, number: int) -> bool:
        return self._recipe.saves_at(number) or number in self._requested or self._stopping.is_asked

    def after_step(self, step: FinishedStep) -> None:
        self._saver.check()
        if step.state is None or not self.pauses_at(step.number):
            return
        began = time.perf_counter()
        self._sync_metrics()
        self._saver.save(step.number, changing_part(step.state))
        if self._stopping.is_asked:
            self._saver.wait()
        self.seconds_waited += time.perf_counter() - began

    def after_pause(self, number: int) -> None:
        self._requested.discard(number)

    def close(self) -> None:
        self._saver.close()
