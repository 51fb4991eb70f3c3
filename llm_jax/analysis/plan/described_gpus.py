"""GPUs that are only described. XLA's GPU compiler takes them with no GPU, if JAX's CUDA plugin is installed."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import topologies
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from llm_jax.sharding.chips import Chip, Machine
from llm_jax.sharding.mesh import mesh_from
from llm_jax.sharding.target import HOPPER
from llm_jax.training.recipes.recipe import Recipe

STAND_IN_SCOPE = "attention_stand_in"
# An H100's. They steer how kernels are tiled, not which arrays are kept.
_COMMON = {
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "dnn_version": '"9.19.0"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "max_blocks_per_multiprocessor": 32,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def described_mesh(recipe: Recipe, machine: Machine) -> Mesh:
    """The recipe's mesh on the machine's GPUs, numbered node by node."""
    mesh = recipe.mesh.resolve(machine.devices, recipe.sharded_dimensions)
    target, shape = _target(machine.chip), f"1x{machine.islands}x{machine.chips}"
    topology = topologies.get_topology_desc("described", "cuda", target_config=target, topology=shape)
    return mesh_from(np.array(topology.devices).reshape(mesh.sizes), mesh.names)


def _target(chip: Chip) -> str:
    major, minor = divmod(round(10 * chip.cuda_capability), 10)
    extension = "ACCELERATED_FEATURES" if chip.cuda_capability >= HOPPER else "NONE"
    device = _COMMON | {
        "name": f'"{chip.device_kind}"',
        "cuda_compute_capability": f"{{major: {major} minor: {minor} feature_extension: {extension}}}",
        "device_memory_size": int(chip.capacity),
        "memory_bandwidth": int(chip.memory_rate),
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "{chip.device_kind}"'


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN compiles only on a GPU. In its place goes a cheap function that keeps the same arrays for its gradient."""
    stand_in = jax.custom_vjp(lambda *operands: _forward(*operands)[0])
    stand_in.defvjp(_forward, _backward)
    with mock.patch.object(jax.nn, "dot_product_attention", lambda *operands, **_: stand_in(*operands)):
        yield


def _opaque(arrays: Any) -> Any:
    """As a kernel's operands or results are: whole in memory, row by row, and fused with nothing."""

    def row_major(array: jax.Array) -> jax.Array:
        return with_layout_constraint(array, Layout(tuple(range(array.ndim))))

    return jax.lax.optimization_barrier(jax.tree.map(row_major, arrays))


@jax.named_scope(STAND_IN_SCOPE)
def _forward(query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, Any]:
    operands = _opaque((query, key, value, bias))
    corners = sum(array[:1, :1, :1, :1] for array in operands if array is not None)
    context = checkpoint_name(_opaque(operands[0] + corners), "attention")
    return context, (operands, context)


@jax.named_scope(STAND_IN_SCOPE)
def _backward(kept: Any, gradient: jax.Array) -> Any:
    (operands, context), gradient = jax.lax.optimization_barrier((kept, _opaque(gradient)))
    corner = (context + gradient)[:1, :1, :1, :1]
    return _opaque(jax.tree.map(lambda array: array + corner, operands))
