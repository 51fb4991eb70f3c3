"""A part of a block that states its own FLOPs and sizes, for `inspect`, `plan` and the `auto` settings."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn

from llm_jax.layers.config import LayerConfig
from llm_jax.ops.attention import Kernel
from llm_jax.ops.recompute import Remat


class RowShape(NamedTuple):
    """One row, as a layer meets it."""

    length: int
    input_length: int  # the encoder's, or 0
    causal: bool
    window: int | None
    itemsize: int  # of the compute type
    kernels: Mapping[str, Kernel]  # by kind of attention
    platform: str


class Cost(NamedTuple):
    """Of one row through a sublayer, before the mesh's `tensor` axis divides it."""

    multiply_adds: int  # of the forward pass
    recomputed: Mapping[Remat, int]  # those that the backward pass does again
    kept_bytes: Mapping[Remat, int]  # for the backward pass
    matrices: int
    gradient_bytes: int = 0  # that pass through it
    scratch_bytes: int = 0  # of its kernel
    cached: int = 0  # values that decoding keeps for each token
    in_attention: int = 0  # those of the multiply-adds that an attention kernel does
    moved_bytes: Mapping[Remat, int] = {}  # read and written between its products on a GPU, in both passes
    routed: int = 0  # values that go to the experts; as many come back, and the backward pass moves three times as many


class Sublayer(nn.Module):
    config: LayerConfig

    def cost(self, row: RowShape) -> Cost:
        raise NotImplementedError


Sublayers = Mapping[str, Mapping[tuple[str, ...], Sublayer]]  # by group of layers, and by their path in its block
