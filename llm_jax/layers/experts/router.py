"""Which experts each token goes to (Fedus et al. 2021, section 2). A row's routing depends on no other row."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from llm_jax.layers.attention import KV_CACHE
from llm_jax.layers.config import LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.experts.names import CACHED_CHOICES
from llm_jax.layers.parameter import parameter
from llm_jax.layers.sown import ByRow, Ratio
from llm_jax.ops.cache import write_at
from llm_jax.ops.dropout import fold_in
from llm_jax.ops.matmul import product
from llm_jax.ops.recompute import recomputed
from llm_jax.sharding.axes import constrain


class Routing(NamedTuple):
    choices: jax.Array  # [B, T, C], the likeliest first. It is `num_experts` at padding and where a token is dropped.
    gates: jax.Array  # [B, T, C] in float32


class Router(nn.Module):
    """Its weights are a table with a row for each expert. Unlike a kernel, a table is never held in 16 bits."""

    config: LayerConfig

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> Routing:
        config, num_experts = self.config, self.config.num_experts
        assert num_experts
        table = parameter(self, "table", nn.initializers.normal(0.02), (num_experts, x.shape[-1]), (None, "residual"))
        logits = constrain(self._logits(x, table, context), "batch", "length", None)
        probs = jax.nn.softmax(logits)
        # Kept under any remat: with other rounding, the backward pass might choose other experts.
        choices = checkpoint_name(_top_k(logits, config.experts_per_token), "routing")
        gates = (probs[:, :, None] * jax.nn.one_hot(choices, num_experts)).sum(-1)
        if config.normalize_gates:
            gates /= gates.sum(-1, keepdims=True)

        segments = context.mask.query_segments
        is_token = jnp.ones(x.shape[:2], bool) if segments is None else segments > 0
        choices = jnp.where(is_token[..., None], choices, num_experts)
        routing = Routing(self._within_capacity(choices, context), gates)
        if not self.is_initializing():
            self._sow_statistics(logits, probs, is_token, choices, routing)
        return routing

    @nn.nowrap
    def _logits(self, x: jax.Array, table: jax.Array, context: Context) -> jax.Array:
        jitter = self.config.router_jitter
        seeds = context.dropout_seeds("/".join(self.path[2:]))[0] if jitter else None

        @recomputed
        def score(x: jax.Array, table: jax.Array, seeds: jax.Array | None) -> jax.Array:
            x = x.astype(jnp.float32)
            if seeds is not None:
                x *= 1 + jitter * _noise(seeds, x.shape)
            return product("btd,xd->btx", x, table, jnp.float32)

        return score(x, table, seeds)

    @nn.nowrap
    def _within_capacity(self, choices: jax.Array, context: Context) -> jax.Array:
        """An expert takes a text's tokens from its start until it is full, so no token depends on a later one."""
        config, num_experts = self.config, self.config.num_experts
        assert num_experts
        capacity = config.capacity(context.train, choices.shape[1], context.max_length)
        if capacity is None:
            return choices
        chosen = jax.nn.one_hot(choices, num_experts, dtype=jnp.int32)
        arriving, segments = chosen.sum(2), context.mask.query_segments
        arrived = arriving.cumsum(1)  # [B, T, X]
        if context.mask.offset is not None:
            arrived += self._loads_in_cache(choices, context)[:, None]
        elif segments is not None and not config.examples_share_capacity(context.train):
            arrived -= _at_segment_start(arrived - arriving, segments)
        places = (chosen * arrived[:, :, None]).sum(-1)
        return jnp.where(places <= capacity, choices, num_experts)

    @nn.nowrap
    def _loads_in_cache(self, choices: jax.Array, context: Context) -> jax.Array:
        """[B, X], from the tokens that were decoded before these. It writes these too."""
        mask = context.mask
        assert mask.offset is not None and mask.key_segments is not None and self.config.num_experts
        cached = write_at(self.get_variable(KV_CACHE, CACHED_CHOICES), choices[:, None], mask.offset)
        self.put_variable(KV_CACHE, CACHED_CHOICES, cached)
        is_earlier = (mask.key_segments > 0) & (jnp.arange(cached.shape[2]) < mask.offset)
        chosen = jax.nn.one_hot(cached[:, 0], self.config.num_experts, dtype=jnp.int32)
        return (chosen * is_earlier[..., None, None]).sum((1, 2))

    @nn.nowrap
    def _sow_statistics(
        self, logits: jax.Array, probs: jax.Array, is_token: jax.Array, choices: jax.Array, routing: Routing
    ) -> None:
        """The balancing loss is equation 4 of Fedus et al., and the z-loss equation 5 of Zoph et al. 2022."""
        config, num_experts = self.config, probs.shape[-1]
        tokens = jnp.maximum(is_token.sum(1), 1)
        loads = jax.nn.one_hot(choices, num_experts).sum((1, 2))  # [B, X], before any token is dropped
        shares = loads / (config.experts_per_token * tokens[:, None])
        mean_probs = (probs * is_token[..., None]).sum(1) / tokens[:, None]
        balance = num_experts * (shares * mean_probs).sum(-1)
        z_loss = (jnp.square(jax.nn.logsumexp(logits, axis=-1)) * is_token).sum(1) / tokens
        self.sow("losses", "balance", ByRow(config.balance_loss * balance))
        self.sow("losses", "router_z", ByRow(config.router_z_loss * z_loss))

        dropped = (routing.choices != choices).sum(dtype=jnp.float32)
        self.sow("metrics", "expert_load", Ratio(loads.sum(0), loads.sum()))
        self.sow("metrics", "dropped_tokens", Ratio(dropped, loads.sum()))
        self.sow("intermediates", "logits", logits)
        self.sow("intermediates", "choices", routing.choices)


def _at_segment_start(counts: jax.Array, segments: jax.Array) -> jax.Array:
    """For each token, the `counts` [B, T, X] at its segment's first token. They never fall along a row."""
    starts_segment = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(starts_segment[..., None], counts, 0), axis=1)


def _top_k(logits: jax.Array, count: int) -> jax.Array:
    """For so few, this fuses where `jax.lax.top_k` would sort."""
    choices = []
    for _ in range(count):
        choices.append(logits.argmax(-1))
        logits = jnp.where(jax.nn.one_hot(choices[-1], logits.shape[-1], dtype=bool), -jnp.inf, logits)
    return jnp.stack(choices, axis=-1)


def _noise(seeds: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform between -1 and 1, from one seed for each row as dropout is."""
    _, length, width = shape
    token_seeds = fold_in(seeds[:, None], jnp.arange(length))
    bits = fold_in(token_seeds[..., None], jnp.arange(width))
    return bits.astype(jnp.float32) / 2.0**31 - 1
