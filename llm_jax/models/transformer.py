"""The two shapes of a model: a decoder alone, and an encoder with a decoder. Their blocks come from a family."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from llm_jax.layers.config import Execution
from llm_jax.layers.embedding import Embedding
from llm_jax.layers.stack.cache import Cache, Memory, empty_cache
from llm_jax.layers.stack.stack import Stack
from llm_jax.layers.sublayer import Sublayers
from llm_jax.models.architecture import Architecture, architecture_of
from llm_jax.models.config import ModelConfig
from llm_jax.models.outline import outline
from llm_jax.ops import cross_entropy
from llm_jax.ops.dropout import fold_in, row_seeds

Params = dict[str, Any]


class Transformer(nn.Module):
    """What the two share: the vocabulary, the decoder and its cache."""

    config: ModelConfig
    execution: Execution = Execution()
    # Filled in from the config. It is a field so that a block which is registered again makes another module.
    architecture: Architecture = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.architecture is None or self.architecture.config != self.config:
            self.architecture = architecture_of(self.config)
        super().__post_init__()

    def setup(self) -> None:
        config, init = self.config, self.architecture.initializers(self.config)
        self.embedding = Embedding(config.padded_vocab_size, config.d_model, "vocab", init.embedding)
        if not config.tie_embeddings:
            self.output = Embedding(config.padded_vocab_size, config.d_model, "vocab", init.output)
        self.decoder = Stack(config, self.architecture.decoder, init, self.execution, config.max_length, causal=True)
        if self.architecture.encoder:
            pattern = self.architecture.encoder
            self.encoder = Stack(config, pattern, init, self.execution, config.max_length, causal=False)

    def output_table(self) -> jax.Array:
        """[V, D], padding included. Models return hidden states, so that a loss can take this product in chunks."""
        return (self.embedding if self.config.tie_embeddings else self.output).table

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[B, T, vocab_size] in float32."""
        return cross_entropy.logits(hidden, self.output_table(), self.config.vocab_size)[..., : self.config.vocab_size]

    @nn.nowrap
    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return empty_cache(self.architecture.decoder, self._decoder_sublayers(), batch, capacity, self.execution.dtype)

    @nn.nowrap
    def _decoder_sublayers(self) -> Sublayers:
        return outline(self).sublayers["decoder"]

    @nn.nowrap
    def _dropout_seeds(self, batch: int, train: bool, rows: jax.Array | None) -> jax.Array | None:
        has_jitter = self.config.num_experts and self.config.router_jitter
        if not train or not (self.config.dropout or has_jitter):
            return None
        return row_seeds(self.make_rng("dropout"), jnp.arange(batch) if rows is None else rows)

    @nn.nowrap
    def _initialize_output(self) -> None:
        """The forward pass ends before the output table, so `init` would not reach it."""
        if self.is_initializing():
            self.output_table()


class Decoder(Transformer):
    def __call__(
        self,
        tokens: jax.Array,
        *,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
        in_prefix: jax.Array | None = None,
        train: bool = False,
        rows: jax.Array | None = None,
    ) -> jax.Array:
        """Hidden states [B, T, D] for tokens [B, T].

        `segments` number the examples packed in a row from 1, with 0 for padding. `in_prefix` is 1 for the tokens of
        each example's prefix, which see each other both ways. With `train`, dropout draws on the `dropout` stream,
        keyed by `rows`: each row's index in the whole batch.
        """
        chex.assert_rank(tokens, 2)
        self._initialize_output()
        seeds = self._dropout_seeds(len(tokens), train, rows)
        x = self.embedding(tokens)
        hidden, _ = self.decoder(x, positions, segments, train=train, seeds=seeds, rows=rows, in_prefix=in_prefix)
        return hidden

    def extend(
        self, tokens: jax.Array, cache: Cache, segments: jax.Array | None = None, in_prefix: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        """Hidden states of the tokens that follow those in the cache. `segments` is 0 at padding, else 1.

        A prefix has to come whole in one call.
        """
        hidden, longer = self.decoder(self.embedding(tokens), segments=segments, cache=cache, in_prefix=in_prefix)
        assert longer is not None
        return hidden, longer


class EncoderDecoder(Transformer):
    def __call__(
        self,
        inputs: jax.Array,
        tokens: jax.Array,
        *,
        input_segments: jax.Array | None = None,
        segments: jax.Array | None = None,
        positions: jax.Array | None = None,
        train: bool = False,
        rows: jax.Array | None = None,
    ) -> jax.Array:
        """The decoder's hidden states [B, T, D] for inputs [B, S] and tokens [B, T], the targets shifted right.

        The other arguments are as for a `Decoder`.
        """
        chex.assert_rank([inputs, tokens], 2)
        self._initialize_output()
        seeds = self._dropout_seeds(len(tokens), train, rows)
        encoder_seeds, decoder_seeds = (None, None) if seeds is None else (fold_in(seeds, 0), fold_in(seeds, 1))
        x = self.embedding(inputs)
        encoded, _ = self.encoder(x, segments=input_segments, train=train, seeds=encoder_seeds, rows=rows)
        memory = Memory(encoded, input_segments)
        x = self.embedding(tokens)
        hidden, _ = self.decoder(x, positions, segments, memory, train=train, seeds=decoder_seeds, rows=rows)
        return self._scale(hidden)

    def encode(self, inputs: jax.Array, input_segments: jax.Array | None = None) -> Memory:
        """The cross-attention's keys and values, for `extend`."""
        encoded, _ = self.encoder(self.embedding(inputs), segments=input_segments)
        return self.decoder.precompute_cross_kv(Memory(encoded, input_segments), self._decoder_sublayers())

    def extend(self, tokens: jax.Array, cache: Cache, memory: Memory) -> tuple[jax.Array, Cache]:
        """Hidden states of the tokens that follow those in the cache."""
        hidden, longer = self.decoder(self.embedding(tokens), memory=memory, cache=cache)
        assert longer is not None
        return self._scale(hidden), longer

    @nn.nowrap
    def _scale(self, hidden: jax.Array) -> jax.Array:
        """A tied output meets an embedding of variance 1, so it is scaled down."""
        return hidden * self.config.d_model**-0.5 if self.config.tie_embeddings else hidden
