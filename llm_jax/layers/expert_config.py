"""The keys of `model` that make its feed-forward layers sparse."""

import math
from typing import Annotated, Any, Self

import pydantic

from llm_jax.settings.schema import Fraction, Idle, NonNegative, Positive, Settings, Size

Period = Annotated[Size, pydantic.Field(le=4096)]


class ExpertConfig(Settings):
    num_experts: Size | None = None
    experts_per_token: Size = pydantic.Field(default_factory=lambda fields: min(2, fields["num_experts"] or 2))
    # Sparse are all layers, or the second and every so many after it.
    experts_every: Period = 1
    encoder_experts_every: Period = pydantic.Field(default_factory=lambda fields: fields["experts_every"])
    # A token's gates then sum to 1. A single gate would always be 1, and so teach the router nothing.
    normalize_gates: bool = pydantic.Field(default_factory=lambda fields: fields["experts_per_token"] > 1)
    capacity_factor: Positive | None = None  # in training: what an expert takes of a row, over its even share
    eval_capacity_factor: Positive | None = None  # outside training, and of a row of `max_length`
    expert_capacity: Size | None = None  # in tokens of a row, where there is no factor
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
        """The most tokens of one row that an expert takes, if there is a limit.

        Outside training it does not follow the row's `length`, which padding and decoding would change.
        """
        assert self.num_experts
        factor, tokens = (self.capacity_factor, length) if train else (self.eval_capacity_factor, max_length)
        if factor is None:
            return self.expert_capacity
        exact = factor * tokens * self.experts_per_token / self.num_experts
        return max(1, math.ceil(round(exact, 6)))  # 1.1 * 10 is a little over 11.

    @property
    def drops_outside_training(self) -> bool:
        return bool(self.num_experts and (self.eval_capacity_factor or self.expert_capacity))


def is_sparse(layer: int, every: int) -> bool:
    """As transformers places Switch's sparse layers."""
    return layer % every == 1 % every
