"""From a recipe's files or a loaded recipe, and overrides, to a `Recipe`."""

import functools
import os
from pathlib import Path
from typing import Any

from llm_jax import terminal
from llm_jax.arguments import require
from llm_jax.errors import UserError
from llm_jax.models.build import preset_fields
from llm_jax.models.config import ModelConfig
from llm_jax.objectives.base import usual_objective
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import open_model
from llm_jax.settings.idle_keys import report_idle_keys
from llm_jax.settings.imports import import_modules, module_list
from llm_jax.settings.overrides import merge
from llm_jax.sharding.mesh import NAMES
from llm_jax.training.recipes.changes import apply_changes, group, still_given
from llm_jax.training.recipes.files import RecipeFile, as_the_fork_began, read_files
from llm_jax.training.recipes.recipe import LIMITS, Origin, Recipe


def read_recipe(
    source: str | Path | Recipe, changes: dict[str, Any], *, for_training: bool = False
) -> tuple[Recipe, bool]:
    """Also whether it says `mesh: auto`, which leaves its layout for the planner to fill in.

    A stored run may come from anyone, so the modules that it names are imported only `for_training`.
    """
    require("recipe", source, Recipe | str | os.PathLike, "a shipped recipe's name, a file or a loaded recipe")
    if isinstance(source, Recipe):
        import_modules(module_list(changes.get("imports", source.imports)))
        if not changes:
            return source, False
        values, own = _as_written(source, changes), {}
        inherited, borrowed_run_dir = values, source._origin.borrowed_run_dir
    else:
        files = read_files(str(source))
        named = files[-1]
        if files[0].forks:
            files[0] = as_the_fork_began(files[0], _run_dir(files, changes))
        if for_training or not named.stored or "imports" in changes:
            import_modules(_modules(files, changes))  # First, since merging looks names up.
        values = {"run_dir": f"runs/{named.name}"} | functools.reduce(apply_changes, [file.values for file in files])
        own = {} if named.stored or named.shipped else named.values
        inherited = functools.reduce(apply_changes, [file.values for file in files[:-1]], {})
        borrows = named.copied or ("run_dir" in inherited and "run_dir" not in named.values)
        borrowed_run_dir = str(values["run_dir"]) if borrows else None
    # Under a recipe's `mesh: auto`, the planner fills in the sizes that the changes leave open.
    given_sizes = set(group(changes, "mesh"))
    gives_some_sizes = bool(given_sizes) and not given_sizes.issuperset(NAMES)
    partly_auto = is_auto(values) and gives_some_sizes
    written = apply_changes(values, changes)
    auto_mesh = is_auto(written) or partly_auto
    if is_auto(written):
        written["mesh"] = {}
    recipe = Recipe.parse(_with_derived_keys(written))
    recipe._origin = Origin(written, recipe.model_dump(), None if "run_dir" in changes else borrowed_run_dir)
    report_idle_keys(recipe, merge(still_given(own, values, changes), changes))
    if "preset" in group(changes, "model"):
        _warn_of_keys_that_outrank_the_preset(recipe, values, changes)
    elif "preset" in group(own, "model"):
        _warn_of_keys_that_outrank_the_preset(recipe, inherited, merge(own, changes))
    return recipe, auto_mesh


def _warn_of_keys_that_outrank_the_preset(recipe: Recipe, before: dict[str, Any], changes: dict[str, Any]) -> None:
    """`changes` name a preset, but the model keys that were there `before` still hold."""
    name = group(changes, "model")["preset"]
    if not name or recipe.init_from:
        return
    as_published, as_resolved = ModelConfig.parse(preset_fields(str(name))).model_dump(), recipe.model.model_dump()
    inherited = [key for key in group(before, "model") if key not in group(changes, "model")]
    kept = [f"model.{key}={as_resolved.get(key)}" for key in inherited if as_resolved.get(key) != as_published.get(key)]
    if kept:
        terminal.warn(
            f"The recipe's own {', '.join(kept)} outrank model.preset={name}. "
            f"For the preset as it is published, start from its own recipe: {str(name).lower().replace('-', '/', 1)}."
        )


def is_auto(values: dict[str, Any]) -> bool:
    return str(values.get("mesh")).lower() == "auto"


