"""From embedded tokens to normalised hidden states: positions, the layers and the final norm."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm_jax.layers.config import Execution, Initializers, LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.embedding import Embedding, RelativeBias
from llm_jax.layers.norm import Norm
from llm_jax.layers.stack.cache import Cache, Memory, cross_kv
from llm_jax.layers.stack.layers import Layers
from llm_jax.layers.stack.pattern import Pattern
from llm_jax.layers.stack.variables import layer_variables
from llm_jax.layers.sublayer import Sublayers
from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.dropout import dropout, fold_in
from llm_jax.ops.positions import rotation, sinusoids
from llm_jax.ops.tuning import tuning
from llm_jax.sharding.axes import constrain


class Stack(nn.Module):
    config: LayerConfig
    pattern: Pattern
    initializers: Initializers
    execution: Execution
    max_length: int
    causal: bool

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None = None,
        segments: jax.Array | None = None,
        memory: Memory | None = None,
        cache: Cache | None = None,
        train: bool = False,
        seeds: jax.Array | None = None,
        rows: jax.Array | None = None,
        in_prefix: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        config, num_layers = self.config, self.pattern.num_layers
        mask = Mask(self.causal, None, segments, segments, padded=self.execution.padded_rows)
        if cache is not None:
            segments = jnp.ones(x.shape[:2], jnp.int32) if segments is None else segments
            positions = cache.next_positions(segments)
            key_segments = jax.lax.dynamic_update_slice_in_dim(cache.segments, segments, cache.index, axis=1)
            mask = Mask(True, None, segments, key_segments, cache.index)
        if in_prefix is not None:
            mask = mask.replace(query_in_prefix=in_prefix, key_in_prefix=_among_keys(in_prefix, cache))
        if positions is None:
            positions = _positions_in_segments(segments, x.shape[1])
        context = Context(self.execution, self.initializers, train, positions, mask, seeds=seeds)
        context = context.replace(max_length=self.max_length)
        if memory is not None:
            context = context.replace(encoded=memory.encoded, encoded_mask=_encoded_mask(mask, memory.segments, x))
        input_seeds = None if seeds is None else fold_in(seeds, num_layers)
        output_seeds = None if seeds is None else fold_in(seeds, num_layers + 1)

        with tuning(self.execution.tuned):
            x, context = self._add_positions(x, context)
            x = dropout(x.astype(self.execution.dtype), config.dropout, input_seeds, config.dropout_axis)
            x = constrain(x, "batch", "length", "residual")
            layers = Layers(self, config, self.pattern, context, rows)
            if self.is_initializing() and self.is_mutable_collection("params"):
                layers.initialize(x)
            x, written = layers.run(x, cache, memory)
            x = Norm(config, name="final_norm")(x)
        if config.shared_dropout:  # T5 drops here too, and shares this mask only in the decoder.
            x = dropout(x, config.dropout, output_seeds, 1 if self.causal else None)
        if cache is None:
            return x, None
        return x, Cache(written, key_segments, cache.index + x.shape[1])

    @nn.nowrap
    def _add_positions(self, x: jax.Array, context: Context) -> tuple[jax.Array, Context]:
        """To the tokens, or to what attention will be given."""
        config, positions, mask = self.config, context.positions, context.mask
        if config.positions == "learned":
            table = Embedding(self.max_length, config.d_model, "length", self.initializers.embedding, name="positions")
            return x + table(jnp.broadcast_to(positions, x.shape[:2])), context
        if config.positions == "sinusoidal":
            return x * config.d_model**0.5 + sinusoids(positions, config.d_model), context
        if config.positions == "rope":
            angles = rotation(positions, config.head_dim, config.rope_theta, config.rope_scaling)
            return x, context.replace(rotation=angles)
        if config.positions == "relative":
            queries = x.shape[1]
            keys = queries if mask.key_segments is None else mask.key_segments.shape[1]
            offset = 0 if mask.offset is None else mask.offset
            bidirectional = not self.causal or bool(config.prefix_lm)
            bias = RelativeBias(config, bidirectional, name="relative_bias")(queries, keys, offset)
            return x, context.replace(bias=bias)
        return x, context

    def precompute_cross_kv(self, memory: Memory, sublayers: Sublayers) -> Memory:
        """Takes each cross-attention's keys and values once, for all the steps of decoding."""
        context = Context(self.execution, self.initializers, False, jnp.zeros((1, 1), jnp.int32), Mask())
        with tuning(self.execution.tuned):
            layers = tuple(
                cross_kv(sublayers[self.pattern.kind(layer).group], variables["params"], memory.encoded, context)
                for layer, variables in enumerate(layer_variables(self, self.pattern))
            )
        return Memory(None, memory.segments, layers)


def _positions_in_segments(segments: jax.Array | None, length: int) -> jax.Array:
    index = jnp.arange(length)[None]
    if segments is None:
        return index
    starts_segment = segments != jnp.roll(segments, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(starts_segment, index, 0), axis=1)


def _among_keys(in_prefix: jax.Array, cache: Cache | None) -> jax.Array:
    """What is in a cache already cannot see these tokens any more, so it is no part of their prefix."""
    if cache is None:
        return in_prefix
    none = jnp.zeros(cache.segments.shape, in_prefix.dtype)
    return jax.lax.dynamic_update_slice_in_dim(none, in_prefix, cache.index, axis=1)


def _encoded_mask(own: Mask, input_segments: jax.Array | None, x: jax.Array) -> Mask:
    if input_segments is None:
        return Mask()
    segments = jnp.ones(x.shape[:2], jnp.int32) if own.query_segments is None else own.query_segments
    segments = segments.reshape(len(input_segments), -1)
    return Mask(query_segments=segments, key_segments=input_segments, padded=own.padded)
