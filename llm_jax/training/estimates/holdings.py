"""What one device holds of the training state on a mesh."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from llm_jax.sharding.axes import mesh_axes

OPTIMIZER, REST = "optimizer", "rest"  # A stack's matrices are the group of the stack's name.


class Leaves(NamedTuple):
    """Those of the state that are alike in all but their shapes."""

    group: str
    axes: tuple[str | None, ...]
    itemsize: int
    trained: bool
    elements: int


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


@functools.lru_cache(maxsize=2)
def holdings(leaves: tuple[Leaves, ...], shape: tuple[tuple[str, int], ...]) -> tuple[Holding, Holding]:
    """Of all the leaves, and of those that are trained. All the choices on one mesh share them."""
    return Holding(leaves, dict(shape)), Holding((each for each in leaves if each.trained), dict(shape))
