"""A user's `on_step`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from llm_jax.models.transformer import Params
from llm_jax.training.hooks.hook import FinishedStep, Hook
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import model_params

OnStep = Callable[[int, dict[str, float], Params], object]


class Callback(Hook):
    def __init__(self, recipe: Recipe, on_step: OnStep) -> None:
        self._recipe, self._on_step = recipe, on_step

    def pauses_at(self, number: int) -> bool:
        return True

    def after_step(self, step: FinishedStep) -> None:
        assert step.state is not None
        # Copies, since the next step takes the buffers, and the user may keep what they are given. Frozen weights stay.
        trained = jax.tree.map(jnp.copy, step.state["params"])
        params = model_params(self._recipe, step.state | {"params": trained})
        with jax.set_mesh(None):  # The user's own arrays need not suit the run's mesh.
            self._on_step(step.number, dict(step.metrics), params)
