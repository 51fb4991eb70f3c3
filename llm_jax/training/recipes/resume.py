"""What may differ when a run is resumed, and what may not."""

from typing import Any

from llm_jax import terminal
from llm_jax.errors import UserError
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import IN_MEMORY
from llm_jax.settings.overrides import flatten
from llm_jax.training.recipes.recipe import Recipe

# These decide what the weights mean or which batches follow. Data and tokenizer are compared by content, not by name.
_FIXED = (
    *("model.", "init_from", "fork_from", "optimizer.name", "lora.", "freeze"),
    *("objective.", "batch_size", "length", "seed", "fingerprints."),
)
_DECIDE_THE_FIGURES = ("eval.batches", "eval.tasks", "data.eval")
_UNREMARKABLE = ("run_dir", "fit_vocabulary")
_RATE_JUMP = 1.1  # A smaller one is not worth a warning.


def stored_recipe(stored: dict[str, Any], source: str) -> Recipe:
    """Parsed again, so that a key added by a later release takes its default."""
    return Recipe.parse({key: stored[key] for key in Recipe.model_fields if key in stored}, source)


def differences(stored: dict[str, Any], recipe: Recipe, fingerprints: dict[str, str]) -> dict[str, str]:
    """A line for each key that differs."""
    earlier = stored_recipe(stored, recipe.run_dir)
    before, now = _keys(earlier, stored.get("fingerprints", {})), _keys(recipe, fingerprints)
    if any(source.objective for source in earlier.data.train + recipe.data.train):
        before, now = before | _objectives_by_source(earlier), now | _objectives_by_source(recipe)
    return {
        key: f"{key}: {before.get(key)} -> {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key) and key not in _UNREMARKABLE
    }


def _keys(recipe: Recipe, fingerprints: dict[str, str]) -> dict[str, Any]:
    """With every axis of the mesh, which a dump leaves out where it is unused."""
    return flatten(recipe.model_dump(mode="json") | {"mesh": dict(recipe.mesh), "fingerprints": fingerprints})


def _objectives_by_source(recipe: Recipe) -> dict[str, Any]:
    """With all their keys, so that a default which is written out is no change."""
    return {
        f"objective.{key} of source {number}": value
        for number, objective in enumerate(recipe.mixture.train, 1)
        for key, value in objective.model_dump(mode="json").items()
    }


def check_resumable(stored: dict[str, Any], recipe: Recipe, fingerprints: dict[str, str]) -> list[str]:
    """Refuses a change to what is fixed, with the difference. Notes the other changes, and gives their keys."""
    earlier = stored_recipe(stored, recipe.run_dir)
    changes = differences(stored, recipe, fingerprints)
    refused = [key for key in changes if key.startswith(_FIXED)]
    if "init_from" in refused and _names_a_stored_base(recipe):  # That is compared by content too.
        refused.remove("init_from")
    if "optimizer.name" in refused:
        earlier.optimizer.check_trainable()  # No key could name it, so this says what is needed.
    if str(earlier.init_from).startswith(IN_MEMORY) and not recipe.init_from:
        raise UserError(
            f"{recipe.run} started from a model in memory. To resume it, give that again as init_from=, "
            f"or train {Run(recipe.run).config_file}."
        )
    if refused:
        other_content = [key for key in refused if key.startswith("fingerprints.")]
        for key in other_content:
            changes[key] = f"the {key.removeprefix('fingerprints.')}'s content is not the same"
        shown = refused + [key for key in changes if other_content and key.startswith("data.")]
        raise UserError(
            f"{recipe.run} was trained with other settings:\n"
            + "".join(f"  {changes[key]}\n" for key in shown)
            + "Undo the change to resume it, or start a new run with another run_dir."
        )
    if changes:
        terminal.note(f"Changed since the last start: {'; '.join(changes.values())}")
    figure = recipe.checkpoint.best
    if figure and figure == earlier.checkpoint.best and any(key in _DECIDE_THE_FIGURES for key in changes):
        terminal.warn(f"The evaluation has changed, but {figure} is still held against its best from before.")
    optimizer = recipe.optimizer
    if "steps" in changes and optimizer.schedule in ("cosine", "linear") and optimizer.decay_steps is None:
        terminal.note("The learning rate now decays to the new last step. Set optimizer.decay_steps to hold it.")
    return list(changes)


def _names_a_stored_base(recipe: Recipe) -> bool:
    return recipe.freezes and recipe.init_from is not None and not recipe.init_from.startswith(IN_MEMORY)


def warn_of_a_rate_jump(earlier: Recipe, recipe: Recipe, start: int) -> None:
    """More steps stretch a schedule that ends at the last one, so its rate goes back up."""
    optimizer, last = recipe.optimizer, min(start, earlier.steps - 1)
    # Both under the present optimizer, since a change to its own keys is meant.
    before, now = optimizer.rate(last, earlier.steps), optimizer.rate(start, recipe.steps)
    if optimizer.rate(last, recipe.steps) <= _RATE_JUMP * before:
        return
    remedies = []
    if optimizer.schedule in ("cosine", "linear") and optimizer.decay_steps is None:
        remedies.append(f"set optimizer.decay_steps={earlier.steps}")
    if last > earlier.steps - optimizer.cooldown_steps:
        remedies.append("lower optimizer.learning_rate, since the cool-down is undone")
    factor = f", {now / before:.3g} times as high" if before else ""
    terminal.warn(
        f"With steps={recipe.steps:,} the learning rate jumps from {before:.3g} to {now:.3g}{factor}. "
        f"To avoid that, {' and '.join(remedies)}."
    )
