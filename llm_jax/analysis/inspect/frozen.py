"""The tree of a recipe that trains only some of its weights."""

import dataclasses
import itertools
from collections.abc import Mapping

from llm_jax.analysis.inspect.leaves import Leaf, rank
from llm_jax.models.freezing.partition import Places
from llm_jax.training.estimates.frozen import EMBEDDING, OUTPUT
from llm_jax.training.recipes.recipe import Recipe


def in_one_tree(recipe: Recipe, trained: tuple[Leaf, ...], frozen: tuple[Leaf, ...]) -> tuple[Leaf, ...]:
    """Each marked. A leaf that has only some of its stack's layers is named by their places: `kernel[0-3]`."""
    partition = recipe.partition

    def marked(leaf: Leaf, places: Mapping[tuple[str, ...], Places], is_frozen: bool) -> Leaf:
        own = places[tuple(leaf.path.split("/"))]
        return dataclasses.replace(leaf, path=leaf.path + _places_text(own), frozen=is_frozen)

    found = [(leaf.path, marked(leaf, partition.frozen, True)) for leaf in frozen]
    found += [(leaf.path, marked(leaf, partition.trained, False)) for leaf in trained]
    return tuple(leaf for _, leaf in sorted(found, key=lambda each: (rank(each[0]), each[0])))


def trained_parameters(recipe: Recipe) -> int:
    """With the adapters, and without the vocabulary's padding."""
    config, partition = recipe.model, recipe.partition
    tables = sum(path in partition.trained for path in (EMBEDDING, OUTPUT))
    return partition.trained_count() - tables * (config.padded_vocab_size - config.vocab_size) * config.d_model


def _places_text(places: Places) -> str:
    if places is None:
        return ""
    ranges = []
    for _, run in itertools.groupby(enumerate(places), key=lambda each: each[1] - each[0]):
        first, *others = (place for _, place in run)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return f"[{','.join(ranges)}]"
