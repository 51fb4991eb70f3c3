"""Attention on rows that `mesh.sequence` cuts along their length.

An all-to-all trades each device's piece of every head for whole rows of a few heads (Jacobs et al. 2023, Ulysses). Any
kernel then runs as on one device, and every device has the same triangle of a causal mask to work out. A second
all-to-all trades the results back.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.attention.padding import pad_axis
from llm_jax.ops.attention.per_device import ShardKernel, on_each_device
from llm_jax.sharding.axes import shards

_AXIS = "sequence"


class Deal(NamedTuple):
    """How the devices along `sequence` share out their rows and heads. Zeros fill up what does not divide."""

    row_parts: int
    head_parts: int
    rows: int  # on each device
    heads: int
    kv_heads: int
    kv_copies: int  # of each key-value head, where several devices' query heads share it


def deal(rows: int, heads: int, kv_heads: int, devices: int) -> Deal:
    """The deal with the least work for a device, and then with the fewest keys to move."""
    group_size = heads // kv_heads
    deals = []
    for row_parts in range(1, devices + 1):
        if devices % row_parts != 0:
            continue
        head_parts = devices // row_parts
        own_rows = math.ceil(rows / row_parts)
        own_heads = math.ceil(heads / head_parts)
        own_group_size = math.gcd(own_heads, group_size)  # Runs of so many heads never straddle two groups.
        own_kv_heads = own_heads // own_group_size
        deals.append(Deal(row_parts, head_parts, own_rows, own_heads, own_kv_heads, group_size // own_group_size))
    return min(deals, key=lambda each: (each.rows * each.heads, each.rows * each.kv_heads))


def uneven_deal(batch_size: int, num_heads: int) -> str:
    """What it costs if the current mesh has to fill up a microbatch's heads with zeros, or "" if it need not."""
    devices = shards("length")
    rows, heads = batch_size // shards("batch"), num_heads // shards("heads")
    if rows * heads % devices == 0:
        return ""
    dealt = deal(rows, heads, heads, devices)
    slowdown = devices * dealt.rows * dealt.heads / (rows * heads)
    return (
        f"mesh.sequence = {devices} does not divide a device's rows x heads = {rows} x {heads}, so attention does "
        f"{slowdown:.3g} times the work. Set mesh.sequence={math.gcd(devices, rows * heads)}, or give each device a "
        f"multiple of {devices // math.gcd(devices, heads)} rows in a microbatch."
    )


def on_whole_rows(
    kernel: ShardKernel, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, bias: jax.Array | None
) -> jax.Array:
    """`kernel`'s result. Like the queries, keys and values, it is cut along its length."""
    devices = shards("length")
    queries, keys = query.shape[2], key.shape[2]

    def on_device(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, bias: jax.Array | None) -> jax.Array:
        rows, heads = query.shape[:2]
        dealt = deal(rows, heads, key.shape[1], devices)
        query = _to_whole_rows(query, dealt, dealt.heads)[:, :, :queries]
        key = _to_whole_rows(jnp.repeat(key, dealt.kv_copies, axis=1), dealt, dealt.kv_heads)[:, :, :keys]
        value = _to_whole_rows(jnp.repeat(value, dealt.kv_copies, axis=1), dealt, dealt.kv_heads)[:, :, :keys]
        row_part, head_part = divmod(jax.lax.axis_index(_AXIS), dealt.head_parts)
        mask = jax.tree.map(lambda leaf: _part(leaf, row_part, dealt.row_parts) if jnp.ndim(leaf) else leaf, mask)
        if bias is not None:
            bias = _part(bias, head_part, dealt.head_parts)
        context = kernel(query, key, value, mask, bias)
        return _to_pieces(_in_equal_pieces(context, devices), dealt)[:rows, :heads]

    query, key, value = (_in_equal_pieces(array, devices) for array in (query, key, value))
    return on_each_device(on_device, query, key, value, mask, bias)[:, :, :queries]


def _in_equal_pieces(array: jax.Array, devices: int) -> jax.Array:
    """XLA pads a length that does not divide in just this way, so no token moves."""
    return pad_axis(array, 2, -array.shape[2] % devices)


def _to_whole_rows(piece: jax.Array, dealt: Deal, own_heads: int) -> jax.Array:
    """From this device's piece [B, H, T / devices, E] of all rows and heads, to its own ones [b, h, T, E]."""
    rows, heads, length, head_dim = piece.shape
    piece = pad_axis(piece, 0, dealt.row_parts * dealt.rows - rows)
    piece = pad_axis(piece, 1, dealt.head_parts * own_heads - heads)
    by_part = piece.reshape(dealt.row_parts, dealt.rows, dealt.head_parts, own_heads, length, head_dim)
    by_device = by_part.swapaxes(1, 2).reshape(-1, own_heads, length, head_dim)
    return jax.lax.all_to_all(by_device, _AXIS, split_axis=0, concat_axis=2, tiled=True)


def _to_pieces(whole_rows: jax.Array, dealt: Deal) -> jax.Array:
    """The inverse of `_to_whole_rows`, with the added rows and heads still there."""
    by_device = jax.lax.all_to_all(whole_rows, _AXIS, split_axis=2, concat_axis=0, tiled=True)
    _, own_heads, length, head_dim = by_device.shape
    by_part = by_device.reshape(dealt.row_parts, dealt.head_parts, dealt.rows, own_heads, length, head_dim)
    return by_part.swapaxes(1, 2).reshape(dealt.row_parts * dealt.rows, -1, length, head_dim)


def _part(array: jax.Array, index: jax.Array, parts: int) -> jax.Array:
    """One of so many equal parts of the leading axis."""
    padded = pad_axis(array, 0, -len(array) % parts)
    return padded.reshape(parts, -1, *array.shape[1:])[index]
