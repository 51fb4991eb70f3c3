"""A parameter cannot be declared without its logical axes."""

from typing import cast

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer


def parameter(
    module: nn.Module, name: str, init: Initializer, shape: tuple[int, ...], axes: tuple[str | None, ...]
) -> jax.Array:
    return cast(jax.Array, module.param(name, nn.with_logical_partitioning(init, axes), shape))  # Flax unboxes it.
