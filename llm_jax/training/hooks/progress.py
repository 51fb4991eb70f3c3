"""What a run shows while it trains."""

import datetime
import time

from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.sharding.chips import peak_flops
from llm_jax.training.estimates.frozen import training_flops
from llm_jax.training.hooks.hook import FinishedStep, Hook
from llm_jax.training.recipes.recipe import Recipe

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to draw a bar on


def seconds_at_peak(recipe: Recipe, mesh: Mesh) -> float | None:
    """Of a step at an MFU of 100%, if the chip is a known one."""
    peak = peak_flops(mesh.devices.flat[0].device_kind)
    if peak is None:
        return None
    return recipe.batch_size * training_flops(recipe) / peak / mesh.size


class Meter(Hook):
    """Measures speed between logged steps, and shows it with the loss."""

    def __init__(self, recipe: Recipe, mesh: Mesh, start: int) -> None:
        self._recipe, self._start, self._steps = recipe, start, recipe.steps
        self._tokens = recipe.batch_size * recipe.length
        self._seconds_at_peak = seconds_at_peak(recipe, mesh)
        self._last_line = -float("inf")
        self._bar = terminal.progress_bar()
        self._bar.start()
        self._task = self._bar.add_task("", total=recipe.steps, completed=start)
        self._timed_step, self._timed_at = start, time.perf_counter()

    def pauses_at(self, number: int) -> bool:
        """The first step takes longer than the rest."""
        return number == self._start + 1

    def after_step(self, step: FinishedStep) -> None:
        self.advance(step.number)
        if self._recipe.logs_at(step.number):
            step.metrics.update(self._report(step.number, step.metrics["loss"]))

    def after_pause(self, number: int) -> None:
        """What hooks did meanwhile, such as an evaluation, is no part of a step's time."""
        self._timed_step, self._timed_at = number, time.perf_counter()

    def close(self) -> None:
        self._bar.stop()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def _report(self, step: int, loss: float) -> dict[str, float]:
        now = time.perf_counter()
        seconds = (now - self._timed_at) / (step - self._timed_step)
        self._timed_step, self._timed_at = step, now
        speed = {"tokens_per_second": self._tokens / seconds}
        line = f"step {step:,}/{self._steps:,}  loss {loss:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        if self._seconds_at_peak:
            speed["mfu"] = self._seconds_at_peak / seconds
            line += f"  MFU {speed['mfu']:.0%}"
        self._bar.update(self._task, description=line)
        if self._bar.disable and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            terminal.note(f"{line}  {datetime.timedelta(seconds=round(seconds * (self._steps - step)))} left")
        return speed
