"""Mixtral (Jiang et al. 2024): Mistral with eight experts in every layer, of which each token takes two."""

import re
from typing import Any

from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import Key, Names, Piece
from llm_jax.models.families import mistral
from llm_jax.models.family import Family

_8X7B = mistral.PRESETS["mistral-7b-v0.3"] | {
    "vocab_size": 32_000,
    "num_experts": 8,
    "experts_per_token": 2,
    "balance_loss": 0.00125,  # 0.02 as transformers counts it
    "router_z_loss": 0,
}
_8X22B = {"num_layers": 56, "d_model": 6144, "d_ff": 16_384, "num_heads": 48, "max_length": 65_536}
PRESETS = {"mixtral-8x7b": _8X7B, "mixtral-8x22b": _8X7B | _8X22B}

_IN_MEMORY = re.compile(r"(.*)\.mlp\.(gate\.weight|experts\.gate_up_proj|experts\.down_proj)")


class MixtralInTransformers(mistral.MistralInTransformers):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    sparse = True
    same_blocks = ("llama",)
    switches = mistral.MistralInTransformers.switches | {"normalize_gates": True, "router_z_loss": 0}
    keys = mistral.MistralInTransformers.keys | {
        "norm_eps": Key("rms_norm_eps", 1e-5),
        "window": Key("sliding_window", None),
        "num_experts": Key("num_local_experts", 8),
        "experts_per_token": Key("num_experts_per_tok", 2),
        "balance_loss": Key("router_aux_loss_coef", 0.001),
        "router_jitter": Key("router_jitter_noise", 0.0),
    }
    usual_rope_theta = 1_000_000.0
    block_names: Names = {
        **{name: ours for name, ours in mistral.MistralInTransformers.block_names.items() if "mlp" not in name},
        "block_sparse_moe.gate": "feed_forward/router",
        "block_sparse_moe.experts.{expert}.w1": "feed_forward/experts/gate",
        "block_sparse_moe.experts.{expert}.w3": "feed_forward/experts/up",
        "block_sparse_moe.experts.{expert}.w2": "feed_forward/experts/down",
    }

    def required_fields(self, config: ModelConfig) -> dict[str, Any]:
        dropless = {"eval_capacity_factor": None, "expert_capacity": None}
        return super().required_fields(config) | {"experts_every": 1, "normalize_gates": True} | dropless

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        if "num_experts" in unread:  # transformers takes it as another name, which wins.
            unread["num_local_experts"] = unread.pop("num_experts")
        return super().read(unread)

    def router_loss_scale(self, config: ModelConfig) -> float:
        """Theirs is a mean over the layers, and is `experts_per_token` at an even load."""
        return config.num_layers / config.experts_per_token

    def pieces(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        """With `save_original_format=False`, transformers 5 saves all experts in one tensor, as it holds them."""
        parts = _IN_MEMORY.fullmatch(name)
        if parts and parts[2] == "gate.weight":
            return [Piece(f"{parts[1]}.block_sparse_moe.gate.weight", shape)]
        matrices = ("w2",) if name.endswith("down_proj") else ("w1", "w3")
        if not parts or len(shape) != 3 or 0 in shape or shape[1] % len(matrices):
            return [Piece(name, shape)]
        experts, rows, columns = shape
        return [
            Piece(f"{parts[1]}.block_sparse_moe.experts.{expert}.{matrix}.weight", (rows // len(matrices), columns))
            for expert in range(experts)
            for matrix in matrices
        ]


FAMILY = Family(blocks={}, presets=PRESETS, counterparts=[MixtralInTransformers()])
