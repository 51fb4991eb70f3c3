"""The activations of `model.ffn`, of which the last five are gated (Shazeer 2020)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "swish": jax.nn.silu,
    "glu": jax.nn.sigmoid,
    "bilinear": lambda x: x,
    "reglu": jax.nn.relu,
    "geglu": jax.nn.gelu,  # the tanh form, as in T5 1.1
    "swiglu": jax.nn.silu,
}


def activate(ffn: str, first: jax.Array, second: jax.Array | None = None) -> jax.Array:
    """In float32. A gated layer has a `second` projection."""
    activated = ACTIVATIONS[ffn](first.astype(jnp.float32))
    return activated if second is None else activated * second
