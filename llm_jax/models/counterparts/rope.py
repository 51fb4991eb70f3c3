"""RoPE and its scalings, as transformers spells them."""

from typing import Any, NamedTuple

from llm_jax.errors import UserError
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.keys import refuse_unread, unsupported


class _TurnKeys(NamedTuple):
    slow: str
    fast: str
    usual_fast: float


_TURN_KEYS = {
    "llama3": _TurnKeys("low_freq_factor", "high_freq_factor", 4.0),
    "yarn": _TurnKeys("beta_slow", "beta_fast", 32.0),
}


def read_rope(unread: dict[str, Any], max_length: Any, usual_theta: float) -> dict[str, Any]:
    """Our fields, from the keys of transformers 4 or 5, which it takes out of `unread`."""
    old, new = unread.pop("rope_scaling", None), unread.pop("rope_parameters", None)
    rope = old or new or {}
    if not isinstance(rope, dict):
        raise unsupported("rope_scaling", rope, "It should be a group of keys.")
    rope = {key: value for key, value in rope.items() if value is not None}
    fields = {"rope_theta": rope.pop("rope_theta", unread.pop("rope_theta", usual_theta))}
    rope.setdefault("partial_rotary_factor", unread.pop("partial_rotary_factor", 1))
    name = str(rope.pop("rope_type", rope.pop("type", "default")))
    original_length = rope.pop("original_max_position_embeddings", max_length)
    if name in ("linear", "proportional"):  # The two differ only under a partial rotation.
        fields["rope_scaling"] = {"name": "linear", "factor": rope.pop("factor", 1.0)}
    elif name == "dynamic":
        factor = rope.pop("factor", None)
        fields["rope_scaling"] = {"name": name, "factor": factor, "original_length": max_length}
        try:  # Here transformers' maximum is where the stretching starts.
            fields["max_length"] = int(float(max_length) * max(1, factor))
        except (TypeError, ValueError, OverflowError):
            raise UserError("Dynamic RoPE needs numbers for factor and max_position_embeddings.") from None
    elif name in _TURN_KEYS:
        keys = _TURN_KEYS[name]
        fields["rope_scaling"] = {
            "name": name,
            "factor": rope.pop("factor", None),
            "original_length": original_length,
            "slow_turns": rope.pop(keys.slow, 1.0),
            "fast_turns": rope.pop(keys.fast, keys.usual_fast),
        }
    elif name != "default":
        raise unsupported("rope_type", name, "These are: default, linear, proportional, dynamic, yarn, llama3.")
    refuse_unread(rope, only={"partial_rotary_factor": 1, "truncate": True})
    return fields


def write_rope(config: ModelConfig) -> dict[str, Any]:
    """In the older keys, which every version of transformers reads."""
    scaling, theta = config.rope_scaling, config.rope_theta
    if scaling is None:
        return {"rope_theta": theta}
    if scaling.name == "ntk":
        return {"rope_theta": theta * scaling.factor ** (config.head_dim / (config.head_dim - 2))}
    rope: dict[str, Any] = {"rope_type": scaling.name, "factor": scaling.factor}
    if scaling.name in _TURN_KEYS:
        keys = _TURN_KEYS[scaling.name]
        rope[keys.slow] = scaling.slow_turns
        rope[keys.fast] = scaling.fast_turns or keys.usual_fast
        rope["original_max_position_embeddings"] = scaling.original_length
    length = scaling.original_length if scaling.name == "dynamic" else config.max_length
    return {"rope_theta": theta, "rope_scaling": rope, "max_position_embeddings": length}
