"""A layer's product and its two gradients in 8 bits, each operand scaled by its own largest value.

The types are those of Micikevicius et al. (2022): E4M3 for weights and activations, and E5M2 for gradients.
No scale is carried from step to step, so the stored state is the same as in any other precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from llm_jax.ops.matmul import product
from llm_jax.ops.tokens import flatten_tokens, unflatten_tokens


class Quantized(NamedTuple):
    values: jax.Array
    scale: jax.Array  # a power of two, which bfloat16 holds exactly


def quantize(x: jax.Array, dtype: Any) -> Quantized:
    abs_max = jnp.abs(x).max().astype(jnp.float32)
    abs_max = jnp.maximum(abs_max, 1e-20)  # An array of zeros needs a scale too.
    scale = _next_power_of_two(abs_max / float(jnp.finfo(dtype).max))
    scaled = x.astype(jnp.float32) * (1 / scale)
    return Quantized(scaled.astype(dtype), scale.astype(x.dtype))


def _next_power_of_two(x: jax.Array) -> jax.Array:
    """By clearing the mantissa. `frexp` and `ldexp` are dozens of operations, which double the time to compile."""
    exponent_bits = jax.lax.bitcast_convert_type(x, jnp.uint32) & jnp.uint32(0x7F80_0000)
    return 2 * jax.lax.bitcast_convert_type(exponent_bits, jnp.float32)


def _multiply(equation: str, left: Quantized, right: Quantized) -> jax.Array:
    """XLA makes this one of cuBLAS's float8 kernels."""
    # Without the barrier it merges the products that share an operand, and takes the merged one in 16 bits.
    left_scale, right_scale = jax.lax.optimization_barrier((left.scale, right.scale))
    dtype = left_scale.dtype
    dequantized_left = left.values.astype(dtype) * left_scale
    dequantized_right = right.values.astype(dtype) * right_scale
    return product(equation, dequantized_left, dequantized_right, dtype)


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[Quantized, Quantized]]:
    batch, length = x.shape[:2]
    quantized_x = quantize(flatten_tokens(x), jnp.float8_e4m3fn)
    quantized_kernel = quantize(kernel, jnp.float8_e4m3fn)
    y = unflatten_tokens(_multiply("ni,io->no", quantized_x, quantized_kernel), batch, length)
    return y, (quantized_x, quantized_kernel)


def _backward(residuals: tuple[Quantized, Quantized], y_grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    quantized_x, quantized_kernel = residuals
    batch, length = y_grad.shape[:2]
    quantized_grad = quantize(flatten_tokens(y_grad), jnp.float8_e5m2)
    x_grad = unflatten_tokens(_multiply("no,io->ni", quantized_grad, quantized_kernel), batch, length)
    kernel_grad = _multiply("ni,no->io", quantized_x, quantized_grad)
    return x_grad, kernel_grad


@jax.custom_vjp
def project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[B, T, I] by [I, O]."""
    y, _ = _forward(x, kernel)
    return y


project.defvjp(_forward, _backward)
