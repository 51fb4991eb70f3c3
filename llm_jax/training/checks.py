"""What would spoil a run, found before it writes anything."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from llm_jax import storage, terminal
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.errors import UserError
from llm_jax.models.build import annotated_params, build
from llm_jax.models.outline import outline
from llm_jax.models.upcycling import source_config
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import open_model
from llm_jax.settings.overrides import flatten
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import is_annotated
from llm_jax.sharding.memory import SMALLER_STEP, bytes_per_device, require_room
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.recipes.recipe_data import keeps_tokenizer
from llm_jax.training.state import abstract_state


def require_one_run(recipe: Recipe, run: Run) -> None:
    """Processes that differ would wait for each other for ever, or each save a part where no other finds it."""
    if not hosts.all_same(str(recipe.model_dump(exclude={"data", "run_dir"}))):
        raise UserError("The processes have different recipes. Start all of them with the same recipe and overrides.")
    if not hosts.all_same(str([run.lock_file.exists(), run.saved_steps()])):
        raise UserError(f"The processes do not see the same {recipe.run}. Put run_dir on storage that they all share.")
    if not hosts.is_leader():  # The leader has written its claim.
        storage.require_writable(run.path)


def require_only_params(recipe: Recipe) -> None:
    collections = outline(build(recipe.model)).other_collections
    if collections:
        raise UserError(
            f"A block keeps variables in {', '.join(collections)}, but a run keeps only params. Do without them, or "
            "write a loop of your own with llm_jax.build and llm_jax.open_data."
        )


def warn_of_idle_or_crowded_experts(recipe: Recipe) -> None:
    if not recipe.model.num_experts:
        return
    leaves = jax.tree.leaves(annotated_params(recipe.model), is_leaf=is_annotated)
    if not any("experts" in leaf.names for leaf in leaves):
        terminal.warn("model.num_experts is set, but no sparse layer's block has a llm_jax.FeedForward to follow it.")
    elif drops := recipe.model.forced_drops(recipe.length):
        terminal.warn(drops)


def require_room_for_a_step(recipe: Recipe, mesh: Mesh) -> None:
    """Before the data is prepared, which can take hours."""
    if recipe.fit_vocabulary:  # Its size is not known yet, so count none.
        recipe = recipe.replace(model=recipe.model.replace(vocab_size=128 * mesh.shape["tensor"]))
    state = abstract_state(recipe, mesh)
    needed = bytes_per_device(state) + bytes_per_device(state["params"])  # Only what is trained has a gradient.
    require_room("This model, with its gradients and optimizer state,", needed, mesh)
    # The least that any step holds: the batch's ids and weights, and one layer's input for a microbatch.
    tokens = recipe.batch_size * recipe.length
    microbatches = recipe.given_step_settings.get("microbatches", recipe.batch_size)
    needed += (8 * tokens + 2 * tokens * recipe.model.d_model // microbatches) // mesh.size
    require_room("A training step", needed, mesh, SMALLER_STEP)


def check_starting_weights(recipe: Recipe, name: str) -> None:
    """Keys such as dropout or rope_scaling may differ from the stored model's. Its weights have to fit."""
    model = open_model(name)
    if model.dropout_rates:
        terminal.warn(
            f"Training does not follow {', '.join(model.dropout_rates)} of {name}. "
            f"One rate applies throughout the model: model.dropout={recipe.model.dropout}."
        )
    stored = model.config
    wanted = source_config(recipe.model, stored)
    if recipe.fork_from and wanted != recipe.model:
        raise UserError(f"{name} is dense, so a fork of it cannot have experts. Start them from it with init_from.")
    ours, theirs = (jax.tree.map(jnp.shape, annotated_params(config)) for config in (wanted, stored))
    if ours != theirs:
        before, now = flatten(stored.model_dump()), flatten(wanted.model_dump())
        differing = [key for key in now | before if before.get(key) != now.get(key)]
        changed = ", ".join(f"model.{key} ({before.get(key)} there)" for key in differing)
        raise UserError(f"The weights of {name} do not fit the recipe's model. Remove {changed}.")


def fingerprints_of(recipe: Recipe, data: TrainingData, stored: dict[str, Any] | None) -> dict[str, str]:
    """Of the data and the tokenizer, which have to be the same in every process."""
    fingerprints = {"data": data.fingerprint, "tokenizer": data.tokenizer.fingerprint}
    if not hosts.all_same(str(fingerprints)):
        raise UserError("The processes have different data or tokenizers. Give every host the same files.")
    if stored and keeps_tokenizer(recipe, stored):  # Another version of the library might digest it otherwise.
        fingerprints["tokenizer"] = stored["fingerprints"]["tokenizer"]
    return fingerprints
