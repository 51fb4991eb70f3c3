"""Which examples share a row, and which are held out. It is decided once, so any row can be had at once."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from llm_jax.data.batches.order import fold_in
from llm_jax.data.batches.sources import DEFAULT_HOLDOUT
from llm_jax.data.readers.task_kind import EncodedExample, Room, TaskKind
from llm_jax.data.store.example_store import ExampleStore, StoredExample, as_example
from llm_jax.data.store.task_examples import Appendable
from llm_jax.errors import UserError
from llm_jax.tokenizers.tokenizer import Tokenizer

MAX_HELD_OUT_EXAMPLES = 2000  # by default
_OPEN_ROWS = 16
_AT_ONCE = 1 << 14  # examples that are Python's objects at a time
_HELD_OUT_KEY = fold_in(0, 0)  # No seed moves the held-out rows.

Counts = dict[str, Any]  # of the examples that are cut and left out, and of each part's rows


@dataclasses.dataclass(slots=True)
class _OpenRow:
    numbers: list[int]  # of its examples
    input_room: int
    target_room: int


def pack(sizes: Iterable[tuple[int, int]], room: tuple[int, int]) -> Iterator[list[int]]:
    """The numbers of the examples in each row: first fit among the newest rows, with room needed on both sides."""
    open_rows: deque[_OpenRow] = deque()
    for number, (input_size, target_size) in enumerate(sizes):
        for row in open_rows:
            if input_size <= row.input_room and target_size <= row.target_room:
                break
        else:
            if len(open_rows) == _OPEN_ROWS:
                yield open_rows.popleft().numbers
            row = _OpenRow([], *room)
            open_rows.append(row)
        row.numbers.append(number)
        row.input_room -= input_size
        row.target_room -= target_size
    for row in open_rows:
        yield row.numbers


class Examples(NamedTuple):
    """Those of one source, and what it takes to cut them."""

    name: str
    store: ExampleStore
    kind: TaskKind
    tokenizer: Tokenizer
    room: Room

    def cut(self, example: StoredExample) -> EncodedExample | None:
        return self.kind.cut(as_example(*example), self.room, self.tokenizer)


class Packing(NamedTuple):
    packed: bool  # several examples to a row
    key: int  # It shuffles the training examples first, so that a sorted file gives mixed rows.
    held_out: Literal["none", "tail", "all"]
    holdout: float | None = None  # the tail's share


def arrange(examples: Examples, packing: Packing, bounds: np.ndarray, members: Appendable, ends: Appendable) -> Counts:
    """Writes each example's `bounds` row by row, the training rows first, and where among those each row ends."""
    sizes, cut = _fitted_sizes(examples, bounds)
    kept = np.flatnonzero(sizes[:, 1]).astype(np.min_scalar_type(len(sizes)))
    if not len(kept):
        raise UserError(
            f"No example of {examples.name} has anything left to learn once it is cut. Set a greater length."
        )
    if packing.held_out == "tail":
        split = _start_of_tail(examples, bounds, kept, packing.holdout)
    else:
        split = len(kept) if packing.held_out == "none" else 0
    counts: Counts = {"cut": cut, "left_out": len(sizes) - len(kept)}
    for part, numbers, key in (("train", kept[:split], packing.key), ("held_out", kept[split:], _HELD_OUT_KEY)):
        first_row = ends.size
        order = _shuffled(numbers, key)
        for places, row_ends in _rows_in_stretches(order, sizes, examples.room, packing.packed):
            ends.append(members.size + bounds.shape[1] * np.array(row_ends, np.int64))
            members.append(bounds[order[places]].ravel())
        counts[part] = {"first_row": first_row, "rows": ends.size - first_row, "examples": len(numbers)}
    return counts


def _fitted_sizes(examples: Examples, bounds: np.ndarray) -> tuple[np.ndarray, int]:
    """[examples, 2] sizes once they are cut, with zeros for one that has nothing left; and how many were too long."""
    room = examples.room
    sizes = np.zeros((len(bounds), 2), np.min_scalar_type(max(room.length + 1, room.target_length or 0)))
    cut = 0
    for first in range(0, len(bounds), _AT_ONCE):
        whole = np.diff(bounds[first : first + _AT_ONCE, :3].astype(np.int64))
        fits = room.holds(whole[:, 0], whole[:, 1])
        sizes[first + np.flatnonzero(fits)] = whole[fits]
        too_long = first + np.flatnonzero(~fits)
        cut += len(too_long)
        for number, stored in zip(too_long, examples.store.read(bounds[too_long]), strict=True):
            if fitted := examples.cut(stored):
                assert room.holds(len(fitted.input), len(fitted.target))
                sizes[number] = len(fitted.input), len(fitted.target)
    return sizes, cut


def _start_of_tail(examples: Examples, bounds: np.ndarray, kept: np.ndarray, holdout: float | None) -> int:
    """How many of the examples that are `kept` are trained on."""
    size = len(kept)
    if size < 2:
        raise UserError(f"{examples.name} has one example, so none can be held out. Add more, or set data.eval.")
    wanted = size * holdout if holdout else min(size * DEFAULT_HOLDOUT, MAX_HELD_OUT_EXAMPLES)
    first = int(kept[size - min(max(round(wanted), 1), size - 1)])
    # The tail starts with a conversation's first example: that of this one, or else that of the next.
    for number in itertools.chain(range(first, int(kept[0]), -1), range(first + 1, int(kept[-1]) + 1)):
        (stored,) = examples.store.read(bounds[[number]])
        if not as_example(*stored).continues:
            return int(np.count_nonzero(kept < number))
    raise UserError(f"{examples.name} has one conversation, so none can be held out. Add more, or set data.eval.")


def _shuffled(numbers: np.ndarray, key: int | np.ndarray) -> np.ndarray:
    draws = np.empty(len(numbers), np.uint64)
    for start in range(0, len(numbers), _AT_ONCE):
        stop = min(start + _AT_ONCE, len(numbers))
        draws[start:stop] = fold_in(key, np.arange(start, stop))
    return numbers[np.argsort(draws)]


def _rows_in_stretches(
    order: np.ndarray, sizes: np.ndarray, room: Room, packed: bool
) -> Iterator[tuple[list[int], list[int]]]:
    """For some rows at a time: their examples' places in `order`, and where among those each row ends."""

    def sizes_in_a_row() -> Iterator[tuple[int, int]]:
        for start in range(0, len(order), _AT_ONCE):
            for input_size, target_size in sizes[order[start : start + _AT_ONCE]].tolist():
                # A decoder does not read the last id.
                yield (input_size, target_size) if room.target_length else (input_size + target_size - 1, 0)

    alone = ([place] for place in range(len(order)))
    places: list[int] = []
    row_ends: list[int] = []
    for row in pack(sizes_in_a_row(), (room.length, room.target_length or 0)) if packed else alone:
        places += row
        row_ends.append(len(places))
        if len(places) >= _AT_ONCE:
            yield places, row_ends
            places, row_ends = [], []
    yield places, row_ends
