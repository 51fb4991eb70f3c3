"""Compiles a run's step with the first of `auto`'s settings that the compiler can fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.errors import RunError
from llm_jax.layers.config import Execution
from llm_jax.models.loss import Arrays
from llm_jax.ops.attention import Kernel
from llm_jax.ops.attention.sequence import uneven_deal
from llm_jax.sharding import hosts
from llm_jax.sharding.memory import SMALLER_STEP, device_capacity, require_room
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.execution import execution_of
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import State, changing_part, fixed_part
from llm_jax.training.step import Controls, Metrics, trace_train_step


class CompiledStep(NamedTuple):
    recipe: Recipe  # with nothing left to `auto`
    execution: Execution
    train: jax.stages.Compiled

    def advance(self, state: State, batch: Arrays, controls: Controls) -> tuple[State, Metrics]:
        changed, metrics = self.train(changing_part(state), batch, controls, **fixed_part(state))
        return changed | fixed_part(state), metrics


def compile_step(recipe: Recipe, mesh: Mesh, kernels: Mapping[str, Kernel] | None = None) -> CompiledStep:
    """Call it inside `jax.set_mesh(mesh)`. All processes take the same settings."""
    settings = settings_to_try(recipe, mesh, kernels)
    for settled in settings:
        execution, is_last = execution_of(settled, kernels), settled is settings[-1]
        terminal.note(f"Compiling the step with {_describe(settled, execution, recipe.left_to_auto)}.")
        compiled = _compile(settled, mesh, kernels)
        if compiled and is_last:
            require_room("A training step", peak_bytes(compiled), mesh, SMALLER_STEP)
        fits = compiled is not None and peak_bytes(compiled) <= device_capacity(mesh)
        if hosts.all_agree(fits) and compiled:
            if waste := uneven_deal(settled.batch_size // settled.microbatches, settled.model.num_heads):
                terminal.warn(waste)
            return CompiledStep(settled, execution, compiled)
        if not is_last:
            terminal.warn("That step does not fit in a device's memory, so auto takes the next setting.")
    raise RunError(f"Out of device memory. {SMALLER_STEP} `llm-jax plan` finds settings that fit.")


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """On one device: the arguments, the block of temporary arrays, and the results that replace no argument."""
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def _compile(recipe: Recipe, mesh: Mesh, kernels: Mapping[str, Kernel] | None) -> jax.stages.Compiled | None:
    """None if the compiler itself finds that the step does not fit, as a TPU's does."""
    try:
        return trace_train_step(recipe, mesh, kernels).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def _describe(settled: Recipe, execution: Execution, left_to_auto: tuple[str, ...]) -> str:
    keys = [
        f"{key}={getattr(settled, key)}{' (auto)' if key in left_to_auto else ''}" for key in ("remat", "microbatches")
    ]
    return f"{', '.join(keys)} and {'scanned' if execution.scan else 'unrolled'} layers"
