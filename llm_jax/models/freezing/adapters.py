"""Low-rank adapters in the parameter tree. Each lies beside its `Linear`'s kernel, which finds it there."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.layers.linear import LORA_A, LORA_B, LORA_SCALE, Linear
from llm_jax.models.build import build
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.config import LoraConfig
from llm_jax.models.freezing.names import Part, Path, matching, require_matching
from llm_jax.models.outline import init_annotated
from llm_jax.models.transformer import Params, Transformer

KERNEL = "kernel"


def adapter_paths(kernel: Path) -> tuple[Path, Path]:
    """Those of A and B. They are kernels too, so optimizers treat them as matrices."""
    module = kernel[:-1]
    return (*module, LORA_A, KERNEL), (*module, LORA_B, KERNEL)


def scale_path(kernel: Path) -> Path:
    return (*kernel[:-1], LORA_SCALE)


def is_adapter(path: Path) -> bool:
    return len(path) > 1 and path[-2] in (LORA_A, LORA_B)


def linear_kernels(config: ModelConfig) -> frozenset[Path]:
    """The matrices that can take an adapter."""
    return _linear_kernels(build(config))


@functools.cache
def _linear_kernels(module: Transformer) -> frozenset[Path]:
    found = set()

    def record(call: Callable[..., Any], arguments: Any, options: Any, called: Any) -> Any:
        if isinstance(called.module, Linear):
            found.add((*called.module.path, KERNEL))
        return call(*arguments, **options)

    with nn.intercept_methods(record):
        jax.eval_shape(lambda: init_annotated(module, jax.random.key(0)))
    return frozenset(found)


def targeted(lora: LoraConfig, config: ModelConfig, parts: list[Part]) -> set[Part]:
    kernels = linear_kernels(config)
    adaptable = [part for part in parts if part.path in kernels]
    selected: set[Part] = set()
    for name in lora.targets:
        others = matching(name, parts)
        if others and not matching(name, adaptable):
            raise UserError(
                f"lora.targets: {name!r} matches no Linear layer, and only those take adapters. It matches "
                f"{'/'.join(others[0].path)}. To train that whole, name it in lora.also_train."
            )
        selected.update(require_matching("lora.targets", name, adaptable))
    return selected


def annotated_adapter(kernel: nn.Partitioned, rank: int) -> tuple[nn.Partitioned, nn.Partitioned]:
    """A is cut over the mesh as the kernel's rows are, and B as its columns."""
    *layers, inputs, outputs = kernel.value.shape
    *layer_axes, input_axis, output_axis = kernel.names
    a = jax.ShapeDtypeStruct((*layers, inputs, rank), jnp.float32)
    b = jax.ShapeDtypeStruct((*layers, rank, outputs), jnp.float32)
    return (
        nn.LogicallyPartitioned(a, (*layer_axes, input_axis, None)),
        nn.LogicallyPartitioned(b, (*layer_axes, None, output_axis)),
    )


def draw(path: Path, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    """As peft starts them: A like a new linear layer of PyTorch's, and B at zero, so that the model is unchanged."""
    if path[-2] == LORA_B:
        return jnp.zeros(shape, jnp.float32)
    bound = shape[-2] ** -0.5
    own_key = jax.random.fold_in(key, zlib.crc32("/".join(path).encode()))
    return jax.random.uniform(own_key, shape, jnp.float32, -bound, bound)


def merge(leaves: dict[Path, jax.Array]) -> Params:
    """The plain tree that computes the same. It takes each adapted kernel out of `leaves`, which frees it."""
    merged = {}
    for path in [path for path in leaves if path[-1] == KERNEL and scale_path(path) in leaves]:
        a, b = (leaves.pop(each) for each in adapter_paths(path))
        merged[path] = add_product(leaves.pop(path), a, b, leaves.pop(scale_path(path)))
    return traverse_util.unflatten_dict(leaves | merged)


def add_product(matrix: jax.Array, a: Any, b: Any, scale: Any) -> jax.Array:
    """`matrix + scale * a @ b`, in the matrix's type and layout. All four may have a leading axis of layers."""
    return jax.block_until_ready(_product_adder(matrix.sharding)(matrix, a, b, scale))


@functools.cache
def _product_adder(sharding: Any) -> Callable[..., jax.Array]:
    def add_one(operands: tuple[jax.Array, ...]) -> jax.Array:
        matrix, a, b, scale = operands
        return (matrix + scale * jnp.matmul(a, b, precision="highest")).astype(matrix.dtype)

    def add(*operands: jax.Array) -> jax.Array:
        # Layer by layer, so that a stack in bfloat16 never exists in float32.
        return jax.lax.map(add_one, operands) if operands[0].ndim == 3 else add_one(operands)

    return jax.jit(add, out_shardings=sharding)
