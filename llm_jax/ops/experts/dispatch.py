"""The experts on the mesh: tokens travel along `expert`, and the matrices stay."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from llm_jax.ops.experts.loops import Expert, Tokens, through_experts
from llm_jax.ops.experts.tiles import Tiles
from llm_jax.sharding.axes import Axes, mesh_axes, partition_spec, shards
from llm_jax.sharding.target import platform


def dispatch(
    expert: Expert,
    weights: dict[str, jax.Array],
    axes: Mapping[str, Axes],
    x: jax.Array,
    choices: jax.Array,
    gates: jax.Array,
    seeds: jax.Array | None,
) -> jax.Array:
    """For each token of x [B, T, D], the sum over its `choices` [B, T, C] of that expert's output times the gate.

    `weights` have a leading axis of X, and the logical `axes`. A choice of X is of no expert. `seeds` are [B].
    `expert` is given a device's part of the "mlp" axis, and the parts' outputs are summed.
    """
    num_experts, chip = len(next(iter(weights.values()))), platform()
    expert_axes, tensor_axes, weight_axes = cutting("experts"), cutting("mlp"), cutting("embed", beside="experts")

    def on_device(weights: Any, x: jax.Array, choices: jax.Array, gates: jax.Array, seeds: Any) -> jax.Array:
        for name in weights:
            if "embed" in axes[name]:
                weights[name] = _gather(weights[name], weight_axes, axes[name].index("embed"))
        x = _gather(x, tensor_axes, axis=2)
        rows, length, width = x.shape
        tokens = Tokens(x.reshape(-1, width), gates.reshape(-1), None if seeds is None else jnp.repeat(seeds, length))
        tiles = Tiles.of(choices.reshape(rows * length, -1), num_experts, expert_axes, chip)
        y = through_experts(expert, weights, tokens, tiles).reshape(x.shape)
        return jax.lax.psum_scatter(y, tensor_axes, scatter_dimension=2, tiled=True) if tensor_axes else y

    if jax.sharding.get_abstract_mesh().empty:
        return on_device(dict(weights), x, choices, gates, seeds)
    batch = None if len(x) % shards("batch") else "batch"
    stream, by_choice = partition_spec([batch, "length", "residual"]), partition_spec([batch, "length"])
    specs = ({name: partition_spec(axes[name]) for name in weights}, stream, by_choice, by_choice)
    on_mesh = jax.shard_map(on_device, in_specs=(*specs, partition_spec([batch])), out_specs=stream, check_vma=False)
    y = on_mesh(weights, _pad_length(x, 0), _pad_length(choices, num_experts), _pad_length(gates, 0), seeds)
    return y[:, : x.shape[1]]


def cutting(axis: str, beside: str | None = None) -> tuple[str, ...]:
    """The current mesh's axes that cut a logical one, in an array that also has the axis `beside`."""
    present = jax.sharding.get_abstract_mesh().shape
    return tuple(name for name in mesh_axes([axis, beside], present)[0] if present.get(name, 1) > 1)


def _gather(array: jax.Array, along: tuple[str, ...], axis: int) -> jax.Array:
    return jax.lax.all_gather(array, along, axis=axis, tiled=True) if along else array


def _pad_length(array: jax.Array, value: int) -> jax.Array:
    return jnp.pad(array, ((0, 0), (0, -array.shape[1] % shards("length")), (0, 0)), constant_values=value)
