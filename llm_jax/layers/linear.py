"""A matrix with logical axes, and its low-rank adapter if the parameters hold one."""

from typing import Any

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer

from llm_jax.layers.parameter import parameter
from llm_jax.ops import float8
from llm_jax.ops.gather import gather
from llm_jax.ops.matmul import add_bias, contract
from llm_jax.sharding.axes import Axes, constrain

LORA_A, LORA_B, LORA_SCALE = "lora_a", "lora_b", "lora_scale"


class Linear(nn.Module):
    """Computes in its input's type. The kernel is always a matrix, so that Adafactor can factor it."""

    features: int
    axes: tuple[str, str]
    kernel_init: Initializer = nn.initializers.lecun_normal()
    use_bias: bool = False
    float8: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = parameter(self, "kernel", self.kernel_init, (x.shape[-1], self.features), self.axes)
        kernel = _gathered(kernel, self.axes, x.dtype)
        y = float8.project(x, kernel) if self.float8 else contract("bti,io->bto", x, kernel, x.dtype)
        if self.use_bias:
            bias = parameter(self, "bias", nn.initializers.zeros, (self.features,), _in_use(self.axes[1:]))
            y = add_bias(y, bias)
        if self.has_variable("params", LORA_A):
            y = y + self._low_rank_update(x)
        return constrain(y, "batch", "length", "residual" if self.axes[1] == "embed" else self.axes[1])

    @nn.nowrap
    def _low_rank_update(self, x: jax.Array) -> jax.Array:
        """scale * (x A) B (Hu et al. 2021). In this order, nothing has the kernel's size."""
        params: Any = self.variables["params"]
        a = _gathered(params[LORA_A]["kernel"], (self.axes[0], None), x.dtype)
        b = _gathered(params[LORA_B]["kernel"], (None, self.axes[1]), x.dtype)
        scale = params[LORA_SCALE]
        reduced = constrain(contract("bti,io->bto", x, a, x.dtype), "batch", "length", None)
        return contract("bti,io->bto", (scale * reduced).astype(x.dtype), b, x.dtype)


def _in_use(axes: Axes) -> tuple[Any, ...]:
    return tuple("features" if axis == "embed" else axis for axis in axes)


def _gathered(matrix: jax.Array, axes: Axes, dtype: Any) -> jax.Array:
    """Cast first and gathered second, so that fsdp moves half the bytes."""
    return gather(matrix.astype(dtype), axes, _in_use(axes))
