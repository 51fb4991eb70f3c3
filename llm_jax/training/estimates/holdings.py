"""What one device holds of the training state on a mesh."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from flax import traverse_util

from llm_jax.models.freezing.names import Path
from llm_jax.sharding.axes import mesh_axes
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.state import FROZEN, annotated_state

OPTIMIZER, REST = "optimizer", "rest"  # A stack's matrices are the group of the stack's name.


class Leaves(NamedTuple):
    """Those of the state that are alike in all but their shapes."""

    group: str
    axes: tuple[str | None, ...]
    itemsize: int
    elements: int


class Inventory(NamedTuple):
    """The state, and the parts of it that a step does more with."""

    held: tuple[Leaves, ...]
    trained: tuple[Leaves, ...]
    # For a scan, a parameter that is trained in only some layers is put together, and takes a gradient as a whole.
    differentiated: tuple[Leaves, ...]
    copied: tuple[Leaves, ...]  # before their use: into the compute type, or to be put together
    gathered_by_columns: tuple[Leaves, ...]  # of the frozen ones that are not copied

    @classmethod
    def of(cls, recipe: Recipe, itemsize: int, scanned: bool) -> Self:
        """On the current mesh's chips, which compute in a type of `itemsize`."""
        state, partition = traverse_util.flatten_dict(annotated_state(recipe)), recipe.partition
        weights = {path: leaf for path, leaf in state.items() if path[0] != OPTIMIZER}
        trained = {path: leaf for path, leaf in weights.items() if path[0] != FROZEN}
        joined = {path: leaf for path, leaf in weights.items() if scanned and partition.trained.get(path[1:])}
        copied = {path: leaf for path, leaf in weights.items() if leaf.value.dtype.itemsize != itemsize} | joined
        frozen = {path: leaf for path, leaf in weights.items() if path[0] == FROZEN and path not in copied}
        return cls(
            held=_count(state),
            trained=_count(trained),
            differentiated=_count(trained | joined),
            copied=_count(copied),
            gathered_by_columns=_count({path: leaf for path, leaf in frozen.items() if leaf.names[-1:] == ("embed",)}),
        )


def _count(leaves: Mapping[Path, Any]) -> tuple[Leaves, ...]:
    elements: collections.Counter[tuple[str, tuple[str | None, ...], int]] = collections.Counter()
    for path, leaf in leaves.items():
        elements[_group(path), tuple(leaf.names), leaf.value.dtype.itemsize] += leaf.value.size
    return tuple(Leaves(*kind, count) for kind, count in elements.items())


def _group(path: Path) -> str:
    if path[0] == OPTIMIZER:
        return OPTIMIZER
    return path[1] if path[-1] == "kernel" else REST


class Holding:
    """Of some leaves, by group. Counts are of elements unless they say bytes."""

    def __init__(self, leaves: Iterable[Leaves], shape: Mapping[str, int]) -> None:
        self._stored: collections.Counter[str] = collections.Counter()
        self._gathered: collections.Counter[str] = collections.Counter()
        self._bytes: collections.Counter[str] = collections.Counter()
        self._along: dict[str, collections.Counter[str]] = {name: collections.Counter() for name in shape}
        for each in leaves:
            cuts = dict(zip(each.axes, mesh_axes(each.axes, shape), strict=True))
            stored = each.elements // math.prod(shape[name] for cut in cuts.values() for name in cut)
            self._stored[each.group] += stored
            self._bytes[each.group] += stored * each.itemsize
            gathered = stored
            for name in cuts.get("embed", ()):  # The outer axis goes first, and makes a larger part for the next.
                gathered *= shape[name]
                self._along[name][each.group] += gathered
            self._gathered[each.group] += gathered

    def stored(self, *groups: str) -> int:
        return sum(self._stored[group] for group in groups)

    def stored_bytes(self, *groups: str) -> int:
        return sum(self._bytes[group] for group in groups)

    def gathered(self, *groups: str) -> int:
        """As they are used: whole along d_model, but cut by `tensor`, and the experts by `expert`."""
        return sum(self._gathered[group] for group in groups)

    def gathered_along(self, axis: str, *groups: str) -> int:
        """What gathering them makes whole along one mesh axis."""
        return sum(self._along[axis][group] for group in groups)


@functools.lru_cache(maxsize=len(Inventory._fields))
def holding(leaves: tuple[Leaves, ...], shape: tuple[tuple[str, int], ...]) -> Holding:
    """All the choices on one mesh share it."""
    return Holding(leaves, dict(shape))
