"""The recipe's keys that say which weights are trained."""

from typing import Annotated, Any

import pydantic

from llm_jax.settings.schema import Positive, Settings, Size

EVERY_MATRIX = "*"


def _as_names(value: Any) -> tuple[str, ...]:
    """A list, or one text with commas."""
    if value is None:
        return ()
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(text, str) for text in listed):
        raise ValueError(f"should be a list of names, such as [encoder, decoder/layers/0-3], not {value!r:.60}")
    names = (name.strip() for text in listed for name in text.split(","))
    return tuple(name for name in names if name)


Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_names)]


class LoraConfig(Settings):
    """Low-rank adapters (Hu et al. 2021): a matrix W stays as it is, and acts as W + alpha / rank * A B."""

    rank: Annotated[Size, pydantic.Field(le=2**14)] = 8
    alpha: Positive = 16.0
    targets: Names = (EVERY_MATRIX,)
    also_train: Names = ()  # weights that are trained whole, beside the adapters

    @pydantic.field_validator("targets")
    @classmethod
    def _require_a_target(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if not targets:
            raise ValueError("should name a matrix, such as [query, value]. Leave the key out to adapt them all")
        return targets

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
