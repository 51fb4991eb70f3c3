"""Where a run's frozen weights come from, at its first start and at every later one."""

import jax
from flax import traverse_util
from jax.sharding import Mesh

from llm_jax import storage, terminal
from llm_jax.errors import UserError
from llm_jax.models.build import annotated_params
from llm_jax.models.freezing.adapters import KERNEL, linear_kernels
from llm_jax.models.freezing.config import EVERY_MATRIX
from llm_jax.models.transformer import Params
from llm_jax.models.upcycling import source_config, upcycle
from llm_jax.runs.base import Base, at_step, content_of, held_as, own_base, read_base, stored_base
from llm_jax.runs.model_handle import StoredModel
from llm_jax.runs.run import Run
from llm_jax.runs.saved_model import SavedModel
from llm_jax.runs.stored_model import IN_MEMORY, open_model
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import place
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.training.execution import frozen_type
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import FROZEN, abstract_state, new_model


def abstract_base(recipe: Recipe, mesh: Mesh) -> Params:
    """The model that a run starts from, with what will be frozen in its final type."""
    return place(recipe.partition.annotated_base(frozen_type(recipe)), mesh)


def starting_params(recipe: Recipe, mesh: Mesh, model: StoredModel | None) -> Params:
    """Those of `model`, the recipe's `init_from`, or else random ones."""
    if model is None:
        return new_model(recipe, mesh)
    if _is_upcycled(recipe, model):
        return upcycle(model.params(mesh), model.config, recipe.model, recipe.seed, mesh)
    return model.read(abstract_base(recipe, mesh))


def _is_upcycled(recipe: Recipe, model: StoredModel) -> bool:
    return source_config(recipe.model, model.config) != recipe.model


def _has_a_home(recipe: Recipe, model: StoredModel | None) -> bool:
    """Whether the starting weights can be read again. Random ones cannot: another chip may draw other last bits."""
    return model is not None and not model.name.startswith(IN_MEMORY) and not _is_upcycled(recipe, model)


def new_base(recipe: Recipe, model: StoredModel | None, params: Params) -> Base:
    run = Run(recipe.run)
    if model is None or not _has_a_home(recipe, model):
        return own_base(run, content_of(params))
    base = Base.of(run, model.name, model.step, content_of(params, model))
    if base.model == str(run.path.resolve()):
        raise UserError(f"{run} is this run's base, which has to stay as it is. Choose another run_dir.")
    return base


def save_base_if_it_has_no_home(recipe: Recipe, run: Run, step: int | None, mesh: Mesh, tokenizer: Tokenizer) -> None:
    """Once, at the first start. `step` is that at which `init_from` was read: it may be a run that is under way."""
    model = open_model(at_step(recipe.init_from, step)) if recipe.init_from else None
    if _has_a_home(recipe, model):
        return
    if hosts.is_leader():
        run.held_claim.confirm()
        storage.remove_tree(run.base_folder)  # of a start that saved no checkpoint
    hosts.all_agree(True)
    params = starting_params(recipe.replace(frozen_precision="float32"), mesh, model)
    SavedModel(run.base_folder).write({"model": recipe.model.model_dump(mode="json")}, params, tokenizer)


def read_frozen(recipe: Recipe, mesh: Mesh, run: Run, moved_to: str | None) -> tuple[Params, Base]:
    """From the base of `run`, which is the recipe's own run or the one that it forks. Also the record of that base."""
    recorded = stored_base(run)
    new_place = None if str(moved_to).startswith(IN_MEMORY) else moved_to
    params, model = read_base(run, abstract_base(recipe, mesh), open_model, new_place)
    frozen = held_as(recipe.partition.split(params)[1], abstract_state(recipe, mesh)[FROZEN])
    return frozen, Base.of(Run(recipe.run), model.name, model.step, recorded.content)


def describe_freezing(recipe: Recipe) -> None:
    if not recipe.freezes:
        return
    partition = recipe.partition
    whole = sum(leaf.size for leaf in jax.tree.leaves(annotated_params(recipe.model)))
    count = partition.trained_count()
    names = ", ".join(dict.fromkeys(path[-2] for path in partition.adapted))
    adapters = f", with adapters of rank {recipe.lora.rank} on {names}" if recipe.lora else ""
    terminal.note(f"Training {count:,} weights, {100 * count / whole:.3g}% of the model's number{adapters}.")
    terminal.note(f"The frozen weights are held in {frozen_type(recipe)}, and checkpoints leave them out.")
    if recipe.lora and recipe.lora.targets == (EVERY_MATRIX,):
        _note_other_matrices(recipe)
    if recipe.lora and not recipe.init_from and not recipe.fork_from:
        terminal.warn("With no init_from, these adapters are trained on top of random weights.")


def _note_other_matrices(recipe: Recipe) -> None:
    leaves = traverse_util.flatten_dict(recipe.partition.annotated_frozen(frozen_type(recipe)))
    others = [path for path in leaves if path[-1] == KERNEL and path not in linear_kernels(recipe.model)]
    if others:
        names = ", ".join(dict.fromkeys("/".join(path[2:-1]) for path in others))
        terminal.warn(
            f"Only a Linear layer takes an adapter, so these matrices stay as they are: {names}. "
            "To train one whole, name it in lora.also_train."
        )
