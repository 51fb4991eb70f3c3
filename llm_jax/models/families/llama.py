"""LLaMA 1, 2 and 3: RMSNorm, SwiGLU, RoPE, no biases, and grouped-query attention in the later sizes."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from jax.nn.initializers import normal

from llm_jax.errors import UserError
from llm_jax.layers.attention import Attention
from llm_jax.layers.block import Block, residual
from llm_jax.layers.config import Initializers
from llm_jax.layers.context import Context
from llm_jax.layers.feed_forward import FeedForward
from llm_jax.layers.norm import Norm
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import Counterpart, Key, Names, in_layers
from llm_jax.models.counterparts.rope import read_rope, write_rope
from llm_jax.models.family import Family


class LlamaBlock(Block):
    """Touvron et al. 2023, section 2.2. The presets below set its norm, its activation and its positions."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        normed = Norm(self.config, name="attention_norm")(x)
        x = residual(x, Attention(self.config, name="attention")(normed, context))
        normed = Norm(self.config, name="feed_forward_norm")(x)
        return residual(x, FeedForward(self.config, name="feed_forward")(normed, context))


def initializers(config: ModelConfig) -> Initializers:
    return Initializers.all(normal(0.02))


_V1 = {
    "norm": "rmsnorm",
    "ffn": "swiglu",
    "positions": "rope",
    "init": "llama",
    "vocab_size": 32_000,
    "max_length": 2048,
}
_V2 = _V1 | {"max_length": 4096}
_V3 = _V1 | {"vocab_size": 128_256, "max_length": 8192, "rope_theta": 500_000}
_V3_1 = _V3 | {"max_length": 131_072, "rope_scaling": {"name": "llama3", "factor": 8, "original_length": 8192}}
# Meta's reference code has a factor of 8 for every model, but these two were trained with 32.
_V3_2 = _V3_1 | {"tie_embeddings": True, "rope_scaling": {"name": "llama3", "factor": 32, "original_length": 8192}}


def _size(layers: int, d_model: int, heads: int) -> dict[str, Any]:
    return {"num_layers": layers, "d_model": d_model, "num_heads": heads}


def _grouped(d_ff_multiplier: float, d_ff_multiple: int) -> dict[str, Any]:
    """Eight KV heads, and a wider feed-forward layer for the parameters that they save."""
    return {"num_kv_heads": 8, "d_ff_multiplier": d_ff_multiplier, "d_ff_multiple": d_ff_multiple}


PRESETS = {
    "llama-7b": _V1 | _size(32, 4096, 32) | {"norm_eps": 1e-6},
    "llama-13b": _V1 | _size(40, 5120, 40) | {"norm_eps": 1e-6},
    "llama-33b": _V1 | _size(60, 6656, 52) | {"norm_eps": 1e-6},
    "llama-65b": _V1 | _size(80, 8192, 64),
    "llama2-7b": _V2 | _size(32, 4096, 32),
    "llama2-13b": _V2 | _size(40, 5120, 40),
    "llama2-70b": _V2 | _size(80, 8192, 64) | _grouped(1.3, 4096),
    "llama3-8b": _V3 | _size(32, 4096, 32) | _grouped(1.3, 1024),
    "llama3-70b": _V3 | _size(80, 8192, 64) | _grouped(1.3, 4096),
    "llama3.1-8b": _V3_1 | _size(32, 4096, 32) | _grouped(1.3, 1024),
    "llama3.1-70b": _V3_1 | _size(80, 8192, 64) | _grouped(1.3, 4096),
    "llama3.1-405b": _V3_1 | _size(126, 16384, 128) | _grouped(1.2, 4096),
    "llama3.2-1b": _V3_2 | _size(16, 2048, 32) | _grouped(1.5, 256),
    "llama3.2-3b": _V3_2 | _size(28, 3072, 24) | _grouped(1.0, 256),
}


class LlamaLikeInTransformers(Counterpart):
    """What LLaMA's class shares with those that were derived from it, such as Mistral's and Qwen's."""

    gated = True
    switches = {"norm": "rmsnorm", "positions": "rope", "init": "llama"}
    keys = {
        "vocab_size": Key("vocab_size", 32_000),
        "max_length": Key("max_position_embeddings", 2048),
        "d_model": Key("hidden_size", 4096),
        "num_layers": Key("num_hidden_layers", 32),
        "num_heads": Key("num_attention_heads", 32),
        "num_kv_heads": Key("num_key_value_heads", None),
        "head_dim": Key("head_dim", None),
        "d_ff": Key("intermediate_size", 11_008),
        "ffn": Key("hidden_act", "silu"),
        "norm_eps": Key("rms_norm_eps", 1e-6),
        "dropout": Key("attention_dropout", 0.0),
        "tie_embeddings": Key("tie_word_embeddings", False),
    }
    usual_rope_theta = 10_000.0
    prefix = "model."
    unused = r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq"
    block_names: Names = {
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention/query",
        "self_attn.k_proj": "attention/key",
        "self_attn.v_proj": "attention/value",
        "self_attn.o_proj": "attention/output",
        "post_attention_layernorm": "feed_forward_norm",
        "mlp.gate_proj": "feed_forward/gate",
        "mlp.up_proj": "feed_forward/up",
        "mlp.down_proj": "feed_forward/down",
    }

    def names(self, config: ModelConfig) -> Names:
        return {
            "model.embed_tokens": "embedding",
            **in_layers("model.layers", "decoder", self.block_names),
            "model.norm": "decoder/final_norm",
            "lm_head": "output",
        }

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        fields = super().read(unread)
        return fields | read_rope(unread, fields["max_length"], self.usual_rope_theta)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        return super().write(config) | write_rope(config)

    def other_dropout_rates(self, values: Mapping[str, Any], config: ModelConfig, exported: bool) -> list[str]:
        """Theirs drops attention weights alone."""
        return ["attention_dropout"] if config.dropout and not exported else []


class LlamaInTransformers(LlamaLikeInTransformers):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    block = "llama"
    keys = LlamaLikeInTransformers.keys | {"bias": Key("attention_bias", False)}

    def required_fields(self, config: ModelConfig) -> dict[str, Any]:
        required = super().required_fields(config)
        if config.d_model % config.num_heads:
            required["num_heads"] = "a divisor of d_model"
        return required

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        fields = super().read(unread)
        if unread.pop("mlp_bias", False) != fields["bias"]:
            raise UserError("attention_bias and mlp_bias differ, which is not implemented. They should be equal.")
        return fields

    def write(self, config: ModelConfig) -> dict[str, Any]:
        biased = config.bias or config.qkv_bias  # Those that ours lacks are written as zeros.
        return super().write(config) | {"attention_bias": biased, "mlp_bias": biased}


FAMILY = Family(
    blocks={"llama": LlamaBlock},
    presets=PRESETS,
    counterparts=[LlamaInTransformers()],
    initializers={"llama": initializers},
)
