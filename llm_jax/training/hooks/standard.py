"""A run's hooks, in their order."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from llm_jax.runs.metrics import last_rows
from llm_jax.runs.run import Run
from llm_jax.runs.saver import Saver
from llm_jax.settings import durations
from llm_jax.sharding import hosts
from llm_jax.training.hooks.callback import Callback, OnStep
from llm_jax.training.hooks.clocks.accounting import Accounting
from llm_jax.training.hooks.clocks.deadline import Deadline
from llm_jax.training.hooks.clocks.time_limit import TimeLimit
from llm_jax.training.hooks.clocks.timed_saves import TimedSaves
from llm_jax.training.hooks.hook import Hook
from llm_jax.training.hooks.keeping import Keeping
from llm_jax.training.hooks.logging import Logging
from llm_jax.training.hooks.profiling import Profiling
from llm_jax.training.hooks.progress import Meter
from llm_jax.training.hooks.pruning import Pruning
from llm_jax.training.hooks.saving import Saving
from llm_jax.training.hooks.stopping import Stopping
from llm_jax.training.hooks.trackers.identity import tracking_id
from llm_jax.training.hooks.trackers.tracking import Tracking
from llm_jax.training.hooks.trackers.wandb import wandb_tracker
from llm_jax.training.recipes.recipe import Recipe


@contextlib.contextmanager
def standard_hooks(
    recipe: Recipe,
    run: Run,
    mesh: Mesh,
    start: int,
    evaluating: Sequence[Hook],
    on_step: OnStep | None,
    deadline: Deadline,
) -> Iterator[list[Hook]]:
    """A step is timed before it is evaluated, logged before it is saved, and saved before the user's code sees it."""
    hooks: list[Hook] = []
    with contextlib.ExitStack() as stack:

        def add(hook: Hook) -> None:
            hooks.append(stack.enter_context(contextlib.closing(hook)))

        # Opened first and closed last, so that a signal cannot interrupt the last save.
        stopping = stack.enter_context(contextlib.closing(Stopping(recipe.steps)))
        logging = stack.enter_context(contextlib.closing(Logging(recipe, run, start))) if hosts.is_leader() else None
        saver = Saver(run)
        saving = Saving(recipe, saver, stopping, sync_metrics=logging.sync if logging else lambda: None)
        if recipe.time_limit:
            add(TimeLimit(recipe, start, deadline, saver, saving, stopping))
        if isinstance(recipe.checkpoint.every, str):
            add(TimedSaves(durations.seconds(recipe.checkpoint.every), saver, saving, stopping))
        if recipe.profile.start:
            add(Profiling(recipe, run, start, recipe.profile.start))
        add(Meter(recipe, mesh, start))
        add(Accounting(recipe, run, mesh, deadline, _earlier_seconds(run), saving))
        for hook in evaluating:
            add(hook)
        hooks.append(stopping)
        if logging:
            hooks.append(logging)
        if recipe.log.wandb and hosts.is_leader():
            add(Tracking(wandb_tracker(recipe.log.wandb, recipe, tracking_id(run)), recipe, deadline, stopping))
        if recipe.checkpoint.best or recipe.checkpoint.keep_every:
            add(Keeping(recipe, run, saver, saving))
        add(saving)
        if hosts.is_leader():
            add(Pruning(recipe, run, saver))
        if on_step:
            add(Callback(recipe, on_step))
        yield hooks


def _earlier_seconds(run: Run) -> int:
    """The wall time of the last row that an earlier start has left. Only the leader reads the metrics."""
    rows = last_rows(run, 1) if hosts.is_leader() else []
    return hosts.from_leader(math.ceil(rows[0].get("wall_time", 0)) if rows else 0)
