"""Where a run starts: at its own newest checkpoint, at another run's, from a model's weights, or from nothing."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from llm_jax.runs.base import Base, is_gone, spare_from_pruning
from llm_jax.runs.metrics import tokens_seen
from llm_jax.runs.restoring import restore, restore_step
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import open_model
from llm_jax.sharding import hosts
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.training.fork import Parent
from llm_jax.training.frozen_base import new_base, read_frozen, save_base_if_it_has_no_home, starting_params
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import FROZEN, State, abstract_state, changing_part, initial_state


class Start(NamedTuple):
    step: int  # updates that are done
    state: State
    origin: dict[str, Any] | None  # the `model` and its `step` that the run first started from; None if not recorded
    base: Base | None = None  # where its frozen weights come from


def resume(recipe: Recipe, run: Run, mesh: Mesh, stored: dict[str, Any]) -> Start:
    step, state = restore(run, changing_part(abstract_state(recipe, mesh)))
    start = Start(step, state, stored.get("started_from"))
    has_moved = recipe.init_from != stored.get("init_from") or (recipe.freezes and is_gone(run))
    return _with_frozen(start, recipe, mesh, run, recipe.init_from if has_moved else None)


def fork(recipe: Recipe, mesh: Mesh, parent: Parent) -> Start:
    state = restore_step(parent.run, parent.step, changing_part(abstract_state(recipe, mesh)))
    origin = {"model": str(parent.run), "step": parent.step, "tokens": tokens_seen(parent.config, parent.step)}
    return _with_frozen(Start(parent.step, state, origin), recipe, mesh, parent.run, recipe.init_from)


def _with_frozen(start: Start, recipe: Recipe, mesh: Mesh, run: Run, moved_to: str | None) -> Start:
    """A checkpoint of `run` holds only what was trained."""
    if not recipe.freezes:
        return start
    frozen, base = read_frozen(recipe, mesh, run, moved_to)
    return start._replace(state=start.state | {FROZEN: frozen}, base=base)


def begin(recipe: Recipe, mesh: Mesh) -> Start:
    model = open_model(recipe.init_from) if recipe.init_from else None
    params = starting_params(recipe, mesh, model)
    origin = {"model": model.name, "step": model.step} if model else {"model": None, "step": 0}
    base = new_base(recipe, model, params) if recipe.freezes else None
    return Start(0, initial_state(recipe, mesh, params), origin, base)


def secure_base(recipe: Recipe, run: Run, start: Start, mesh: Mesh, tokenizer: Tokenizer) -> None:
    """Before the first step, so that no checkpoint ever lacks the frozen weights that it leaves out."""
    if start.base is None:
        return
    if hosts.is_leader():
        spare_from_pruning(start.base, run)
    if start.step == 0 and start.origin:
        save_base_if_it_has_no_home(recipe, run, start.origin["step"], mesh, tokenizer)
