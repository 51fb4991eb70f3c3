"""The examples in each row of a task. For stored examples it is kept in the cache, and read page by page."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llm_jax import storage, terminal
from llm_jax.data.batches.packing import Counts, Examples, Packing, arrange
from llm_jax.data.readers.corpus import cache_folder, digest
from llm_jax.data.store.example_format import PARTS
from llm_jax.data.store.example_store import ArrayInMemory
from llm_jax.data.store.ownership import locked, writing_to
from llm_jax.data.store.pages import Damaged, PagedArray, PageWriter, read_record, write_record
from llm_jax.data.store.task_examples import TaskExamples
from llm_jax.data.store.token_store import VERIFIED_ON_OPENING

_RULES = 2  # Raise it when `arrange` or a kind's `cut` changes, so that no earlier index is taken.
_RECORD = "rows.json"
_WORTH_A_NOTE = 1_000_000  # examples


class RowIndex(NamedTuple):
    counts: Counts
    members: PagedArray | ArrayInMemory
    ends: PagedArray | ArrayInMemory

    def examples_in(self, row: int) -> np.ndarray:
        """The bounds of each in the store."""
        *earlier, stop = self.ends.read(max(row - 1, 0), row + 1).tolist()
        return self.members.read(earlier[0] if earlier else 0, stop).reshape(-1, PARTS + 1)


def open_row_index(examples: Examples, packing: Packing, content: TaskExamples) -> RowIndex:
    if examples.store.is_in_memory:
        members, ends = ArrayInMemory(), ArrayInMemory()
        return RowIndex(arrange(examples, packing, examples.store.all_bounds(), members, ends), members, ends)
    of_cutting = [content.key, content.version, content.tokenizer_key(examples.tokenizer), examples.room]
    folder = cache_folder() / "rows" / digest([_RULES, examples.store.key, *of_cutting, packing])
    with suppress(Damaged):
        return _read(folder)
    with writing_to(folder), locked(folder, _RECORD):
        with suppress(Damaged):  # Another process may have had the lock.
            return _read(folder)
        _write(folder, examples, packing)
    return _read(folder)


def _salt(folder: Path) -> int:
    return int(folder.name[:12], 16)


def _write(folder: Path, examples: Examples, packing: Packing) -> None:
    if examples.store.count >= _WORTH_A_NOTE:
        terminal.note(f"Arranging the {examples.store.count:,} examples of {examples.name} in rows.")
    bounds = examples.store.all_bounds()
    dtype = bounds.dtype.str
    with storage.writing_whole(folder / "members") as members_file, storage.writing_whole(folder / "ends") as ends_file:
        members = PageWriter(members_file, dtype, _salt(folder))
        ends = PageWriter(ends_file, "<i8", _salt(folder))
        counts = arrange(examples, packing, bounds, members, ends)
        members.finish()
        ends.finish()
    write_record(folder / _RECORD, counts | {"dtype": dtype, "members": members.size, "ends": ends.size})


def _read(folder: Path) -> RowIndex:
    record = read_record(folder / _RECORD)
    members = PagedArray(folder / "members", record["dtype"], record["members"], _salt(folder))
    ends = PagedArray(folder / "ends", "<i8", record["ends"], _salt(folder))
    if members.bytes + ends.bytes <= VERIFIED_ON_OPENING:
        members.verify()
        ends.verify()
    return RowIndex(record, members, ends)
