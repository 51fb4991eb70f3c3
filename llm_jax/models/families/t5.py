"""T5 (Raffel et al. 2020) and T5 1.1: RMSNorm, no biases, unscaled scores, and a learned bias for each distance."""

from typing import Any

import flax.linen as nn
import jax
from jax.nn.initializers import lecun_normal, normal

from llm_jax.layers.attention import Attention, CrossAttention
from llm_jax.layers.block import Block, residual
from llm_jax.layers.config import Initializers
from llm_jax.layers.context import Context
from llm_jax.layers.feed_forward import FeedForward
from llm_jax.layers.norm import Norm
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.activations import read_activation, write_activation
from llm_jax.models.counterparts.counterpart import Counterpart, Key, Names, in_layers
from llm_jax.models.family import Family


class T5EncoderBlock(Block):
    """Section 2.1: the norm comes before each sublayer, outside the residual path."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        normed = Norm(self.config, name="attention_norm")(x)
        x = residual(x, Attention(self.config, name="attention")(normed, context))
        normed = Norm(self.config, name="feed_forward_norm")(x)
        return residual(x, FeedForward(self.config, name="feed_forward")(normed, context))


class T5DecoderBlock(Block):
    """The encoder's block, with attention to the encoder's output after its own."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        normed = Norm(self.config, name="attention_norm")(x)
        x = residual(x, Attention(self.config, name="attention")(normed, context))
        normed = Norm(self.config, name="cross_attention_norm")(x)
        x = residual(x, CrossAttention(self.config, name="cross_attention")(normed, context))
        normed = Norm(self.config, name="feed_forward_norm")(x)
        return residual(x, FeedForward(self.config, name="feed_forward")(normed, context))


def initializers(config: ModelConfig) -> Initializers:
    # A tied output needs small rows, unless the encoder-decoder scales it down.
    unscaled_output = config.tie_embeddings and not config.encoder_decoder
    # T5 leaves its scores unscaled, and puts the 1 / sqrt(head_dim) in the queries instead.
    query_fan_in = config.d_model if config.scale_attention else config.d_model * config.head_dim
    return Initializers(
        embedding=normal(config.d_model**-0.5 if unscaled_output else 1.0),
        query=normal(query_fan_in**-0.5),
        key_value=normal(config.d_model**-0.5),
        attention_output=normal((config.num_heads * config.head_dim) ** -0.5),
        ffn_input=lecun_normal(),
        ffn_output=lecun_normal(),
        output=lecun_normal(in_axis=-1, out_axis=-2),
    )


_T5 = {
    "encoder_decoder": True,
    "vocab_size": 32_128,
    "max_length": 512,
    "norm": "rmsnorm",
    "norm_eps": 1e-6,
    "positions": "relative",
    "scale_attention": False,
    "shared_dropout": True,
    "init": "t5",
}
_V1_0 = _T5 | {"ffn": "relu", "tie_embeddings": True, "dropout": 0.1}
V1_1 = _T5 | {"ffn": "geglu", "tie_embeddings": False}


def _size(layers: int, d_model: int, d_ff: int, heads: int, head_dim: int = 64) -> dict[str, Any]:
    return {"num_layers": layers, "d_model": d_model, "d_ff": d_ff, "num_heads": heads, "head_dim": head_dim}


PRESETS = {
    "t5-small": _V1_0 | _size(6, 512, 2048, 8),
    "t5-base": _V1_0 | _size(12, 768, 3072, 12),
    "t5-large": _V1_0 | _size(24, 1024, 4096, 16),
    "t5-3b": _V1_0 | _size(24, 1024, 16384, 32, head_dim=128),
    "t5-11b": _V1_0 | _size(24, 1024, 65536, 128, head_dim=128),
    "t5-1.1-small": V1_1 | _size(8, 512, 1024, 6),
    "t5-1.1-base": V1_1 | _size(12, 768, 2048, 12),
    "t5-1.1-large": V1_1 | _size(24, 1024, 2816, 16),
    "t5-1.1-xl": V1_1 | _size(24, 2048, 5120, 32),
    "t5-1.1-xxl": V1_1 | _size(24, 4096, 10240, 64),
}

