"""The training state. One abstract form of it feeds initialisation, restore, the inspector and the planner."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import AbstractMesh, Mesh

from llm_jax import terminal
from llm_jax.models.build import annotated_params, init_params
from llm_jax.models.transformer import Params
from llm_jax.runs.base import held_as
from llm_jax.settings.overrides import merge
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import place, shardings_of
from llm_jax.sharding.memory import bytes_per_device, device_capacity
from llm_jax.training.execution import frozen_type
from llm_jax.training.recipes.recipe import Recipe

State = dict[str, Any]  # {"params": the trained weights, "optimizer": ...}, and "frozen" if the recipe freezes any
FROZEN = "frozen"


def annotated_state(recipe: Recipe) -> State:
    """The type of the frozen weights is that for the current mesh's chips."""
    params = recipe.partition.annotated_trained()
    state = {"params": params, "optimizer": recipe.optimizer.annotated_state(params)}
    return state | {FROZEN: recipe.partition.annotated_frozen(frozen_type(recipe))} if recipe.freezes else state


def abstract_state(recipe: Recipe, mesh: Mesh | AbstractMesh) -> State:
    """Shapes with shardings; nothing is allocated."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return place(annotated_state(recipe), mesh)


def changing_part(state: State) -> State:
    """What a step replaces, and a checkpoint holds."""
    return {name: tree for name, tree in state.items() if name != FROZEN}


def fixed_part(state: State) -> State:
    return {name: tree for name, tree in state.items() if name == FROZEN}


def model_params(recipe: Recipe, state: State) -> Params:
    """What the model is applied to: the trained weights and the frozen ones in one tree."""
    return recipe.partition.join(state["params"], state.get(FROZEN, {}))


def new_model(recipe: Recipe, mesh: Mesh) -> Params:
    """Random weights, without adapters."""
    shardings = shardings_of(place(annotated_params(recipe.model), mesh))
    return jax.jit(functools.partial(init_params, recipe.model), out_shardings=shardings)(jax.random.key(recipe.seed))


def initial_state(recipe: Recipe, mesh: Mesh, params: Params | None = None) -> State:
    """From a whole model's `params`, or new ones. Created already sharded: no device ever holds more than its part."""
    abstract = abstract_state(recipe, mesh)
    params = new_model(recipe, mesh) if params is None else params
    state = _divided(recipe, params, abstract) if recipe.freezes else {"params": params}
    initialise = jax.jit(recipe.optimizer.init, out_shardings=shardings_of(abstract["optimizer"]))
    return state | {"optimizer": initialise(state["params"])}


def _divided(recipe: Recipe, base: Params, abstract: State) -> State:
    trained, frozen = recipe.partition.split(base)
    adapters = jax.jit(recipe.partition.new_adapters)(jax.random.key(recipe.seed))
    return {"params": held_as(merge(trained, adapters), abstract["params"]), FROZEN: held_as(frozen, abstract[FROZEN])}


def final_params(recipe: Recipe, state: State, mesh: Mesh) -> Params:
    """A plain model's, with any adapters merged. It uses up the state's frozen weights."""
    whole, frozen = place(annotated_params(recipe.model), mesh), state.get(FROZEN, {})
    if recipe.lora and frozen_type(recipe) != jnp.float32:
        has_room = 2 * bytes_per_device(whole) <= device_capacity(mesh)  # for a cache too
        if hosts.all_agree(has_room):
            frozen = _widened(frozen)
        else:
            terminal.warn(
                "There is no room for this model in float32, so in memory its adapters are merged into bfloat16, "
                f"which loses small changes. The checkpoints have them all: export {recipe.run}, not that model."
            )
    return jax.device_put(recipe.partition.merge(state["params"], frozen), shardings_of(whole))


def _widened(frozen: Params) -> Params:
    """In float32, which keeps a small update. It empties `frozen`, to free each array as it goes."""
    leaves = traverse_util.flatten_dict(frozen)
    frozen.clear()
    for path in leaves:
        if leaves[path].dtype == jnp.bfloat16:
            leaves[path] = jax.block_until_ready(leaves[path].astype(jnp.float32))
    return traverse_util.unflatten_dict(leaves)
