"""The loop around the step: batches in, and each step's results out to the hooks."""

import collections
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.sharding import hosts
from llm_jax.sharding.target import platform
from llm_jax.training.compilation import CompiledStep
from llm_jax.training.hooks.hook import LAG, FinishedStep, Hook, require_finite
from llm_jax.training.state import State
from llm_jax.training.step import Controls

_LARGE_SCRATCH_BYTES = 256 << 20


def run_steps(
    step: CompiledStep, state: State, start: int, data: TrainingData, mesh: Mesh, hooks: Sequence[Hook]
) -> State:
    """From the step after `start` to the recipe's last."""
    recipe, lag = step.recipe, _lag(step)
    unread: collections.deque[tuple[int, dict[str, Any], float]] = collections.deque()
    with contextlib.closing(data.batches(start, hosts.local_rows(mesh, recipe.batch_size))) as batches:
        for number in range(start + 1, recipe.steps + 1):
            asked_at = time.perf_counter()
            rows = next(batches)
            data_wait = time.perf_counter() - asked_at
            batch = hosts.global_batch(rows, mesh, recipe.batch_size)
            controls = Controls.at(number - 1, recipe)
            with contextlib.ExitStack() as launch:
                for hook in hooks:
                    launch.enter_context(hook.around_launch(number))
                state, metrics = step.advance(state, batch, controls)
            if recipe.optimizer.follows_schedule:
                metrics["learning_rate"] = controls.learning_rate
            unread.append((number, metrics, data_wait))

            # Asked again for each result, since one may be what makes a hook pause.
            while len(unread) > lag or (unread and any(hook.pauses_at(number) for hook in hooks)):
                oldest, results, waited = unread.popleft()
                finished = FinishedStep(oldest, _read(results, oldest), state if oldest == number else None, waited)
                for hook in hooks:
                    hook.after_step(finished)
            if any(hook.pauses_at(number) for hook in hooks):
                for hook in hooks:
                    hook.after_pause(number)
    return state


def _lag(step: CompiledStep) -> int:
    """On a CPU each queued step holds scratch memory of its own, and a large one gains nothing by being queued."""
    memory: Any = step.train.memory_analysis()
    return 0 if platform() == "cpu" and memory.temp_size_in_bytes > _LARGE_SCRATCH_BYTES else LAG


def _read(results: dict[str, Any], number: int) -> dict[str, float]:
    """Waits for the step. The loss comes first, in the row and as the name of a fault."""
    figures: dict[str, float] = {}
    for name, value in ({"loss": results["loss"]} | results).items():
        if np.ndim(value):  # A vector that a block has sown.
            figures |= {f"{name}/{index}": each for index, each in enumerate(value.tolist())}
        else:
            figures[name] = float(value)
    return {name: require_finite(name.replace("_", " "), value, number) for name, value in figures.items()}
