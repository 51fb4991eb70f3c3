"""The held-out loss."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.layers.config import Execution
from llm_jax.models.transformer import Params
from llm_jax.sharding import hosts
from llm_jax.training.compilation import CompiledStep
from llm_jax.training.hooks.hook import FinishedStep, Hook, require_finite
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import model_params
from llm_jax.training.step import eval_step


class HeldOutLoss:
    def __init__(self, recipe: Recipe, execution: Execution, mesh: Mesh, data: TrainingData) -> None:
        self._batch_size, self._mesh = recipe.batch_size, mesh
        self._batches = data.eval_batches(recipe.eval.batches, hosts.local_rows(mesh, recipe.batch_size))
        self._eval_step = jax.jit(functools.partial(eval_step, recipe, execution))

    def of(self, params: Params) -> float:
        sums = np.zeros(2)
        for local in self._batches:
            batch = hosts.global_batch(local, self._mesh, self._batch_size)
            sums += np.asarray(self._eval_step(params, batch))
        nats, targets = sums
        return float(nats / targets)


class Evaluating(Hook):
    def __init__(self, step: CompiledStep, mesh: Mesh, data: TrainingData) -> None:
        self._recipe = step.recipe
        self._held_out_loss = HeldOutLoss(step.recipe, step.execution, mesh, data)

    def pauses_at(self, number: int) -> bool:
        return self._recipe.evaluates_at(number)

    def after_step(self, step: FinishedStep) -> None:
        if step.state is None or not self.pauses_at(step.number):
            return
        params = model_params(self._recipe, step.state)
        loss = require_finite("held-out loss", self._held_out_loss.of(params), step.number)
        step.metrics["eval_loss"] = loss
        terminal.note(f"step {step.number:,}/{self._recipe.steps:,}  held-out loss {loss:.3f}")
