"""Whether a user's block gives with the KV cache what it gives without."""

import functools

import jax
import jax.numpy as jnp

from llm_jax.errors import UserError
from llm_jax.models.config import ModelConfig
from llm_jax.models.registry import BLOCKS
from llm_jax.models.transformer import Params, Transformer
from llm_jax.sharding.axes import constrain, shards

_TOKENS = 4
_TOLERANCES = {4: 1e-3, 2: 5e-2}  # relative, by the compute type's bytes


def require_cacheable(module: Transformer, params: Params) -> None:
    own = [name for name in module.config.decoder_blocks if name not in BLOCKS.built_in]
    if own and _relative_error(module, params) > _TOLERANCES[min(jnp.dtype(module.execution.dtype).itemsize, 4)]:
        raise UserError(
            f"With the block {', '.join(own)}, decoding token by token differs from reading a whole text, so its text "
            "would be wrong. Only llm_jax.Attention can look at earlier tokens, and each can be called once in a block."
        )


@functools.partial(jax.jit, static_argnames="module")
def _relative_error(module: Transformer, params: Params) -> jax.Array:
    model, config = module.bind({"params": params}), module.config
    length = min(_TOKENS, config.max_length)
    tokens = jnp.tile(jnp.arange(length) * 7 % config.vocab_size, (shards("batch"), 1))
    whole = model(tokens, tokens) if config.encoder_decoder else model(tokens)
    memory = [model.encode(tokens)] if config.encoder_decoder else []
    _, cache = model.extend(tokens[:, :-1], model.empty_cache(*tokens.shape), *memory)
    last, _ = model.extend(tokens[:, -1:], cache, *memory)
    expected, found = whole[:, -1].astype(jnp.float32), last[:, 0].astype(jnp.float32)
    return constrain(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))


def can_share_a_prefix(config: ModelConfig) -> bool:
    """Whether the keys and values of a prompt's start are the same, whatever follows it."""
    looks_both_ways = config.encoder_decoder or config.prefix_lm
    turns_by_the_whole_length = config.rope_scaling and config.rope_scaling.name == "dynamic"
    return not looks_both_ways and not turns_by_the_whole_length