def _modules(files: list[RecipeFile], changes: dict[str, Any]) -> tuple[str, ...]:
    """As with any list, the last to give one wins."""
    modules = None
    for values in (*(file.values for file in files), changes):
        modules = values.get("imports", modules)
    return module_list(modules)


def _run_dir(files: list[RecipeFile], changes: dict[str, Any]) -> str:
    run_dir = f"runs/{files[-1].name}"
    for values in (*(file.values for file in files), changes):
        run_dir = values.get("run_dir", run_dir)
    return str(run_dir)


def _as_written(recipe: Recipe, changes: dict[str, Any]) -> dict[str, Any]:
    """A loaded recipe's keys before any was derived. One that was set in Python counts as given, with all its parts."""
    origin = recipe._origin
    now = recipe.model_dump()
    set_in_python = [key for key in now if key not in origin.loaded or origin.loaded[key] != now[key]]
    removed = origin.loaded.keys() - now.keys()
    values = {key: value for key, value in origin.written.items() if key not in (*set_in_python, *removed)}
    values |= recipe.model_dump(include=set(set_in_python), exclude_unset=True)
    if "model" not in set_in_python:
        return values
    model_changes = group(changes, "model")
    other_init_from = changes.get("init_from") not in (None, recipe.init_from)
    if "preset" in model_changes or other_init_from:
        raise UserError(
            "This recipe's model was set in Python, so model.preset or init_from cannot bring another shape. "
            "Give that override with the recipe's name or file."
        )
    if "vocab_size" in model_changes:
        return values | {"fit_vocabulary": False}
    return values | {"fit_vocabulary": recipe.fit_vocabulary}


def _with_derived_keys(written: dict[str, Any]) -> dict[str, Any]:
    values = written | _resolve_model(written)
    objective = values.get("objective") or {}
    if isinstance(objective, dict) and "name" not in objective:
        model, has_task = values["model"], _names_a_task(group(values, "data"))
        name = usual_objective(bool(model.get("encoder_decoder")), has_task, bool(model.get("prefix_lm")))
        values["objective"] = objective | {"name": name}
    return values


def _names_a_task(data: dict[str, Any]) -> bool:
    sources = data["train"] if isinstance(data.get("train"), list | tuple) else []
    return any(isinstance(source, dict) and source.get("task") for source in (data, *sources))


def _resolve_model(values: dict[str, Any]) -> dict[str, Any]:
    """Lays the recipe's model keys over its preset's, and those over the model's that it starts from."""
    given = values.get("model") or {}
    if not isinstance(given, dict):
        raise UserError(f"model should be a group of keys, such as {{preset: t5-small}}, not {given!r:.60}.")
    given = dict(given)
    name = given.pop("preset", None)
    fields = merge(preset_fields(str(name)), given) if name else given
    if values.get("init_from") or (values.get("fork_from") and not name):
        if name:
            terminal.note(f"init_from brings the model's shape, so model.preset={name} is not used.")
        fields = merge(_starting_model(values), given)
        return {"model": fields if fields["positions"] == "learned" else _with_room(fields, values.get("length"))}
    if not fields:
        raise UserError("The recipe names no model. Set model.preset, such as t5-small, or init_from.")
    fits = values.get("fit_vocabulary", "vocab_size" not in given)
    return {"model": _with_room(fields, values.get("length")), "fit_vocabulary": fits}


def _with_room(fields: dict[str, Any], length: Any) -> dict[str, Any]:
    """A model takes at least the length that it is trained at."""
    most = fields.get("max_length")
    if not isinstance(length, int | float) or not isinstance(most, int):
        return fields  # Parsing reports these, and the sizes out of range.
    in_range = most > 0 and length <= LIMITS["length"]
    return fields | {"max_length": int(length)} if in_range and length > most else fields


def _starting_model(values: dict[str, Any]) -> dict[str, Any]:
    """A run that is under way needs the model that it started from no longer."""
    key = "init_from" if values.get("init_from") else "fork_from"
    stored = Run(str(values["run_dir"])).config_to_resume()
    if stored and stored.get(key) == str(values[key]):
        return stored["model"]
    return open_model(str(values[key])).config.model_dump()
