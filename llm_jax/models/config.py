"""A model's shape and switches. The families are points in this one space."""

import math
from typing import Annotated, Any, Literal, Self

import pydantic

from llm_jax.layers.config import LayerConfig
from llm_jax.settings.schema import Idle, Size
from llm_jax.sharding.mesh import Dimensions

VOCAB_MULTIPLE = 128


class ModelConfig(LayerConfig):
    encoder_decoder: bool = False
    num_layers: Size = 6
    num_encoder_layers: Size = pydantic.Field(default_factory=lambda fields: fields["num_layers"])
    vocab_size: Size = 32_000
    max_length: Size = 2048
    tie_embeddings: bool = False
    init: Literal["t5", "gpt", "llama"] = "llama"
    block: tuple[str, ...] | None = None  # of the decoder's layers, taken in turn
    encoder_block: tuple[str, ...] | None = None
    window: Size | None = None
    window_every: Annotated[Size, pydantic.Field(le=4096)] = 2  # The last of every so many layers has the window.

    @pydantic.field_validator("block", "encoder_block", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        if value is None:
            return None
        names = value if isinstance(value, list | tuple) else [value]
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"should be a block's name or a list of names, not {value!r:.60}")
        return [name.strip().lower() for name in names]

    @pydantic.model_validator(mode="after")
    def _check_patterns(self) -> Self:
        for key, names, layers in (
            ("block", self.block, self.num_layers),
            ("encoder_block", self.encoder_block, self.num_encoder_layers),
        ):
            if names and len(names) > layers:
                raise ValueError(f"{key} has {len(names)} names, but its stack only {layers} layers.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_prefix_lm(self) -> Self:
        if self.prefix_lm and self.encoder_decoder:
            raise ValueError(
                "prefix_lm is for a decoder alone: an encoder sees its input both ways already. Remove it."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_sparse_layers(self) -> Self:
        stacks = {"experts_every": self.num_layers}
        if self.encoder_decoder:
            stacks["encoder_experts_every"] = self.num_encoder_layers
        for key, layers in stacks.items():
            if self.num_experts and layers == 1 and getattr(self, key) > 1:
                raise ValueError(f"{key} = {getattr(self, key)} starts at the second layer, but there is only one.")
        return self

    def idle_keys(self) -> dict[str, Idle]:
        idle = super().idle_keys()
        if not self.encoder_decoder:
            idle["num_encoder_layers"] = Idle("on a model with no encoder", released=True)
            idle["encoder_block"] = idle["encoder_experts_every"] = Idle("on a model with no encoder")
        if not self.window:
            idle["window_every"] = Idle("without a window")
        if self.num_layers < self.window_every:
            idle["window"] = Idle(f"with fewer than {self.window_every} layers", released=True)
        return idle

    @property
    def decoder_blocks(self) -> tuple[str, ...]:
        """With none named, that of the family which the switches are nearest to."""
        if self.block:
            return self.block
        if self.encoder_decoder:
            return ("t5_decoder",)
        return ("llama",) if self.positions == "rope" else ("gpt3",)

    @property
    def encoder_blocks(self) -> tuple[str, ...]:
        return self.encoder_block or ("t5_encoder",)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Of the decoder's layers, taken in turn."""
        if not self.window:
            return (None,)
        return (None,) * (self.window_every - 1) + (self.window,)

    @property
    def padded_vocab_size(self) -> int:
        return math.ceil(self.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def sharded_dimensions(self) -> Dimensions:
        experts = {"model.num_experts": (self.num_experts, "experts")} if self.num_experts else {}
        return experts | {
            "model.d_model": (self.d_model, "embed"),
            "model.num_heads": (self.num_heads, "heads"),
            "model.num_kv_heads": (self.num_kv_heads, "kv_heads"),
            "model.d_ff": (self.d_ff, "mlp"),
            "the residual stream's model.d_model": (self.d_model, "residual"),
            "the padded vocabulary": (self.padded_vocab_size, "vocab"),
        }
