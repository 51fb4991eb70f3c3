"""A run from start to end: check, prepare, compile, restore or initialise, and train."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh

from llm_jax import interrupts, terminal
from llm_jax.arguments import as_path
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.errors import RunError, UserError
from llm_jax.inference.language_model import LanguageModel
from llm_jax.optimizers.custom import Custom
from llm_jax.runs.metrics import evaluations
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import register_in_memory
from llm_jax.settings.overrides import parse_overrides
from llm_jax.sharding import compilation_cache, hosts
from llm_jax.sharding.ending import ending_together
from llm_jax.sharding.memory import SMALLER_STEP
from llm_jax.sharding.mesh import make_mesh
from llm_jax.storage import StorageError
from llm_jax.training import checks
from llm_jax.training.auto.kernels import choose_kernels
from llm_jax.training.compilation import compile_step
from llm_jax.training.execution import compute_type
from llm_jax.training.fork import Parent, check_fork, find_parent
from llm_jax.training.frozen_base import describe_freezing
from llm_jax.training.hooks.callback import OnStep
from llm_jax.training.hooks.clocks.deadline import Deadline
from llm_jax.training.hooks.evaluating import Evaluating
from llm_jax.training.hooks.hook import Hook
from llm_jax.training.hooks.keeping import check_best
from llm_jax.training.hooks.scoring import Scoring
from llm_jax.training.hooks.standard import standard_hooks
from llm_jax.training.hooks.trackers.identity import tracking_keys
from llm_jax.training.introduction import introduce
from llm_jax.training.load import load_with
from llm_jax.training.loop import run_steps
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.recipes.recipe_data import fit_vocabulary, open_training_data
from llm_jax.training.recipes.resume import check_resumable, stored_recipe, warn_of_a_rate_jump
from llm_jax.training.start import Start, begin, fork, resume, secure_base
from llm_jax.training.state import State, final_params

if TYPE_CHECKING:
    from llm_jax.training.scores.tasks import ScoredTasks


def train(
    recipe: Recipe | str | Path = "t5/tiny",
    *overrides: str,
    optimizer: optax.GradientTransformation | None = None,
    on_step: OnStep | None = None,
    init_from: LanguageModel | str | Path | None = None,
) -> LanguageModel:
    """Trains a recipe, or resumes its run, and gives the trained model. Overrides are `key=value`.

    `optimizer` is any optax transformation, used as it is in place of the recipe's optimizer, rate and clipping.
    `on_step(step, metrics, params)` is called after each step. `init_from` may be a loaded model, which is not changed.
    A `time_limit` counts from this call.
    """
    started = time.monotonic()
    given = parse_overrides(overrides)
    for name, argument in (("optimizer", optimizer), ("init_from", init_from)):
        if argument is not None and name in given:
            raise UserError(f"An override of {name} has no effect beside the argument {name}=. Remove one of them.")
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step should be a function of (step, metrics, params), not {on_step!r:.60}.")
    with interrupts.remembered(), ending_together(), _init_from_name(init_from) as start_name:
        loaded = load_with(recipe, overrides, {"init_from": start_name} if start_name else {})
        if optimizer is not None:
            loaded = loaded.replace(optimizer=Custom.of(optimizer))
        return train_recipe(loaded, started, on_step).model


@contextlib.contextmanager
def _init_from_name(model: LanguageModel | str | Path | None) -> Iterator[str | None]:
    if isinstance(model, LanguageModel):
        stored = model.as_stored()
        with register_in_memory(stored):
            yield stored.name
    else:
        yield None if model is None else as_path("init_from", model, "a loaded model, or a MODEL's path or Hub id")


class Trained(NamedTuple):
    model: LanguageModel
    data: TrainingData


class _Prepared(NamedTuple):
    recipe: Recipe  # with its vocabulary's size
    data: TrainingData
    stored: dict[str, Any] | None  # the config of the run that it resumes
    fingerprints: dict[str, str]
    changed_keys: list[str]
    parent: Parent | None  # of a fork that has no checkpoint of its own yet
    tasks: "ScoredTasks | None"


def train_recipe(recipe: Recipe, started: float, on_step: OnStep | None = None) -> Trained:
    """`started` is the `time.monotonic` from which its time counts."""
    terminal.console.quiet |= not hosts.is_leader()
    compilation_cache.keep_only_if_shared()
    recipe.optimizer.check_trainable()
    run = Run(recipe.run)
    mesh = make_mesh(recipe.mesh.resolve(jax.device_count(), recipe.sharded_dimensions))
    lock = run.claim() if hosts.is_leader() else contextlib.nullcontext()
    with lock, _explained_failures(recipe), jax.set_mesh(mesh):
        hosts.first_fault("")  # The leader may wait longer for a dead run's claim than a first collective would.
        prepared = _prepare(recipe, run, mesh)
        recipe, data = prepared.recipe, prepared.data
        step, state = _train(prepared, run, mesh, on_step, Deadline(recipe, started))
        _report_best_steps(prepared, run)
        options: dict[str, Any] = {"dtype": compute_type(recipe), "trained_length": recipe.length, "step": step}
        params = final_params(recipe, state, mesh)
    model = LanguageModel(recipe.model, params, data.tokenizer, mesh, **options)
    return Trained(model, data)


def _prepare(recipe: Recipe, run: Run, mesh: Mesh) -> _Prepared:
    checks.require_one_run(recipe, run)
    stored = run.config_to_resume()
    parent = find_parent(recipe, recipe.fork_from) if recipe.fork_from and not stored else None
    checks.require_room_for_a_step(recipe, mesh)
    data = open_training_data(recipe, stored)
    recipe = fit_vocabulary(recipe, data.tokenizer)
    recipe.mesh.resolve(mesh.size, recipe.sharded_dimensions)  # The mesh has to divide the vocabulary too.
    checks.require_only_params(recipe)
    checks.warn_of_idle_or_crowded_experts(recipe)
    fingerprints = checks.fingerprints_of(recipe, data, stored)
    changed_keys = []
    if stored:
        changed_keys = check_resumable(stored, recipe, fingerprints)
    elif parent:
        check_fork(parent, recipe, fingerprints)
        checks.check_starting_weights(recipe, str(parent))
    elif recipe.init_from:
        checks.check_starting_weights(recipe, recipe.init_from)
    tasks = _scored_tasks(recipe, data)
    check_best(recipe, tasks.figure_names if tasks else [])
    return _Prepared(recipe, data, stored, fingerprints, changed_keys, parent, tasks)


def _scored_tasks(recipe: Recipe, data: TrainingData) -> "ScoredTasks | None":
    if not recipe.eval.tasks:
        return None
    from llm_jax.training.scores.tasks import ScoredTasks  # Other runs need none of `evaluation`.

    return ScoredTasks(recipe, data.tokenizer, data.reader_version)


def _train(prepared: _Prepared, run: Run, mesh: Mesh, on_step: OnStep | None, deadline: Deadline) -> tuple[int, State]:
    """The last step, and the state after it."""
    recipe, data = prepared.recipe, prepared.data
    choices = choose_kernels(recipe)  # First, since comparing them takes memory that the state will fill.
    introduce(recipe, mesh, data, choices)
    describe_freezing(recipe)
    start = _restore(prepared, run, mesh)
    if start and start.step >= recipe.steps:
        _repair_finished_run(prepared, run, start)
        terminal.note(f"{run} has done {start.step:,} steps already. Raise steps, or choose another run_dir.")
        return start.step, start.state

    step = compile_step(recipe, mesh, {kind: choice.kernel for kind, choice in choices.items()})
    evaluating: list[Hook] = [Evaluating(step, mesh, data)]  # Before anything is written: its rows may be refused.
    if prepared.tasks:
        evaluating.append(Scoring(recipe, mesh, data.tokenizer, prepared.tasks.score))
    start = start or begin(recipe, mesh)
    interrupts.raise_if_any()
    _write_run_files(prepared, run, start)
    secure_base(recipe, run, start, mesh, data.tokenizer)
    with standard_hooks(recipe, run, mesh, start.step, evaluating, on_step, deadline) as hooks:
        state = run_steps(step, start.state, start.step, data, mesh, hooks)
    if hosts.is_leader() and deadline.left >= deadline.untimed_work:
        _report_unigram_loss(recipe, data)
    return recipe.steps, state


def _report_unigram_loss(recipe: Recipe, data: TrainingData) -> None:
    try:
        baseline = data.unigram_loss(recipe.eval.batches)
    except StorageError as error:  # The run is done and saved.
        terminal.warn(f"No unigram loss to compare with: {error}")
        return
    terminal.note(f"A unigram model of the same targets has a held-out loss of {baseline:.3f}.")


def _restore(prepared: _Prepared, run: Run, mesh: Mesh) -> Start | None:
    """None for a run that starts at step 0."""
    recipe = prepared.recipe
    if prepared.stored:
        start, earlier = resume(recipe, run, mesh, prepared.stored), prepared.stored
    elif prepared.parent:
        start, earlier = fork(recipe, mesh, prepared.parent), prepared.parent.config
    else:
        return None
    if start.step < recipe.steps:
        warn_of_a_rate_jump(stored_recipe(earlier, str(run)), recipe, start.step)
    return start


def _report_best_steps(prepared: _Prepared, run: Run) -> None:
    if prepared.tasks and hosts.is_leader():
        for line in prepared.tasks.describe_best_steps(evaluations(run)):
            terminal.note(line)


def _repair_finished_run(prepared: _Prepared, run: Run, start: Start) -> None:
    hosts.all_agree(True)  # Others may still be reading what this replaces.
    if prepared.stored and hosts.is_leader():
        run.tidy(start.step)
        config = prepared.stored
        if start.base:  # It may have moved.
            config = config | {"base": start.base.model_dump(), "init_from": prepared.recipe.init_from}
        if not run.tokenizer_is_whole():
            run.write(config, prepared.data.tokenizer)
        elif config != prepared.stored:
            run.write(config, None)


def _write_run_files(prepared: _Prepared, run: Run, start: Start) -> None:
    """The first change to the run directory. Every refusal comes before it."""
    hosts.all_agree(True)  # Others may still be reading what this replaces.
    if hosts.is_leader():
        resumes = prepared.stored is not None
        if resumes:
            terminal.note(f"Resuming from step {start.step:,}.")
        elif run.metrics_file.exists():
            terminal.note(f"{run} has no checkpoint, so it starts again from step {start.step + 1:,}.")
        if not resumes and start.origin and start.origin["step"]:
            terminal.note(f"Starting from step {start.origin['step']:,} of {start.origin['model']}.")
        run.tidy(start.step)  # First, since it may free the room for the rest.
        if resumes and prepared.changed_keys and prepared.recipe.borrows_its_run:
            _keep_the_other_recipes_end(run, start.step)
        tokenizer = None if resumes and run.tokenizer_is_whole() else prepared.data.tokenizer
        own_keys = {
            "fingerprints": prepared.fingerprints,
            "reader_version": prepared.data.reader_version,
            "started_from": start.origin,
        }
        if start.base:
            own_keys["base"] = start.base.model_dump()
        own_keys |= tracking_keys(prepared.recipe, prepared.stored)
        run.write(prepared.recipe.model_dump(mode="json") | own_keys, tokenizer)
    hosts.all_agree(True)


def _keep_the_other_recipes_end(run: Run, step: int) -> None:
    run.keep(step, "Another recipe went on from this step.")
    terminal.warn(
        f"This recipe inherits run_dir, so it goes on training {run} itself. The checkpoint of step {step} is kept, "
        f"with the recipe until then in {run.spare_config_file(step)}. For a run of its own, give it a run_dir."
    )


@contextlib.contextmanager
def _explained_failures(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(f"Out of device memory. {SMALLER_STEP} `llm-jax plan` finds settings that fit.") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"No room on the disk for {error.filename or recipe.run} ({error.strerror}). Earlier checkpoints are "
            "whole. Make room, then run the same command again."
        ) from error
