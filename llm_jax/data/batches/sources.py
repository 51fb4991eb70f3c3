"""What corpora and tasks have in common, once they are opened: rows that can be had by their numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from llm_jax.data.config import Source
from llm_jax.storage import Fetcher

Batch = dict[str, np.ndarray]
Fetch = Callable[[np.ndarray, np.ndarray, Fetcher], None]

DECODER_START = 0  # the id that an encoder-decoder's decoder reads first
DEFAULT_HOLDOUT = 0.05


class RowSource(Protocol):
    count: int
    size: int
    unit: str  # of the size: "tokens" of a corpus, or "examples" of a task
    examples_per_row: float
    fetch: Fetch | None  # Brings what `take` would read at these indices and shifts. None if it is all at hand.

    def take(self, indices: np.ndarray, shifts: np.ndarray, keys: np.ndarray) -> Batch:
        """`shifts` move a corpus's cuts, so that each epoch has others. `keys` draw each row's noise."""


@dataclass
class OpenedSources:
    """The sources of a run, as rows."""

    train: list[RowSource] = field(default_factory=list)
    held_out: list[RowSource] = field(default_factory=list)
    content: list[object] = field(default_factory=list)  # What the fingerprint is made of, training sources first.
    tokens: int = 0
    unknown: int = 0
    examples: int = 0
    cut: int = 0  # examples that were too long
    left_out: int = 0  # those of them that had nothing left to learn
    chat_template: str = ""  # which one, in words


def name_of(source: Source) -> str:
    first, *others = source.path
    return f"{first} and {len(others)} more" if others else first
