"""The keys of `model` that make its feed-forward layers sparse."""

import math
from typing import Annotated, Any, Self

import pydantic

from llm_jax.settings.schema import Fraction, Idle, NonNegative, Positive, Settings, Size

Period = Annotated[Size, pydantic.Field(le=4096)]
ExpertCount = Annotated[Size, pydantic.Field(le=4096)]  # Switch-C has 2,048.


class ExpertConfig(Settings):
    num_experts: ExpertCount | None = None
    experts_per_token: Size = pydantic.Field(default_factory=lambda fields: min(2, fields["num_experts"] or 2))
    # Sparse are all layers, or the second and every so many after it.
    experts_every: Period = 1
    encoder_experts_every: Period = pydantic.Field(default_factory=lambda fields: fields["experts_every"])
    # A token's gates then sum to 1. A single gate would always be 1, and so teach the router nothing.
    normalize_gates: bool = pydantic.Field(default_factory=lambda fields: fields["experts_per_token"] > 1)
    capacity_factor: Positive | None = None  # in training: what an expert takes of a row, over its even share
    eval_capacity_factor: Positive | None = None  # outside training, and of a text of `max_length`
    expert_capacity: Size | None = None  # in tokens of a text, where there is no factor
    balance_loss: NonNegative = 0.01
    router_z_loss: NonNegative = 0.001
    router_jitter: Fraction = 0.0

    @pydantic.model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.num_experts and self.experts_per_token > self.num_experts:
            raise ValueError(
                f"experts_per_token = {self.experts_per_token} should be at most num_experts = {self.num_experts}."
            )
        return self

    @pydantic.model_serializer(mode="wrap")
    def _only_if_sparse(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A dense model is stored without these keys, and a sparse one has them last."""
        values = dump(self)
        own = {key: values.pop(key) for key in ExpertConfig.model_fields if key in values}
        return values | own if self.num_experts else values

    def idle_keys(self) -> dict[str, Idle]:
        if not self.num_experts:
            return {key: Idle("without num_experts") for key in ExpertConfig.model_fields if key != "num_experts"}
        if self.capacity_factor and self.eval_capacity_factor:
            return {"expert_capacity": Idle("beside both capacity_factor and eval_capacity_factor")}
        return {}

    def capacity(self, train: bool, length: int, max_length: int) -> int | None:
        """The most tokens of one text that an expert takes, if there is a limit.

        Outside training it does not follow the row's `length`, which padding and decoding would change.
        """
        assert self.num_experts
        factor, tokens = (self.capacity_factor, length) if train else (self.eval_capacity_factor, max_length)
        if factor is None:
            return self.expert_capacity
        exact = factor * tokens * self.experts_per_token / self.num_experts
        return max(1, math.ceil(round(exact, 6)))  # 1.1 * 10 is a little over 11.

    def examples_share_capacity(self, train: bool) -> bool:
        """Only one that grows with the row is the row's. Under any other, a packed example fares as it would alone."""
        return train and self.capacity_factor is not None

    def forced_drops(self, length: int) -> str:
        """Says so if training drops tokens of a text of this length however evenly they choose, or else gives ""."""
        if not self.num_experts or self.capacity_factor or not self.expert_capacity:
            return ""
        longest = self.expert_capacity * self.num_experts // self.experts_per_token
        if length <= longest:
            return ""
        return (
            f"With model.expert_capacity = {self.expert_capacity}, the experts have room for {longest:,} tokens of a "
            f"text, and a row has {length:,}. Longer texts lose the rest. For a capacity that follows the length, set "
            "model.capacity_factor and model.eval_capacity_factor, or for none model.expert_capacity=null."
        )

    @property
    def drops_outside_training(self) -> bool:
        return bool(self.num_experts and (self.eval_capacity_factor or self.expert_capacity))


def is_sparse(layer: int, every: int) -> bool:
    """As transformers places Switch's sparse layers."""
    return layer % every == 1 % every
