"""A recipe's tokenizer and batches, for `train` and for users' own loops and probes."""

import numbers
from pathlib import Path
from typing import Any

from llm_jax import terminal
from llm_jax.data.batches.pipeline import TrainingData
from llm_jax.data.batches.sources import Batch
from llm_jax.data.config import READER_VERSION, stored_reader_version
from llm_jax.errors import UserError
from llm_jax.objectives.batches import check_tokenizer, open_batches
from llm_jax.runs.address import find_address
from llm_jax.runs.run import Run
from llm_jax.runs.stored_model import open_model
from llm_jax.settings.overrides import parse_overrides
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer
from llm_jax.training.recipes.loading import read_recipe
from llm_jax.training.recipes.recipe import LIMITS, Recipe


class RecipeData:
    """What `train` would train on. `recipe` has the vocabulary's size that `train` would give it."""

    def __init__(self, recipe: Recipe, data: TrainingData) -> None:
        self.recipe = recipe
        self.tokenizer = data.tokenizer
        self._data = data

    def batch(self, step: int) -> Batch:
        """The whole batch of this step, as NumPy arrays. Steps count from 1, as in metrics.jsonl."""
        if not isinstance(step, numbers.Integral) or not 1 <= step <= LIMITS["steps"]:
            raise UserError(f"A step is a whole number from 1 to {LIMITS['steps']:,}, not {step!r:.60}.")
        return self._data.batch(int(step) - 1)

    def held_out_batches(self) -> list[Batch]:
        """Those of `eval_loss`. The rows that only fill up the last one have weights of 0."""
        return self._data.eval_batches(self.recipe.eval.batches)


def open_data(recipe: Recipe | str | Path = "t5/tiny", *overrides: str) -> RecipeData:
    """The tokenizer and the batches of a recipe, with `key=value` overrides. Writes nothing in its run directory."""
    recipe, _ = read_recipe(recipe, parse_overrides(overrides), for_training=True)  # No batch depends on the mesh.
    data = open_training_data(recipe, Run(recipe.run).config_to_resume())
    return RecipeData(fit_vocabulary(recipe, data.tokenizer), data)


def open_training_data(recipe: Recipe, stored: dict[str, Any] | None) -> TrainingData:
    """`stored` is the config of the run that is resumed."""
    return open_batches(
        recipe.data,
        recipe.objective,
        length=recipe.length,
        batch_size=recipe.batch_size,
        seed=recipe.seed,
        encoder_decoder=recipe.model.encoder_decoder,
        prefix_lm=bool(recipe.model.prefix_lm),
        tokenizer=_tokenizer_of_the_weights(recipe, stored),
        reader_version=_reader_version(recipe, stored),
        run_dir=recipe.run_dir,
        keeps_chat_template=_keeps_chat_template(recipe, stored),
    )


def _reader_version(recipe: Recipe, stored: dict[str, Any] | None) -> int:
    """A fork reads files as its parent does, or its batches would be others."""
    if stored:
        return stored_reader_version(stored, str(recipe.run))
    parent = find_address(recipe.fork_from) if recipe.fork_from else None
    return stored_reader_version(parent.run.read_config(), str(parent.run)) if parent else READER_VERSION


def _keeps_chat_template(recipe: Recipe, stored: dict[str, Any] | None) -> bool:
    """Whether the tokenizer comes from a run that named the same one."""
    if not recipe.data.chat_template:
        return False
    if not (stored and keeps_tokenizer(recipe, stored)):
        parent = find_address(recipe.fork_from) if recipe.fork_from else None
        stored = parent.run.read_config() if parent else None
    return stored is not None and stored["data"].get("chat_template") == recipe.data.chat_template


def keeps_tokenizer(recipe: Recipe, stored: dict[str, Any]) -> bool:
    return stored["data"]["tokenizer"] == recipe.data.tokenizer and Run(recipe.run).tokenizer_is_whole()


def _tokenizer_of_the_weights(recipe: Recipe, stored: dict[str, Any] | None) -> Tokenizer | None:
    """None leaves it to the recipe's `data`."""
    if stored and keeps_tokenizer(recipe, stored):
        return load_tokenizer(recipe.run)
    if stored and not Run(recipe.run).tokenizer_is_whole():
        terminal.warn(f"The tokenizer in {recipe.run} is damaged, so it is made again from the recipe.")
    if recipe.fork_from:
        return load_tokenizer(recipe.fork_from)
    if not recipe.init_from:
        return None
    tokenizer = open_model(recipe.init_from).tokenizer()
    check_tokenizer(recipe.data, tokenizer)
    return tokenizer


def fit_vocabulary(recipe: Recipe, tokenizer: Tokenizer) -> Recipe:
    size = tokenizer.vocab_size
    if recipe.fit_vocabulary:
        return recipe.replace(model=recipe.model.replace(vocab_size=size))
    if size > recipe.model.vocab_size:  # JAX raises nothing for an id past the table.
        remedy = "Give init_from a matching tokenizer" if recipe.init_from else f"Set model.vocab_size={size}"
        raise UserError(f"The tokenizer has {size} tokens, but the model only {recipe.model.vocab_size}. {remedy}.")
    return recipe
