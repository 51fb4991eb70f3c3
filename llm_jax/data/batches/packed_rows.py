"""A task's rows as batches: each example is read, cut if it is too long, and given its own segment."""

from collections.abc import Sequence

import numpy as np

from llm_jax.data.batches.packing import Examples
from llm_jax.data.batches.row_index import RowIndex
from llm_jax.data.batches.sources import DECODER_START, Batch, Fetch
from llm_jax.data.store.example_format import read_notes
from llm_jax.data.store.example_store import StoredExample
from llm_jax.storage import Fetcher

Ids = Sequence[int] | np.ndarray

_START = np.array([DECODER_START], np.int32)


class PackedRows:
    """The rows of one `part` of an index, "train" or "held_out". A `prefix_lm` has each input as its prefix."""

    unit = "examples"

    def __init__(self, examples: Examples, index: RowIndex, part: str, prefix_lm: bool) -> None:
        self._examples = examples
        self._index = index
        self._prefix_lm = prefix_lm
        self._first_row: int = index.counts[part]["first_row"]
        self.count: int = index.counts[part]["rows"]
        self.size: int = index.counts[part]["examples"]
        self.examples_per_row = self.size / self.count
        self.fetch: Fetch | None = self._fetch if examples.store.needs_fetching else None

    def _fetch(self, indices: np.ndarray, shifts: np.ndarray, fetcher: Fetcher) -> None:
        self._examples.store.fetch(np.concatenate(self._members(indices)), fetcher)

    def _members(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self._index.examples_in(self._first_row + index) for index in indices.tolist()]

    def take(self, indices: np.ndarray, shifts: np.ndarray, keys: np.ndarray) -> Batch:
        members = self._members(indices)
        stored = self._examples.store.read(np.concatenate(members))
        inputs, targets, learned = zip(*map(self._fit, stored), strict=True)
        input_sizes = np.array([len(ids) for ids in inputs])
        target_sizes = np.array([len(ids) for ids in targets])
        per_row = np.array([len(row) for row in members])
        length, target_length = self._examples.room
        batch: Batch = {}
        prompts, prompt_sizes = inputs, input_sizes  # What the decoder reads before each target.
        if target_length:
            prompts, prompt_sizes = (_START,) * len(targets), np.ones_like(input_sizes)

        # Each example's last id is only predicted, and its first is only read.
        ids = np.concatenate([side for sides in zip(prompts, targets, strict=True) for side in sides])
        ends = np.cumsum(prompt_sizes + target_sizes)
        decoder = _Places(prompt_sizes + target_sizes - 1, per_row, target_length or length)
        prompt_size_at = np.repeat(prompt_sizes, decoder.sizes)
        weights = (decoder.positions >= prompt_size_at - 1).astype(np.float32)
        for end, mask in zip(np.cumsum(decoder.sizes).tolist(), learned, strict=True):
            if mask is not None:
                weights[end - len(mask) : end] = mask
        batch["tokens"] = decoder.fill(np.delete(ids, ends - 1))
        batch["targets"] = decoder.fill(np.delete(ids, np.append(0, ends[:-1])))
        batch["segments"] = decoder.fill(decoder.segments)
        batch["positions"] = decoder.fill(decoder.positions)
        batch["weights"] = decoder.fill(weights, np.float32)
        if target_length:
            encoder = _Places(input_sizes, per_row, length)
            batch["inputs"] = encoder.fill(np.concatenate(inputs))
            batch["input_segments"] = encoder.fill(encoder.segments)
        if self._prefix_lm:
            batch["in_prefix"] = decoder.fill(decoder.positions < prompt_size_at)
        return batch

    def _fit(self, stored: StoredExample) -> tuple[Ids, Ids, list[bool] | None]:
        """An example's input, target and `learned`, cut to fit."""
        input_ids, target, notes = stored
        if self._examples.room.holds(len(input_ids), len(target)):
            learned, _, _ = read_notes(notes, len(target))
            return input_ids, target, learned
        example = self._examples.cut(stored)
        assert example  # No other is in a row.
        return example.input, example.target, example.learned


class _Places:
    """Where examples of these sizes lie in rows of `width`, of which each holds so many from its start on."""

    def __init__(self, sizes: np.ndarray, per_row: np.ndarray, width: int) -> None:
        self.sizes = sizes
        firsts = np.cumsum(per_row) - per_row
        self._is_filled = np.arange(width) < np.add.reduceat(sizes, firsts)[:, None]
        # For each of the examples' ids, end to end.
        self.segments = np.repeat(_counting_from_0(per_row) + 1, sizes)
        self.positions = _counting_from_0(sizes)

    def fill(self, values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        rows: np.ndarray = np.zeros(self._is_filled.shape, dtype)
        rows[self._is_filled] = values
        return rows


def _counting_from_0(lengths: np.ndarray) -> np.ndarray:
    """range(length) for each, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
