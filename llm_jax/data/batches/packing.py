"""Rows of (input, target) examples, several to a row. They are packed once, so any row can be had at once."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Sequence

import numpy as np

from llm_jax.data.batches.order import fold_in
from llm_jax.data.batches.sources import DECODER_START, Batch, Fetch
from llm_jax.data.readers.task_kind import EncodedExample, Room, TaskKind
from llm_jax.tokenizers.tokenizer import Tokenizer

_OPEN_ROWS = 16


@dataclasses.dataclass(slots=True)
class _OpenRow:
    numbers: list[int]  # of its examples
    input_room: int
    target_room: int


def pack(sizes: Sequence[tuple[int, int]], room: tuple[int, int]) -> list[list[int]]:
    """The numbers of the examples in each row: first fit among the newest rows, with room needed on both sides."""
    rows: list[list[int]] = []
    open_rows: deque[_OpenRow] = deque(maxlen=_OPEN_ROWS)
    for number, (input_size, target_size) in enumerate(sizes):
        for row in open_rows:
            if input_size <= row.input_room and target_size <= row.target_room:
                break
        else:
            row = _OpenRow([], *room)
            rows.append(row.numbers)
            open_rows.append(row)
        row.numbers.append(number)
        row.input_room -= input_size
        row.target_room -= target_size
    return rows


class Examples:
    """Examples as ids, cut to fit."""

    def __init__(self, examples: Sequence[EncodedExample], kind: TaskKind, tokenizer: Tokenizer, room: Room) -> None:
        self.room = room
        self.fitted: list[EncodedExample] = []
        self.cut = 0  # examples that did not fit
        self.left_out = 0  # those of them that had nothing left to learn
        self.tokens = 0
        self.unknown = 0
        content = hashlib.sha256()
        continues = False
        for example in examples:
            whole = example.input + example.target
            content.update(np.array([len(example.input), len(example.target), *whole], "<u4"))
            self.tokens += len(whole)
            self.unknown += whole.count(tokenizer.unk_id)  # type: ignore[arg-type]
            continues = continues and example.continues
            fitted: EncodedExample | None = example
            if not room.holds(len(example.input), len(example.target)):
                fitted = kind.cut(example, room, tokenizer)
                self.cut += 1
            if fitted is None:
                self.left_out += 1
                continue
            self.fitted.append(fitted._replace(continues=continues))
            continues = True
        self.digest = content.hexdigest()


class PackedRows:
    """Examples `start` to `stop` of `pairs`. `key` shuffles them first, so that a sorted file gives mixed rows.

    For a `prefix_lm`, each example's input is marked as its prefix.
    """

    unit = "examples"

    def __init__(
        self, pairs: Examples, start: int, stop: int, packed: bool, key: np.ndarray, prefix_lm: bool = False
    ) -> None:
        self._prefix_lm = prefix_lm
        self._length = pairs.room.length
        self._target_length = pairs.room.target_length
        self.size = stop - start
        order = np.argsort(fold_in(key, np.arange(self.size)))
        examples = [pairs.fitted[start + number] for number in order]
        if not packed:
            rows = [[number] for number in range(self.size)]
        elif self._target_length:
            sizes = [(len(prompt), len(target)) for prompt, target, *_ in examples]
            rows = pack(sizes, (self._length, self._target_length))
        else:
            sizes = [(len(prompt) + len(target) - 1, 0) for prompt, target, *_ in examples]  # The last id is not read.
            rows = pack(sizes, (self._length, 0))
        self._rows = [[examples[number] for number in row] for row in rows]
        self.fetch: Fetch | None = None
        self.count = len(rows)
        self.examples_per_row = self.size / self.count

    def take(self, indices: np.ndarray, shifts: np.ndarray, keys: np.ndarray) -> Batch:
        shape = (len(indices), self._target_length or self._length)
        batch = {name: np.zeros(shape, np.int32) for name in ("tokens", "targets", "segments", "positions")}
        batch["weights"] = np.zeros(shape, np.float32)  # type: ignore[assignment]
        if self._target_length:
            batch |= {name: np.zeros((len(indices), self._length), np.int32) for name in ("inputs", "input_segments")}
        if self._prefix_lm:
            batch["in_prefix"] = np.zeros(shape, np.int32)
        for row, index in enumerate(indices):
            input_end = 0
            end = 0
            for segment, (prompt, target, learned, *_) in enumerate(self._rows[index], 1):
                if self._target_length:
                    input_start, input_end = input_end, input_end + len(prompt)
                    batch["inputs"][row, input_start:input_end] = prompt
                    batch["input_segments"][row, input_start:input_end] = segment
                    ids = np.concatenate([[DECODER_START], target])
                else:
                    ids = np.concatenate([prompt, target])
                count = len(ids) - 1
                start, end = end, end + count
                batch["tokens"][row, start:end] = ids[:-1]
                batch["targets"][row, start:end] = ids[1:]
                batch["segments"][row, start:end] = segment
                batch["positions"][row, start:end] = np.arange(count)
                batch["weights"][row, end - len(target) : end] = 1 if learned is None else learned
                if self._prefix_lm:
                    batch["in_prefix"][row, start : start + len(prompt)] = 1
        return batch
