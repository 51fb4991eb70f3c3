"""The families, and all that they give by name."""

import importlib

from llm_jax.layers.block import Block
from llm_jax.models.family import Family
from llm_jax.registry import Registry

# Each is a file in `families`, with a `FAMILY`.
FAMILY_FILES = [
    "t5",
    "mt5",
    "byt5",
    "switch",
    "gpt3",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
]

_FAMILIES: list[Family] = [importlib.import_module(f"llm_jax.models.families.{file}").FAMILY for file in FAMILY_FILES]
BLOCKS: Registry[type[Block]] = Registry(
    "block", Block, {name: block for family in _FAMILIES for name, block in family.blocks.items()}
)
PRESETS = {name: fields for family in _FAMILIES for name, fields in family.presets.items()}
INITIALIZERS = {name: function for family in _FAMILIES for name, function in family.initializers.items()}
COUNTERPARTS = {each.model_type: each for family in _FAMILIES for each in family.counterparts}


def register_block(name: str, block: type[Block]) -> None:
    """Lets `model.block` and `model.encoder_block` name a subclass of `Block`."""
    BLOCKS.register(name, block)
