"""What decoding carries from step to step: arguments and results, never hidden state."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from llm_jax.layers.attention import ENTRY, Attention, CrossAttention, KeysValues
from llm_jax.layers.config import LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.experts.names import CACHED_CHOICES, ROUTER
from llm_jax.layers.feed_forward import FeedForward
from llm_jax.layers.stack.pattern import Pattern
from llm_jax.layers.sublayer import Sublayer, Sublayers
from llm_jax.sharding.axes import constrain


@struct.dataclass
class Cache:
    """All rows write at one `index`, so prompts of different lengths are padded on the left."""

    layers: tuple[dict[str, Any], ...]  # each layer's keys and values apart, so that a step updates them in place
    segments: jax.Array  # [B, S]: 1 where a real token has been written
    index: jax.Array

    def next_positions(self, segments: jax.Array) -> jax.Array:
        """Positions [B, T] of the tokens that follow, where padding takes none."""
        return jnp.maximum(self.segments.sum(1, keepdims=True) + segments.cumsum(1) - 1, 0)


class Memory(NamedTuple):
    """What a decoder reads of its encoder. It may have one row for several consecutive rows of the decoder."""

    encoded: jax.Array | None  # [B, S, D]
    segments: jax.Array | None
    cross_kv: tuple[dict[str, Any], ...] = ()  # in place of `encoded`, each layer's keys and values of it


def empty_cache(pattern: Pattern, sublayers: Sublayers, batch: int, capacity: int, dtype: Any) -> Cache:
    def zeros(config: LayerConfig) -> jax.Array:
        shape = (batch, config.num_kv_heads, capacity, config.head_dim)
        return constrain(jnp.zeros(shape, dtype), "batch", "kv_heads", "length", "head_dim")

    layers = []
    for layer in range(pattern.num_layers):
        entries: dict[tuple[str, ...], Any] = {}
        for path, sublayer in sublayers[pattern.kind(layer).group].items():
            config = sublayer.config
            if isinstance(sublayer, Attention):
                entries[*path, ENTRY] = KeysValues(zeros(config), zeros(config))
            elif isinstance(sublayer, FeedForward) and config.drops_outside_training:
                shape = (batch, 1, capacity, config.experts_per_token)
                entries[*path, ROUTER, CACHED_CHOICES] = constrain(jnp.zeros(shape, jnp.int32), "batch")
        layers.append(traverse_util.unflatten_dict(entries))
    return Cache(tuple(layers), jnp.zeros((batch, capacity), jnp.int32), jnp.zeros((), jnp.int32))


def cross_kv(
    sublayers: Mapping[tuple[str, ...], Sublayer], params: Any, encoded: jax.Array | None, context: Context
) -> dict[str, Any]:
    """One layer's part of `Memory.cross_kv`."""
    entries = {
        (*path, ENTRY): _precompute(sublayer, functools.reduce(operator.getitem, path, params), encoded, context)
        for path, sublayer in sublayers.items()
        if isinstance(sublayer, CrossAttention)
    }
    return traverse_util.unflatten_dict(entries)


@functools.partial(jax.jit, static_argnums=0)  # Traced once, however many layers there are.
def _precompute(attention: CrossAttention, params: Any, encoded: jax.Array, context: Context) -> Any:
    return attention.apply({"params": params}, encoded, context, method="precompute")
