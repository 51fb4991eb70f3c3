"""Each array of a tree, and how it lies on a mesh: from shapes with logical axes, or from live arrays."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from llm_jax import units
from llm_jax.errors import UserError
from llm_jax.sharding.axes import is_annotated, partition_spec

LARGE_BYTES = 32 * 2**20  # a leaf from this size on is flagged if every device holds all of it
# The order in which a token meets the parts. JAX keeps a dict's keys in alphabetical order.
_ORDER = (
    *("embedding", "encoder", "decoder", "positions", "relative_bias", "layers", "layers_sparse", "final_norm"),
    *("attention_norm", "attention", "cross_attention_norm", "cross_attention", "feed_forward_norm", "feed_forward"),
    *("router", "experts", "query", "key", "value", "output", "gate", "up", "down", "kernel", "scale"),
)
_PARTS = {
    "embedding": ("embedding", "positions"),
    "attention": ("attention", "cross_attention", "relative_bias"),
    "feed-forward": ("feed_forward",),
}


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[str | None, ...]  # logical; None where they are not known
    spec: tuple[tuple[str, ...], ...]  # the mesh axes that cut each side
    mesh: Mapping[str, int]
    frozen: bool | None = None  # None in a model of which nothing is

    @classmethod
    def of(cls, path: str, array: Any, axes: Any, spec: Any, mesh: Mapping[str, int]) -> Self:
        mesh_axes = [_as_names(entry) for entry in spec]
        mesh_axes += [()] * (array.ndim - len(mesh_axes))  # A spec may leave out the last axes.
        logical_axes = axes or [None] * array.ndim
        return cls(path, tuple(array.shape), array.dtype.name, tuple(logical_axes), tuple(mesh_axes), mesh)

    @property
    def cuts(self) -> tuple[tuple[str, ...], ...]:
        """The spec without its axes of size 1, which cut nothing."""
        return tuple(tuple(name for name in names if self.mesh[name] > 1) for names in self.spec)

    @property
    def pieces(self) -> tuple[int, ...]:
        return tuple(math.prod(self.mesh[name] for name in names) for names in self.spec)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(side // pieces for side, pieces in zip(self.shape, self.pieces, strict=True))

    @property
    def bytes_per_device(self) -> int:
        return math.prod(self.shard_shape) * np.dtype(self.dtype).itemsize

    @property
    def copies(self) -> int:
        """How many devices hold each shard."""
        return math.prod(self.mesh.values()) // math.prod(self.pieces)

    @property
    def wasted_bytes_per_device(self) -> int:
        """What a device would be spared, if the holders of its shard shared it out."""
        return self.bytes_per_device - self.bytes_per_device // self.copies

    @property
    def flagged(self) -> bool:
        return self.copies > 1 and self.shard_shape == self.shape and self.bytes_per_device >= LARGE_BYTES

    @property
    def part(self) -> str:
        names = self.path.split("/")
        if names[0] == "output":  # the untied head, as against an attention's output
            return "embedding"
        for part, members in _PARTS.items():
            if any(name in members for name in names):
                return part
        return "other"

    @property
    def spec_text(self) -> str:
        return ", ".join("+".join(names) or "-" for names in self.spec)

    @property
    def axes_text(self) -> str:
        return ", ".join(axis or "-" for axis in self.axes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "shape": list(self.shape),
            "dtype": self.dtype,
            "axes": list(self.axes),
            "spec": [_as_spec_entry(names) for names in self.spec],
            "shard_shape": list(self.shard_shape),
            "bytes_per_device": self.bytes_per_device,
            "copies": self.copies,
            "wasted_bytes_per_device": self.wasted_bytes_per_device,
            "large_and_replicated": self.flagged,
        } | ({} if self.frozen is None else {"frozen": self.frozen})


def _as_names(entry: Any) -> tuple[str, ...]:
    """An entry of a partition spec is None, a mesh axis or several."""
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else tuple(entry)


def _as_spec_entry(names: tuple[str, ...]) -> str | list[str] | None:
    if not names:
        return None
    return names[0] if len(names) == 1 else list(names)


def rank(path: str) -> list[int]:
    """Sorts paths in the order in which a token meets them."""
    return [_ORDER.index(name) if name in _ORDER else len(_ORDER) for name in path.split("/")]


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_annotated)
    }
    return {path: leaves[path] for path in sorted(leaves, key=rank)}


def planned_leaves(annotated: Any, mesh: Mapping[str, int], saved: Mapping[str, Any]) -> tuple[Leaf, ...]:
    """As the axis table lays them out, or as a checkpoint has `saved` them."""
    return tuple(
        Leaf.of(path, leaf.value, leaf.names, saved.get(path, partition_spec(leaf.names, mesh)), mesh)
        for path, leaf in named_leaves(annotated).items()
    )


def live_leaves(tree: Any, annotated: Any) -> tuple[tuple[Leaf, ...], np.ndarray]:
    """Of arrays, or shapes that carry shardings; and the devices' ids in the shape of their mesh."""
    arrays = {path: x.value if is_annotated(x) else x for path, x in named_leaves(tree).items()}
    if not arrays or not all(hasattr(array, "shape") for array in arrays.values()):
        raise UserError(f"Cannot inspect {tree!r:.60}. Give a name, a recipe, a loaded model or a tree of arrays.")
    shardings = {path: getattr(array, "sharding", None) for path, array in arrays.items()}
    named = {path: sharding for path, sharding in shardings.items() if isinstance(sharding, NamedSharding)}
    meshes = {sharding.mesh for sharding in named.values()}
    if len(meshes) > 1:
        found = " and ".join(sorted(units.shape(mesh.shape.values()) for mesh in meshes))
        raise UserError(f"The arrays lie on several meshes ({found}). Inspect those of one mesh at a time.")
    mesh: Any = next(iter(meshes), None)
    sizes = dict(mesh.shape) if mesh else {}
    axes = {path: leaf.names for path, leaf in named_leaves(annotated or tree).items() if is_annotated(leaf)}
    leaves = []
    for path, array in arrays.items():
        if path in named:
            leaves.append(Leaf.of(path, array, axes.get(path), named[path].spec, sizes))
        else:
            leaves.append(Leaf.of(path, array, axes.get(path), spec=(), mesh={}))
    device_ids = mesh.device_ids if isinstance(mesh, jax.sharding.Mesh) else numbered(sizes)
    return tuple(leaves), device_ids


def numbered(mesh: Mapping[str, int]) -> np.ndarray:
    """Devices that are not at hand go by their place in the mesh."""
    return np.arange(math.prod(mesh.values())).reshape(tuple(mesh.values()))


def as_tree(leaves: tuple[Leaf, ...]) -> dict[str, Any]:
    """Nested dicts of leaves, where a name with only one below it is joined to that: `query/kernel`."""

    def subtree(items: list[tuple[list[str], Leaf]]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for name in dict.fromkeys(names[0] for names, _ in items):
            below = [(names[1:], leaf) for names, leaf in items if names[0] == name]
            if len(below) == 1:
                rest, leaf = below[0]
                tree["/".join([name, *rest])] = leaf
            else:
                tree[name] = subtree(below)
        return tree

    return subtree([(leaf.path.split("/"), leaf) for leaf in leaves])


def total_bytes(leaves: Any) -> int:
    """On one device, of leaves in any container."""
    return sum(leaf.bytes_per_device for leaf in jax.tree.leaves(leaves))
