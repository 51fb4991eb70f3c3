"""A batch's tokens as the rows of one matrix, for the products that need one."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from llm_jax.sharding.axes import partition_spec, shards


def flatten_tokens(array: jax.Array) -> jax.Array:
    """[B, T, D] to [N, D]. Where the mesh cuts rows, the tokens are listed device by device, with zeros between.

    Listed row by row, a device's tokens would not be consecutive, and XLA would gather whole rows.
    """
    batch, length, width = array.shape
    row_parts, pieces = _parts(batch, length)
    if pieces == 1:
        return array.reshape(-1, width)
    padded = _cut_along_length(jnp.pad(array, ((0, 0), (0, -length % pieces), (0, 0))))
    return padded.reshape(row_parts, batch // row_parts, pieces, -1, width).swapaxes(1, 2).reshape(-1, width)


def unflatten_tokens(matrix: jax.Array, batch: int, length: int) -> jax.Array:
    """The inverse of `flatten_tokens`."""
    width = matrix.shape[1]
    row_parts, pieces = _parts(batch, length)
    if pieces == 1:
        return matrix.reshape(batch, length, width)
    by_device = matrix.reshape(row_parts, pieces, batch // row_parts, -1, width)
    return _cut_along_length(by_device.swapaxes(1, 2).reshape(batch, -1, width))[:, :length]


def _cut_along_length(array: jax.Array) -> jax.Array:
    """XLA does not carry the cut through padding by itself. The features stay as they lie."""
    spec = PartitionSpec(*partition_spec(["batch", "length"]), PartitionSpec.UNCONSTRAINED)
    return jax.lax.with_sharding_constraint(array, spec)


def _parts(batch: int, length: int) -> tuple[int, int]:
    """How many parts the current mesh cuts the batch and the length into."""
    return math.gcd(batch, shards("batch")), shards("length") if length >= shards("length") else 1
