"""The one training step, for every family, for pretraining and fine-tuning, on every mesh."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from llm_jax.layers.config import Execution
from llm_jax.models.build import build
from llm_jax.models.loss import Arrays, LossSums, loss_sums, means, summed_cross_entropy
from llm_jax.models.transformer import Params
from llm_jax.ops.attention import Kernel
from llm_jax.ops.matmul import exact_in_float32
from llm_jax.sharding.axes import constrain, place, sharding, shardings_of
from llm_jax.sharding.hosts import batch_sharding
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.execution import execution_of
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import State, abstract_state, changing_part, fixed_part

Metrics = dict[str, jax.Array]


class Controls(NamedTuple):
    """Arguments rather than constants, so that another seed, rate or number of steps compiles nothing."""

    step: Any  # updates done so far
    seed: Any
    learning_rate: Any

    @classmethod
    def at(cls, step: int, recipe: Recipe) -> "Controls":
        return cls(np.int32(step), np.uint32(recipe.seed), np.float32(recipe.optimizer.rate(step, recipe.steps)))


def _microbatches(tree: Any, count: int) -> Any:
    """Takes every `count`-th row, so that no row leaves its device."""

    def split(array: jax.Array) -> jax.Array:
        array = array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
        return constrain(array, None, "batch")

    return jax.tree.map(split, tree)


def train_step(
    recipe: Recipe, execution: Execution, state: State, batch: Arrays, controls: Controls, frozen: Params | None = None
) -> tuple[State, Metrics]:
    """Sums losses and gradients over microbatches and devices, and divides once by the number of targets.

    `frozen` stands apart from `state`, since the step takes over the buffers of that.
    """
    key = jax.random.fold_in(jax.random.key(controls.seed), controls.step)
    gradient_sums, loss_totals = _summed_gradients(recipe, execution, state["params"], frozen or {}, batch, key)
    with jax.named_scope("optimizer"):
        targets = jnp.maximum(batch["weights"].sum(), 1)
        totals = loss_totals | {"gradient_norm": optax.tree.norm(gradient_sums)}
        metrics = means(totals, targets)
        gradients = recipe.optimizer.clipped_mean(gradient_sums, targets)
        params, optimizer_state = recipe.optimizer.update(
            state["params"], gradients, state["optimizer"], controls.step, controls.learning_rate, metrics["loss"]
        )
    return {"params": params, "optimizer": optimizer_state}, metrics


def _summed_gradients(
    recipe: Recipe, execution: Execution, params: Params, frozen: Params, batch: Arrays, key: jax.Array
) -> tuple[Params, Metrics]:
    module, partition = build(recipe.model, execution), recipe.partition
    layout = shardings_of(place(partition.annotated_trained(), jax.sharding.get_abstract_mesh()))

    def sums(part: Arrays, rows: jax.Array) -> tuple[Params, Metrics]:
        def total(params: Params) -> LossSums:
            return loss_sums(module, partition.join(params, frozen), part, key, recipe.z_loss, rows)

        gradients, losses = jax.grad(total, has_aux=True)(params)
        return jax.lax.with_sharding_constraint(gradients, layout), losses

    def add_microbatch(totals: Any, microbatch: Any) -> tuple[Any, Metrics]:
        gradients, losses = sums(*microbatch)
        return jax.tree.map(jnp.add, totals, gradients), losses

    rows = jnp.arange(recipe.batch_size)
    if recipe.microbatches == 1:  # Spares a second copy of the gradients.
        return sums(batch, rows)
    zeros = jax.lax.with_sharding_constraint(jax.tree.map(jnp.zeros_like, params), layout)
    gradients, losses = jax.lax.scan(add_microbatch, zeros, _microbatches((batch, rows), recipe.microbatches))
    return gradients, jax.tree.map(lambda each: each.sum(0), losses)


def eval_step(recipe: Recipe, execution: Execution, params: Params, batch: Arrays) -> jax.Array:
    """The batch's summed cross-entropy and its number of targets."""
    nats = functools.partial(summed_cross_entropy, build(recipe.model, execution), params)
    with exact_in_float32(execution.dtype):
        sums = jax.lax.map(nats, _microbatches(batch, recipe.microbatches))
    return jnp.stack([sums.sum(), batch["weights"].sum()])


def trace_train_step(
    recipe: Recipe, mesh: Mesh | AbstractMesh, kernels: Mapping[str, Kernel] | None = None
) -> jax.stages.Traced:
    """The step that `train` runs, from shapes alone, with `auto`'s first choice. The devices need not be at hand."""
    recipe = settings_to_try(recipe, mesh, kernels)[0]
    state, replicated = abstract_state(recipe, mesh), sharding([], mesh)
    batch = {
        name: jax.ShapeDtypeStruct(shape, dtype, sharding=batch_sharding(shape, mesh))
        for name, (shape, dtype) in recipe.batch_shapes.items()
    }
    scalar = functools.partial(jax.ShapeDtypeStruct, (), sharding=replicated)
    controls = Controls(step=scalar(np.int32), seed=scalar(np.uint32), learning_rate=scalar(np.float32))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        execution = execution_of(recipe, kernels)
        layouts = (shardings_of(changing_part(state)), replicated)
        step = jax.jit(functools.partial(train_step, recipe, execution), donate_argnums=0, out_shardings=layouts)
        with exact_in_float32(execution.dtype):
            return step.trace(changing_part(state), batch, controls, **fixed_part(state))
