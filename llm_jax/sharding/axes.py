"""Logical axes, and the tables that map them to the mesh."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llm_jax.errors import UserError, unknown

Axes = Sequence[str | None]

TABLE: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": (),
    "embed": ("fsdp",),  # d_model in a stored matrix, gathered just before its use
    "features": (),  # d_model where each device needs all of it
    "residual": ("tensor",),  # d_model in the residual stream, which is what remat keeps
    "mlp": ("tensor",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "head_dim": (),
    "vocab": ("tensor",),
    "buckets": (),
    "layers": (),
    "experts": (),
}

# A mesh has these axes only where they are larger than 1. Each cuts the first of its logical axes that an array has.
# So their devices all have tokens of their own, and share out the dense weights as fsdp's do.
OPTIONAL: Mapping[str, tuple[str, ...]] = {
    "expert": ("experts", "batch", "embed"),
    "sequence": ("embed", "length"),  # A table of positions has both, and is cut as the other weights are.
}


def mesh_axes(axes: Axes, present: Collection[str]) -> list[tuple[str, ...]]:
    """For each logical axis of one array, the mesh axes that cut it, on a mesh whose axes are `present`.

    A misspelt axis is an error here; Flax's own rules would replicate it silently.
    """
    strange = [axis for axis in axes if axis is not None and axis not in TABLE]
    if strange:
        raise unknown("logical axis", str(strange[0]), TABLE)
    cuts = [TABLE[axis] if axis else () for axis in axes]
    names = [name for cut in cuts for name in cut]
    if len(set(names)) < len(names):
        raise UserError(f'The axes {tuple(axes)} would cut one array twice along one mesh axis. Make one "features".')
    for name, candidates in OPTIONAL.items():
        places = [axes.index(axis) for axis in candidates if axis in axes]
        if name in present and places:
            cuts[places[0]] += (name,)
    return cuts


def partition_spec(axes: Axes, present: Collection[str] | None = None) -> PartitionSpec:
    """On a mesh whose axes are `present`, by default the current one."""
    if present is None:
        present = jax.sharding.get_abstract_mesh().axis_names
    return PartitionSpec(*(cut or None for cut in mesh_axes(axes, present)))


def sharding(axes: Axes, mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, partition_spec(axes, mesh.axis_names))


def constrain(array: jax.Array, *axes: str | None) -> jax.Array:
    """Lays `array` out on the current mesh. Outside `jax.set_mesh` there is nothing to lay it on."""
    if "length" in axes and array.shape[axes.index("length")] < shards("length"):  # such as one token being decoded
        axes = tuple(None if axis == "length" else axis for axis in axes)
    spec = partition_spec(axes)
    return array if jax.sharding.get_abstract_mesh().empty else jax.lax.with_sharding_constraint(array, spec)


def shards(axis: str, sizes: Mapping[str, int] | None = None) -> int:
    """How many pieces a mesh of these `sizes`, by default the current one, cuts a logical axis into at most."""
    if sizes is None:
        sizes = jax.sharding.get_abstract_mesh().shape
    (cut,) = mesh_axes([axis], sizes)
    return math.prod(sizes.get(name, 1) for name in cut)


def is_annotated(leaf: Any) -> bool:
    return isinstance(leaf, nn.Partitioned)


def place(annotated: Any, mesh: Mesh | AbstractMesh) -> Any:
    """Turns a tree of shapes with logical axes into plain `ShapeDtypeStruct`s that carry their shardings."""

    def place_leaf(leaf: nn.Partitioned) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.value.shape, leaf.value.dtype, sharding=sharding(leaf.names, mesh))

    return jax.tree.map(place_leaf, annotated, is_leaf=is_annotated)


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)
