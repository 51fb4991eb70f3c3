"""What `inspect` and `plan` are asked about: a preset, a recipe, a run or a model, each as a `Recipe`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from llm_jax import storage
from llm_jax.arguments import as_path
from llm_jax.errors import UserError, unknown
from llm_jax.inference.language_model import LanguageModel
from llm_jax.interchange.t5x.files import locate_t5x
from llm_jax.models.build import sharded_dimensions
from llm_jax.models.config import ModelConfig
from llm_jax.models.registry import PRESETS
from llm_jax.objectives.base import usual_objective
from llm_jax.runs.address import find_address
from llm_jax.runs.base import split_pair
from llm_jax.runs.stored_model import open_model
from llm_jax.settings.idle_keys import report_idle_keys
from llm_jax.settings.imports import import_modules, module_list
from llm_jax.settings.overrides import merge
from llm_jax.sharding.chips import Machine
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training.auto.layouts import mesh_overrides
from llm_jax.training.recipes.files import shipped_recipes
from llm_jax.training.recipes.loading import read_recipe
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.recipes.vocabulary import with_expected_vocabulary

Source = str | Path | Recipe | ModelConfig | LanguageModel

_USUAL_LENGTH = 2048  # for a stored model, whose own limit may be far beyond what it was trained at


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    kind: Literal["preset", "recipe", "run", "model"]
    recipe: Recipe
    auto_mesh: bool = False
    notes: tuple[str, ...] = ()  # what had to be assumed
    step: int | None = None  # of a run's checkpoint, if one is named
    unsuited_mesh: MeshConfig | None = None  # the recipe's own, if it gave way


def find_subject(source: Source, changes: dict[str, Any], machine: Machine | None = None) -> Subject:
    """A preset has the mesh of its recipe."""
    subject = _find(source, changes)
    return _with_mesh_for(machine, subject, changes) if machine else subject


def _with_mesh_for(machine: Machine, subject: Subject, changes: dict[str, Any]) -> Subject:
    """Where the machine cannot take the recipe's own mesh sizes, they give way to those in `changes`, with a note."""
    recipe = subject.recipe
    if subject.auto_mesh or _resolved(recipe.mesh, recipe, machine):
        return subject
    mesh = _resolved(MeshConfig.parse(changes.get("mesh") or {}), recipe, machine)
    if not mesh:
        return subject
    taken = " ".join(mesh_overrides(mesh, recipe.mesh))
    note = f"The recipe's {recipe.mesh} does not suit {machine.name}. This takes {taken}, which `train` needs too."
    notes = (*subject.notes, note)
    return dataclasses.replace(subject, recipe=recipe.replace(mesh=mesh), notes=notes, unsuited_mesh=recipe.mesh)


def _resolved(mesh: MeshConfig, recipe: Recipe, machine: Machine) -> MeshConfig | None:
    try:
        return mesh.resolve(machine.devices, sharded_dimensions(recipe.model))
    except UserError:
        return None


def _find(source: Source, changes: dict[str, Any]) -> Subject:
    if isinstance(source, ModelConfig | LanguageModel):
        import_modules(module_list(changes.get("imports")))
        return _model("the model", source.config if isinstance(source, LanguageModel) else source, changes)
    if isinstance(source, Recipe):
        recipe, auto_mesh = read_recipe(source, changes)
        return _with_vocabulary(Subject(recipe.run.name, "recipe", recipe, auto_mesh))
    name = as_path("source", source, "a preset's name, a recipe or a MODEL's path")
    path, shipped = storage.path(name), shipped_recipes()
    if address := find_address(name):
        return Subject(name, "run", *read_recipe(str(address.run.config_file), changes), step=address.step())
    if name.lower() in PRESETS and not path.is_file():
        return _with_vocabulary(Subject(name.lower(), "preset", *read_recipe(name, changes)))
    if split_pair(name) or (name.lower() not in shipped and locate_t5x(name)):
        return _stored_model(name, changes)
    if path.is_file() or name.lower() in shipped or path.suffix.lower() in (".yaml", ".yml"):
        return _with_vocabulary(Subject(name, "recipe", *read_recipe(name, changes)))
    family = name.lower().partition("/")[0]
    if path.is_dir() or ("/" in name and not any(recipe.startswith(f"{family}/") for recipe in shipped)):
        return _stored_model(name, changes)
    raise unknown("preset or recipe", name, [*PRESETS, *shipped])


def _stored_model(name: str, changes: dict[str, Any]) -> Subject:
    import_modules(module_list(changes.get("imports")))
    model = open_model(name)
    tuning = model.find_tuning()
    subject = _model(name, model.config, changes, tuning)
    if not (tuning and subject.recipe.freezes):
        return subject
    note = "It is shown as it was trained, on a frozen base. Loading merges the two: `lora=null freeze=[]` shows that."
    return dataclasses.replace(subject, notes=(*subject.notes, note))


def _model(name: str, config: ModelConfig, changes: dict[str, Any], tuning: dict[str, Any] | None = None) -> Subject:
    objective = usual_objective(config.encoder_decoder, prefix_lm=bool(config.prefix_lm))
    optimizer = "adafactor" if config.encoder_decoder else "adamw"
    usual = {
        "model": config.model_dump(),
        "objective": {"name": objective},
        "optimizer": {"name": optimizer},
        "length": min(config.max_length, _USUAL_LENGTH),
    }
    recipe = Recipe.parse(merge(usual | (tuning or {}), changes))
    report_idle_keys(recipe, changes)
    assumed = f"optimizer.name={recipe.optimizer.name} batch_size={recipe.batch_size} length={recipe.length}"
    return Subject(name, "model", recipe, notes=(f"A model has no recipe. This takes {assumed}.",))


def _with_vocabulary(subject: Subject) -> Subject:
    recipe, notes = with_expected_vocabulary(subject.recipe)
    return dataclasses.replace(subject, recipe=recipe, notes=(*subject.notes, *notes))
