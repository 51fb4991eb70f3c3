"""A tile's product with one of an expert's matrices."""

import jax

from llm_jax.ops import float8
from llm_jax.ops.matmul import product
from llm_jax.ops.tuning import is_tuned


def project(x: jax.Array, kernel: jax.Array, in_float8: bool) -> jax.Array:
    """[N, I] by [I, O], in the type of x."""
    if in_float8:
        return float8.project(x[None], kernel.astype(x.dtype))[0]
    return (_with_wide_gradient if is_tuned() else _project)(x, kernel)


def _project(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return product("ni,io->no", x, kernel.astype(x.dtype), x.dtype)


def _backward(operands: tuple[jax.Array, jax.Array], y_grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The kernel's gradient has the kernel's own type, so that cuBLAS adds it to a float32 sum as it writes."""
    x, kernel = operands
    x_grad = product("no,io->ni", y_grad, kernel.astype(x.dtype), x.dtype)
    return x_grad, product("ni,no->io", x, y_grad, kernel.dtype)


_with_wide_gradient = jax.custom_vjp(_project)
_with_wide_gradient.defvjp(lambda x, kernel: (_project(x, kernel), (x, kernel)), _backward)
