"""A new run that goes on from another's checkpoint, with its optimizer's state and its place in the data."""

from typing import Any, NamedTuple

from llm_jax import terminal
from llm_jax.errors import UserError
from llm_jax.runs.address import find_address
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import IN_MEMORY
from llm_jax.sharding import hosts
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.recipes.resume import differences, stored_recipe

_RATE_DROP = 1.1  # A smaller one is not worth a warning.
_OWN = ("fork_from", "init_from")
_DECIDE_THE_BATCHES = ("objective.", "batch_size", "length", "seed", "fingerprints.data")
_FIXED = ("optimizer.name", "data.tokenizer")  # The model's shape is checked by its weights.
_DECIDE_WHAT_IS_TRAINED = ("lora.", "freeze")


class Parent(NamedTuple):
    run: Run
    step: int
    config: dict[str, Any]  # at that step

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


def find_parent(recipe: Recipe, fork_from: str) -> Parent:
    address = find_address(fork_from)
    if address is None:
        raise UserError(
            f"fork_from should be a run's checkpoint, such as runs/a@1000, not {fork_from}. "
            "Any other model has no optimizer's state: give it as init_from."
        )
    run = address.run
    if run.path.resolve() == recipe.run.resolve():
        raise UserError(f"A fork needs a run_dir of its own, not that of {fork_from}.")
    step = hosts.from_leader(address.step() or max(run.saved_steps(), default=0))
    if not step:
        raise UserError(f"{run} has no checkpoint yet. Train until one is saved.")
    if step >= recipe.steps:
        raise UserError(f"A fork of step {step:,} has nothing to do with steps={recipe.steps:,}. Raise steps.")
    if not run.tokenizer_is_whole():
        raise UserError(f"{run.tokenizer_folder} is damaged. Run its `llm-jax train` command again to mend it.")
    return Parent(run, step, address._replace(which=str(step)).read_config())


def check_fork(parent: Parent, recipe: Recipe, fingerprints: dict[str, str]) -> None:
    """Unlike a resumed run, a fork may take other data, as one does to anneal on a better mixture."""
    changes = {key: text for key, text in differences(parent.config, recipe, fingerprints).items() if key not in _OWN}
    refused = [key for key in changes if key in _FIXED]
    other_weights = [text for key, text in changes.items() if key.startswith(_DECIDE_WHAT_IS_TRAINED)]
    if other_weights:
        raise UserError(
            f"A fork trains the same weights as {parent}, but this changes {'; '.join(other_weights)}. "
            "Undo that, or take only its weights with init_from."
        )
    if str(recipe.init_from).startswith(IN_MEMORY):
        raise UserError(f"A fork has the base of {parent}. Remove init_from, or give the folder that it has moved to.")
    if "optimizer.name" in refused:
        stored_recipe(parent.config, str(parent)).optimizer.check_trainable()
    if refused:
        raise UserError(
            f"A fork keeps the optimizer and the tokenizer of {parent}, but this changes "
            f"{'; '.join(changes[key] for key in refused)}. Undo that, or take only its weights with init_from."
        )
    shown = [text for key, text in changes.items() if not key.startswith("fingerprints.")]
    if shown:
        terminal.note(f"Other than in {parent.run}: {'; '.join(shown)}")
    if recipe.optimizer.follows_schedule:
        _warn_of_a_rate_drop(stored_recipe(parent.config, str(parent)), recipe, parent.step)
    if any(key.startswith(_DECIDE_THE_BATCHES) for key in changes):
        terminal.warn(
            f"The batches are not those that {parent.run} would have had next. They are this recipe's from step "
            f"{parent.step + 1:,} on, so text may be repeated or passed over."
        )


def _warn_of_a_rate_drop(earlier: Recipe, recipe: Recipe, step: int) -> None:
    """Fewer steps squeeze a schedule that ends at the last one. A cool-down is meant, so it is left out."""
    optimizer = recipe.optimizer.replace(cooldown_steps=0)
    before, now = optimizer.rate(step, earlier.steps), optimizer.rate(step, recipe.steps)
    if now * _RATE_DROP < before:
        terminal.warn(
            f"With steps={recipe.steps:,} the learning rate drops from {before:.3g} to {now:.3g}. "
            f"To avoid that, set optimizer.decay_steps={earlier.steps}."
        )
