"""Products in the compute type that accumulate in float32."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from llm_jax.ops.tokens import flatten_tokens
from llm_jax.ops.tuning import is_tuned
from llm_jax.sharding.target import platform


def exact_in_float32(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """For whatever is traced in it, a library's kernel too. Accelerators round float32 operands unless told."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def product(equation: str, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """An einsum with a result of `dtype`."""
    if platform() != "cpu":
        # A bfloat16 result halves what the mesh has to move. Unless told, these chips round float32 operands.
        precision = "highest" if left.dtype == jnp.float32 else None
        return jnp.einsum(equation, left, right, precision=precision, preferred_element_type=dtype)
    if equation.startswith("bt") and ",bt" in equation:  # Summed over two axes, XLA would copy an operand transposed.
        left, right = flatten_tokens(left), flatten_tokens(right)
        equation = equation.replace("bt", "n")
    # A CPU's bfloat16 kernels only write float32. It rounds no operand, and at "highest" jax 0.12.2 multiplies a vector
    # by a matrix many times slower.
    return jnp.einsum(equation, left, right, precision="default", preferred_element_type=jnp.float32).astype(dtype)


def contract(equation: str, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A `product` that is to be differentiated."""
    return (_with_cast_gradients if is_tuned() else product)(equation, left, right, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def _with_cast_gradients(equation: str, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The backward products take operands of the compute type too. JAX's own rule would take them in float32."""
    return product(equation, left, right, dtype)


def _forward(
    equation: str, left: jax.Array, right: jax.Array, dtype: DTypeLike
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return product(equation, left, right, dtype), (left, right)


def _backward(
    equation: str, dtype: DTypeLike, operands: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right = operands
    left_axes, right_axes, result_axes = equation.replace("->", ",").split(",")
    gradient = gradient.astype(left.dtype)
    return (
        product(f"{result_axes},{right_axes}->{left_axes}", gradient, right, left.dtype),
        product(f"{left_axes},{result_axes}->{right_axes}", left, gradient, right.dtype),
    )


_with_cast_gradients.defvjp(_forward, _backward)


def add_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """A product [B, T, O] plus a float32 bias, whose gradient is summed in float32."""
    return add_cast_bias(y, bias) if is_tuned() and platform() == "gpu" else (y + bias).astype(y.dtype)


@jax.custom_vjp
def add_cast_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """cuBLAS adds a bias of the product's own type as it writes, which saves a pass over the product."""
    return y + bias.astype(y.dtype)


add_cast_bias.defvjp(
    lambda y, bias: (add_cast_bias(y, bias), bias),
    lambda bias, gradient: (gradient, gradient.astype(jnp.float32).sum((0, 1)).astype(bias.dtype)),
)
