"""transformers' config.json to a `ModelConfig`, and back. What has no counterpart is refused by name."""

import functools
import math
import re
from typing import Any

from llm_jax import terminal
from llm_jax.errors import UserError
from llm_jax.interchange import hf_other_keys
from llm_jax.interchange.hf_classes import counterpart_named, counterpart_of, require_exportable
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import scale_router_losses
from llm_jax.models.counterparts.keys import refuse_unread

# An export keeps here the switches that transformers lacks or spells otherwise, so that importing it is exact.
MARKER = "llm_jax"
LIMITS = {
    "num_layers": 2**10,
    "num_encoder_layers": 2**10,
    "num_heads": 2**12,
    "head_dim": 2**12,
    "relative_buckets": 2**12,
    "d_model": 2**17,
    "d_ff": 2**21,
    "vocab_size": 2**22,
    "max_length": 2**26,
    "window": 2**26,
    "relative_max_distance": 2**26,
}


def read_config(values: dict[str, Any]) -> ModelConfig:
    plain, unknown_keys = _read_plain(values)
    if unknown_keys:
        _warn_once(", ".join(unknown_keys))
    marker = values.get(MARKER)
    if not isinstance(marker, dict):
        return plain
    marked = parse_within_limits(plain.model_dump() | marker, key_names={})
    # Where someone has changed the other keys since the export, they hold.
    return marked if as_in_transformers(marked).model_dump() == plain.model_dump() else plain


def write_config(config: ModelConfig) -> dict[str, Any]:
    ours, theirs = config.model_dump(), as_in_transformers(config).model_dump()
    if math.log2(config.head_dim) % 2:  # Only a power of two can be taken out of the queries again without rounding.
        del ours["scale_attention"]
    marker = {field: value for field, value in ours.items() if value != theirs[field]}
    return counterpart_of(config).write(config) | {MARKER: marker}


def as_in_transformers(config: ModelConfig) -> ModelConfig:
    """The model that transformers builds for `config`. It differs only where other weights make up for it."""
    require_exportable(config)
    theirs, _ = _read_plain(counterpart_of(config).write(config))
    return theirs


def other_dropout_rates(values: dict[str, Any], config: ModelConfig) -> list[str]:
    return counterpart_of(config).other_dropout_rates(values, config, exported=values.get(MARKER) is not None)


def _read_plain(values: dict[str, Any]) -> tuple[ModelConfig, list[str]]:
    """The model without the marker, and the unusual keys that were passed over."""
    counterpart = counterpart_named(values.get("model_type"))
    unread = {
        key: value
        for key, value in values.items()
        if key not in ("model_type", MARKER) and (value is not None or key in counterpart.nullable)
    }
    unknown_keys = hf_other_keys.take_ignored_rope_keys(unread)
    key_names = {field: key.name for field, key in counterpart.keys.items()}
    config = parse_within_limits(counterpart.read(unread), key_names)
    config = scale_router_losses(config, 1 / counterpart.router_loss_scale(config))
    counterpart.check(unread, config)
    acting = {}
    for key, value in unread.items():
        if key in counterpart.fixed_keys or hf_other_keys.changes_the_model(key, value, config):
            acting[key] = value
        elif key not in counterpart.duplicate_keys and not hf_other_keys.is_known(key, config):
            unknown_keys.append(key)
    refuse_unread(acting, counterpart.fixed_keys)
    return config, unknown_keys


@functools.cache  # A command may open its model several times.
def _warn_once(keys: str) -> None:
    terminal.warn(f"These keys of config.json have no effect, here as in transformers: {keys:.400}.")


def parse_within_limits(fields: dict[str, Any], key_names: dict[str, str]) -> ModelConfig:
    """A fault is named by the key that config.json has for it."""
    try:
        config = ModelConfig.parse(fields)
    except UserError as error:
        raise UserError(re.sub(r"(?m)^\w+", lambda word: key_names.get(word[0], word[0]), str(error))) from None
    for field, limit in LIMITS.items():
        size = getattr(config, field) or 0
        if size > limit:
            raise UserError(f"{key_names.get(field, field)} = {size:,} is past the limit of {limit:,}.")
    if config.rope_scaling and (config.head_dim == 2 or config.rope_theta <= 1):
        raise UserError("rope_scaling needs a head_dim above 2 and a rope_theta above 1.")
    return config
