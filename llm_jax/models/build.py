"""From a preset's name or a config to a module, and to the shapes of its parameters."""

from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from llm_jax.arguments import require, wrong
from llm_jax.errors import unknown
from llm_jax.layers.config import Execution
from llm_jax.models.config import ModelConfig
from llm_jax.models.outline import init_annotated, outline
from llm_jax.models.registry import BLOCKS, PRESETS
from llm_jax.models.transformer import Decoder, EncoderDecoder, Params, Transformer
from llm_jax.settings.idle_keys import report_idle_keys
from llm_jax.settings.overrides import merge
from llm_jax.sharding.mesh import Dimensions


def preset_fields(name: str) -> dict[str, Any]:
    if name.lower() not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name.lower()]


def preset(name: str, **overrides: Any) -> ModelConfig:
    """A paper's size, such as `t5-small`, with any field changed."""
    require("name", name, str, "a preset's name, such as t5-small")
    config = ModelConfig.parse(merge(preset_fields(name), overrides))
    report_idle_keys(config, given=overrides)
    return config


def build(config: ModelConfig, execution: Execution = Execution()) -> Transformer:  # noqa: B008
    """The Flax module for a config."""
    require("config", config, ModelConfig, 'a model\'s config, such as llm_jax.preset("t5-small") or recipe.model')
    require("execution", execution, Execution, "an llm_jax.Execution")
    return (EncoderDecoder if config.encoder_decoder else Decoder)(config, execution)


def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Plain nested dicts. Under `jax.jit` with `out_shardings`, each device draws only its own shards."""
    if not hasattr(key, "dtype"):
        raise wrong("key", key, "a random key, such as jax.random.key(0)")
    return nn.meta.unbox(init_annotated(build(config), key)["params"])


def annotated_params(config: ModelConfig) -> Params:
    """Each parameter's shape (`.value`) and logical axes (`.names`), with nothing allocated. It is shared."""
    return outline(build(config)).params


def sharded_dimensions(config: ModelConfig) -> Dimensions:
    """What a mesh has to divide. A user's block may have parameters of sizes that no key gives."""
    dimensions = dict(config.sharded_dimensions)
    if all(name in BLOCKS.built_in for name in (*config.decoder_blocks, *config.encoder_blocks)):
        return dimensions
    for path, leaf in traverse_util.flatten_dict(annotated_params(config), sep="/").items():
        for size, axis in zip(leaf.value.shape, leaf.names, strict=True):
            if axis and (size, axis) not in dimensions.values():
                dimensions[f"the {axis} axis of {path}"] = (size, axis)
    return dimensions


def parameter_count(config: ModelConfig) -> int:
    """Without the vocabulary's padding."""
    tables = 1 if config.tie_embeddings else 2
    padding = tables * (config.padded_vocab_size - config.vocab_size) * config.d_model
    return sum(leaf.size for leaf in jax.tree.leaves(annotated_params(config))) - padding


def active_parameter_count(config: ModelConfig) -> int | None:
    """Without the experts that a token does not go to. None for a dense model."""
    if not config.num_experts:
        return None
    leaves = traverse_util.flatten_dict(annotated_params(config)).values()
    in_an_expert = sum(leaf.value.size for leaf in leaves if "experts" in leaf.names) // config.num_experts
    return parameter_count(config) - (config.num_experts - config.experts_per_token) * in_an_expert


def describe_parameters(config: ModelConfig) -> str:
    total, active = parameter_count(config), active_parameter_count(config)
    return f"{total:,}" if active is None else f"{total:,} ({active:,} active)"
