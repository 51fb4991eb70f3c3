"""What an evaluation gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Progress = Callable[[float], None]  # Told the share of the work that is done.


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    protocol: list[str]  # How the figures were made, in sentences.
    predictions: list[dict[str, Any]]  # One for each row, in the data's order.
    unknown_tokens: int = 0  # In the inputs and the targets, or the plain text: what the vocabulary lacks.
    step: int | None = None  # Of the run that the weights are from.
    # Only a suite has the next three. Its `metrics` hold the average, `score`, unless a task of it is missing.
    tasks: dict[str, "Evaluation"] = field(default_factory=dict)  # Each validation set's own result.
    scores: dict[str, float] = field(default_factory=dict)  # Each task's, from 0 to 100.
    missing: list[str] = field(default_factory=list)  # Folders and files.
    counts: dict[str, int] = field(default_factory=dict)  # How much was scored, where `examples` does not say it all.

    @property
    def examples(self) -> int:
        return len(self.predictions)
