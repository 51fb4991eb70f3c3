"""Switch Transformers (Fedus et al. 2021): T5 with experts in every second layer, of which each token takes one."""

from typing import Any

from llm_jax.errors import UserError
from llm_jax.layers.expert_config import is_sparse
from llm_jax.layers.stack.pattern import LAYERS, SPARSE
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import Counterpart, Key, Names, in_layers
from llm_jax.models.families import t5
from llm_jax.models.family import Family

_SWITCH = {
    "experts_every": 2,
    "experts_per_token": 1,
    "capacity_factor": 1.25,
    "eval_capacity_factor": 2,
    "router_jitter": 0.01,
}
PRESETS = {f"switch-base-{count}": t5.PRESETS["t5-base"] | _SWITCH | {"num_experts": count} for count in (8, 64, 128)}

_NO_CAPACITY = 2**26  # more than any row's tokens
# Published configs have these, and transformers' class reads none of them or computes the same without.
_IGNORED = (
    *("add_router_probs", "batch_prioritized_routing", "feed_forward_proj", "is_gated_act", "num_selected_experts"),
    *("router_dtype", "router_ignore_padding_tokens", "router_type"),
)
# By stack: our keys for its layers and for the step between its sparse ones.
_STACKS = {"encoder": ("num_encoder_layers", "encoder_experts_every"), "decoder": ("num_layers", "experts_every")}


class SwitchInTransformers(Counterpart):
    model_type = "switch_transformers"
    architecture = "SwitchTransformersForConditionalGeneration"
    block = "t5_decoder"
    encoder_block = "t5_encoder"
    gated = False
    sparse = True
    switches = t5.T5InTransformers.switches | {"experts_per_token": 1}
    keys = t5.T5InTransformers.keys | {
        "d_model": Key("d_model", 768),
        "num_encoder_layers": Key("num_layers", 12),
        "num_layers": Key("num_decoder_layers", 12),
        "num_heads": Key("num_heads", 12),
        "ffn": Key("dense_act_fn", "relu"),
        "num_experts": Key("num_experts", 8),
        "encoder_experts_every": Key("encoder_sparse_step", None),
        "experts_every": Key("decoder_sparse_step", None),
        "expert_capacity": Key("expert_capacity", 64),
        "balance_loss": Key("router_aux_loss_coef", 0.001),
        "router_z_loss": Key("router_z_loss_coef", 0.001),
        "router_jitter": Key("router_jitter_noise", 0.01),
    }
    nullable = ("num_decoder_layers",)
    fixed_keys = t5.T5InTransformers.fixed_keys | {"router_bias": False}
    table_copies = t5.T5InTransformers.table_copies
    ties_copies_with_head = True
    unused = t5.T5InTransformers.unused

    def names(self, config: ModelConfig) -> Names:
        own = t5.attention_names("layer.0", "SelfAttention", "attention")
        cross = t5.attention_names("layer.1", "EncDecAttention", "cross_attention")
        return {
            **t5.NAMES_OUTSIDE_BLOCKS,
            **_stack_names("encoder", own, "layer.1", config.encoder_experts_every),
            **_stack_names("decoder", own | cross, "layer.2", config.experts_every),
        }

    def required_fields(self, config: ModelConfig) -> dict[str, Any]:
        routing = {"experts_per_token": 1, "normalize_gates": False}
        return super().required_fields(config) | {"bias": False, "qkv_bias": False} | routing

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        fields = super().read(unread)
        if fields["num_layers"] is None:
            fields["num_layers"] = fields["num_encoder_layers"]
        for stack, (layers, step) in _STACKS.items():
            key = f"num_sparse_{stack}_layers"
            sparse_layers = unread.pop(key, 3)
            if fields[step] is None:
                fields[step] = _step(key, sparse_layers, fields[layers])
        for key in _IGNORED:
            unread.pop(key, None)
        return fields

    def write(self, config: ModelConfig) -> dict[str, Any]:
        capacity = config.capacity(False, config.max_length, config.max_length)
        counts = {f"num_sparse_{stack}_layers": _sparse_layers(config, stack) for stack in _STACKS}
        return super().write(config) | counts | {"expert_capacity": capacity or _NO_CAPACITY}

    def router_loss_scale(self, config: ModelConfig) -> float:
        """Theirs is a mean over the sparse layers of each stack."""
        return sum(_sparse_layers(config, stack) for stack in _STACKS) / len(_STACKS)


def _step(key: str, sparse_layers: Any, layers: Any) -> int:
    """As transformers derives it, where config.json lacks it."""
    if not (isinstance(sparse_layers, int) and isinstance(layers, int) and sparse_layers <= layers):
        raise UserError(f"{key} = {sparse_layers!r:.60} should be a number up to the stack's {layers!r:.60} layers.")
    return layers // max(sparse_layers, 1)


def _sparse_layers(config: ModelConfig, stack: str) -> int:
    layers, step = (getattr(config, key) for key in _STACKS[stack])
    return sum(is_sparse(layer, step) for layer in range(layers))


def _stack_names(stack: str, attention: Names, sublayer: str, step: int) -> Names:
    shared = attention | {f"{sublayer}.layer_norm": "feed_forward_norm"}
    dense = shared | {f"{sublayer}.mlp.wi": "feed_forward/up", f"{sublayer}.mlp.wo": "feed_forward/down"}
    sparse = shared | {
        f"{sublayer}.mlp.router.classifier": "feed_forward/router",
        f"{sublayer}.mlp.experts.expert_{{expert}}.wi": "feed_forward/experts/up",
        f"{sublayer}.mlp.experts.expert_{{expert}}.wo": "feed_forward/experts/down",
    }
    if step == 1:
        return in_layers(f"{stack}.block", stack, sparse)
    return in_layers(f"{stack}.block", stack, dense) | in_layers(f"{stack}.block", stack, sparse, LAYERS + SPARSE)


FAMILY = Family(blocks={}, presets=PRESETS, counterparts=[SwitchInTransformers()])
