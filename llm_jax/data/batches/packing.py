"""Which examples share a row, and which are held out. It is decided once, so any row can be had at once."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from llm_jax.data.batches.order import fold_in
from llm_jax.data.batches.read_ahead import FETCHED_AT_ONCE
from llm_jax.data.batches.sources import DEFAULT_HOLDOUT
from llm_jax.data.readers.task_kind import EncodedExample, Room, TaskKind
from llm_jax.data.store.example_store import ExampleStore
from llm_jax.data.store.task_examples import Appendable
from llm_jax.errors import UserError
from llm_jax.storage import Fetcher
from llm_jax.tokenizers.tokenizer import Tokenizer

MAX_HELD_OUT_EXAMPLES = 2000  # by default
_OPEN_ROWS = 16
_AT_ONCE = 1 << 14  # examples that are Python's objects at a time
_HELD_OUT_KEY = fold_in(0, 0)  # No seed moves the held-out rows.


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

    def cut(self, example: EncodedExample) -> EncodedExample | None:
        return self.kind.cut(example, self.room, self.tokenizer)


class Packing(NamedTuple):
    packed: bool  # several examples to a row
    key: int  # It shuffles the training examples first, so that a sorted file gives mixed rows.
    held_out: Literal["none", "tail", "all"]
    holdout: float | None = None  # the tail's share


def arrange(examples: Examples, packing: Packing, members: Appendable, ends: Appendable) -> dict[str, Any]:
    """Writes the examples' numbers row by row, the training rows first, and where each row ends. Returns the counts."""
    sizes, cut = _fitted_sizes(examples)
    kept = np.flatnonzero(sizes[:, 1]).astype(np.min_scalar_type(len(sizes)))
    if not len(kept):
        raise UserError(
            f"No example of {examples.name} has anything left to learn once it is cut. Set a greater length."
        )
    split = {"none": len(kept), "all": 0}.get(packing.held_out)
    if split is None:
        split = _start_of_tail(examples, kept, packing.holdout)
    counts: dict[str, Any] = {"cut": cut, "left_out": len(sizes) - len(kept)}
    for part, numbers, key in (("train", kept[:split], packing.key), ("held_out", kept[split:], _HELD_OUT_KEY)):
        first_row = ends.size
        _write_rows(_shuffled(numbers, key), sizes, examples.room, packing.packed, members, ends)
        counts[part] = {"first_row": first_row, "rows": ends.size - first_row, "examples": len(numbers)}
    return counts


def _fitted_sizes(examples: Examples) -> tuple[np.ndarray, int]:
    """[examples, 2] sizes once they are cut, with zeros for one that has nothing left; and how many were too long."""
    store, room = examples.store, examples.room
    sizes = np.zeros((store.count, 2), np.min_scalar_type(max(room.length + 1, room.target_length or 0)))
    cut = 0
    for first, whole in store.sizes():
        fits = room.holds(whole[:, 0], whole[:, 1])
        sizes[first + np.flatnonzero(fits)] = whole[fits]
        too_long = (first + np.flatnonzero(~fits)).tolist()
        cut += len(too_long)
        for start in range(0, len(too_long), FETCHED_AT_ONCE):
            numbers = too_long[start : start + FETCHED_AT_ONCE]
            store.fetch(numbers, Fetcher())
            for number in numbers:
                if fitted := examples.cut(store.example(number)):
                    assert room.holds(len(fitted.input), len(fitted.target))
                    sizes[number] = len(fitted.input), len(fitted.target)
    return sizes, cut


def _start_of_tail(examples: Examples, kept: np.ndarray, holdout: float | None) -> int:
    """How many of the examples that are `kept` are trained on."""
    size = len(kept)
    if size < 2:
        raise UserError(f"{examples.name} has one example, so none can be held out. Add more, or set data.eval.")
    wanted = size * holdout if holdout else min(size * DEFAULT_HOLDOUT, MAX_HELD_OUT_EXAMPLES)
    first = int(kept[size - min(max(round(wanted), 1), size - 1)])
    # The tail starts with a conversation's first example: that of this one, or else that of the next.
    for numbers in (range(first, int(kept[0]), -1), range(first + 1, int(kept[-1]) + 1)):
        for number in numbers:
            if not examples.store.example(number).continues:
                return int(np.searchsorted(kept, number))
    raise UserError(f"{examples.name} has one conversation, so none can be held out. Add more, or set data.eval.")


def _shuffled(numbers: np.ndarray, key: int | np.ndarray) -> np.ndarray:
    draws = np.empty(len(numbers), np.uint64)
    for start in range(0, len(numbers), _AT_ONCE):
        stop = min(start + _AT_ONCE, len(numbers))
        draws[start:stop] = fold_in(key, np.arange(start, stop))
    return numbers[np.argsort(draws)]


def _write_rows(
    order: np.ndarray, sizes: np.ndarray, room: Room, packed: bool, members: Appendable, ends: Appendable
) -> None:
    def sizes_in_a_row() -> Iterator[tuple[int, int]]:
        for start in range(0, len(order), _AT_ONCE):
            for input_size, target_size in sizes[order[start : start + _AT_ONCE]].tolist():
                # A decoder does not read the last id.
                yield (input_size, target_size) if room.target_length else (input_size + target_size - 1, 0)

    def write(places: list[int], row_ends: list[int]) -> None:
        ends.append(members.size + np.array(row_ends, np.int64))
        members.append(order[places])

    alone = ([place] for place in range(len(order)))
    places: list[int] = []  # in `order`
    row_ends: list[int] = []
    for row in pack(sizes_in_a_row(), (room.length, room.target_length or 0)) if packed else alone:
        places += row
        row_ends.append(len(places))
        if len(places) >= _AT_ONCE:
            write(places, row_ends)
            places, row_ends = [], []
    write(places, row_ends)
