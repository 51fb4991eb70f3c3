"""Which of transformers' classes a model is."""

from typing import Any

from llm_jax.errors import UserError
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import Counterpart
from llm_jax.models.counterparts.keys import spell, unsupported
from llm_jax.models.registry import COUNTERPARTS


def counterpart_named(model_type: Any) -> Counterpart:
    if not isinstance(model_type, str) or model_type not in COUNTERPARTS:
        raise unsupported("model_type", model_type, f"Choose a model of one of these types: {', '.join(COUNTERPARTS)}.")
    return COUNTERPARTS[model_type]


def counterpart_of(config: ModelConfig) -> Counterpart:
    """By the model's blocks: the same parameters in another block would be another model."""
    decoder = set(config.decoder_blocks)
    encoder = set(config.encoder_blocks) if config.encoder_decoder else {None}
    for counterpart in sorted(COUNTERPARTS.values(), key=lambda each: not each.sparse):  # Those suit no dense model.
        has_blocks = decoder <= {counterpart.block, *counterpart.same_blocks} and encoder == {counterpart.encoder_block}
        if has_blocks and counterpart.suits(config):
            return counterpart
    blocks = ", ".join(sorted(name for name in (*encoder, *decoder) if name))
    raise UserError(
        f"transformers has no class with this model's blocks ({blocks}), so it cannot be exported. "
        "Use it through llm_jax.load, or keep it with lm.save."
    )


def require_exportable(config: ModelConfig) -> None:
    if config.prefix_lm:
        raise UserError(
            "This model is a prefix LM, and transformers would read its prompts causally, so it cannot be exported. "
            "Use it through llm_jax.load, or train on from it with model.prefix_lm=false and export that."
        )
    counterpart = counterpart_of(config)
    faults = [
        f"model.{field} = {spell(need)}, not {spell(getattr(config, field))}"
        for field, need in counterpart.required_fields(config).items()
        if getattr(config, field) != need
    ]
    if faults:
        raise UserError(
            f"transformers has no class for this mix of switches. The nearest, {counterpart.architecture}, needs "
            f"{'; '.join(faults)}. Train with that to export, or use the model through llm_jax.load."
        )
