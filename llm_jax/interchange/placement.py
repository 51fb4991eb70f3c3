"""Puts another library's tensor into one of our sharded parameters, a device's piece at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Index = tuple[slice, ...]
Place = tuple[int, ...]  # along a stacked parameter's leading axes: a layer's, and an expert's


def put(
    read: Callable[[Index], np.ndarray], leaf: jax.ShapeDtypeStruct, place: Place | None, stack: jax.Array | None
) -> jax.Array:
    """Each device takes its own part from `read`. A layer or an expert is written into its stack there, in place."""
    shape, sharding = leaf.shape, leaf.sharding
    if place is not None:
        shape, sharding = shape[len(place) :], NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[len(place) :]))

    def send(device: jax.Device, index: Index) -> jax.Array:
        part, piece = read(index), np.zeros(sharding.shard_shape(shape), leaf.dtype)
        piece[: len(part)] = part  # The rest is the vocabulary's padding.
        return jax.device_put(piece, device).block_until_ready()

    # One by one: `make_array_from_callback` would hold the pieces for all devices at once.
    pieces = [send(device, index) for device, index in sharding.addressable_devices_indices_map(shape).items()]
    placed = jax.make_array_from_single_device_arrays(shape, sharding, pieces)
    if place is None:
        return placed
    stack = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding) if stack is None else stack
    return _layer_writer(leaf.sharding)(stack, placed, place).block_until_ready()


@functools.cache
def _layer_writer(sharding: NamedSharding) -> Any:
    def write(stack: jax.Array, part: jax.Array, place: Place) -> jax.Array:
        starts = (*place, *[0] * part.ndim)
        return jax.lax.dynamic_update_slice(stack, jnp.expand_dims(part, range(len(place))), starts)

    return jax.jit(write, donate_argnums=0, out_shardings=sharding)
