"""What the names in a model's config stand for."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llm_jax.layers.config import Initializers
from llm_jax.layers.expert_config import is_sparse
from llm_jax.layers.stack.pattern import LAYERS, SPARSE, LayerKind, Pattern
from llm_jax.models.config import ModelConfig
from llm_jax.models.registry import BLOCKS, INITIALIZERS


class Architecture(NamedTuple):
    config: ModelConfig
    decoder: Pattern
    encoder: Pattern | None
    initializers: Callable[[ModelConfig], Initializers]


def architecture_of(config: ModelConfig) -> Architecture:
    every = config.experts_every if config.num_experts else None
    decoder = _pattern(config.decoder_blocks, config.windows, every, config.num_layers)
    encoder = None
    if config.encoder_decoder:
        every = config.encoder_experts_every if config.num_experts else None
        encoder = _pattern(config.encoder_blocks, [None], every, config.num_encoder_layers)
    return Architecture(config, decoder, encoder, INITIALIZERS[config.init])


def _pattern(
    names: Sequence[str], windows: Sequence[int | None], experts_every: int | None, num_layers: int
) -> Pattern:
    """Blocks, windows and sparse layers are each taken in turn."""
    kinds = []
    for layer in range(min(math.lcm(len(names), len(windows), experts_every or 1), num_layers)):
        name = names[layer % len(names)]
        group = LAYERS if len(set(names)) == 1 else f"{LAYERS}_{name}"
        sparse = experts_every is not None and is_sparse(layer, experts_every)
        if sparse and experts_every != 1:
            group += SPARSE
        kinds.append(LayerKind(BLOCKS.find(name), windows[layer % len(windows)], group, sparse))
    return Pattern(tuple(kinds), num_layers)