NAMES_OUTSIDE_BLOCKS: Names = {
    "shared": "embedding",
    "encoder.block.0.layer.0.SelfAttention.relative_attention_bias": "encoder/relative_bias",
    "encoder.final_layer_norm": "encoder/final_norm",
    "decoder.block.0.layer.0.SelfAttention.relative_attention_bias": "decoder/relative_bias",
    "decoder.final_layer_norm": "decoder/final_norm",
    "lm_head": "output",
}


class T5InTransformers(Counterpart):
    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    block = "t5_decoder"
    encoder_block = "t5_encoder"
    switches = {
        "encoder_decoder": True,
        "norm": "rmsnorm",
        "positions": "relative",
        "scale_attention": False,
        "shared_dropout": True,
        "init": "t5",
    }
    keys = {
        "vocab_size": Key("vocab_size", 32_128),
        "max_length": Key("n_positions", 512),
        "d_model": Key("d_model", 512),
        "head_dim": Key("d_kv", 64),
        "d_ff": Key("d_ff", 2048),
        "num_encoder_layers": Key("num_layers", 6),
        "num_layers": Key("num_decoder_layers", None),
        "num_heads": Key("num_heads", 8),
        "relative_buckets": Key("relative_attention_num_buckets", 32),
        "relative_max_distance": Key("relative_attention_max_distance", 128),
        "norm_eps": Key("layer_norm_epsilon", 1e-6),
        "dropout": Key("dropout_rate", 0.1),
        "tie_embeddings": Key("tie_word_embeddings", True),
    }
    fixed_keys = {"is_encoder_decoder": True, "decoder_start_token_id": 0}
    duplicate_keys = {"scale_decoder_outputs": "tie_embeddings"}
    usual_projection = "relu"
    table_copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    unused = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"

    def names(self, config: ModelConfig) -> Names:
        own = attention_names("layer.0", "SelfAttention", "attention")
        cross = attention_names("layer.1", "EncDecAttention", "cross_attention")
        return {
            **NAMES_OUTSIDE_BLOCKS,
            **in_layers("encoder.block", "encoder", own | _feed_forward_names("layer.1", config.gated)),
            **in_layers("decoder.block", "decoder", own | cross | _feed_forward_names("layer.2", config.gated)),
        }

    def required_fields(self, config: ModelConfig) -> dict[str, Any]:
        return super().required_fields(config) | {"bias": False, "qkv_bias": False}

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        if unread.get("tokenizer_class") == "ByT5Tokenizer":  # Its config gives no length, and it was trained at this.
            unread.setdefault("n_positions", 1024)
        fields = super().read(unread)
        # transformers 5 calls every T5 tied. Only the scale on the output tells 1.0 from 1.1.
        fields["tie_embeddings"] = unread.get("scale_decoder_outputs", fields["tie_embeddings"])
        if fields["num_layers"] is None:
            fields["num_layers"] = fields["num_encoder_layers"]
        projection = str(unread.pop("feed_forward_proj", self.usual_projection))
        gated = unread.pop("is_gated_act", projection.startswith("gated-"))
        activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        fields["ffn"] = read_activation("feed_forward_proj", str(unread.pop("dense_act_fn", activation)), gated)
        return fields

    def write(self, config: ModelConfig) -> dict[str, Any]:
        activation = "gelu" if config.ffn == "geglu" else write_activation(config.ffn)
        return super().write(config) | {"feed_forward_proj": f"gated-{activation}" if config.gated else activation}


def attention_names(sublayer: str, theirs: str, ours: str) -> Names:
    return {
        f"{sublayer}.layer_norm": f"{ours}_norm",
        f"{sublayer}.{theirs}.q": f"{ours}/query",
        f"{sublayer}.{theirs}.k": f"{ours}/key",
        f"{sublayer}.{theirs}.v": f"{ours}/value",
        f"{sublayer}.{theirs}.o": f"{ours}/output",
    }


def _feed_forward_names(sublayer: str, gated: bool) -> Names:
    return {
        f"{sublayer}.layer_norm": "feed_forward_norm",
        f"{sublayer}.DenseReluDense.wi_0": "feed_forward/gate",
        f"{sublayer}.DenseReluDense.{'wi_1' if gated else 'wi'}": "feed_forward/up",
        f"{sublayer}.DenseReluDense.wo": "feed_forward/down",
    }


FAMILY = Family(
    blocks={"t5_encoder": T5EncoderBlock, "t5_decoder": T5DecoderBlock},
    presets=PRESETS,
    counterparts=[T5InTransformers()],
    initializers={"t5": initializers},
)
