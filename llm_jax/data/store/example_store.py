"""Reads a task's encoded examples, from prepared data or, for a small table, from memory."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from llm_jax.data.readers.corpus import cache_folder, digest
from llm_jax.data.readers.task_kind import EncodedExample
from llm_jax.data.store.cache import remembered
from llm_jax.data.store.example_format import PARTS, digested_form, read_notes
from llm_jax.data.store.pages import Damaged, read_record
from llm_jax.data.store.task_examples import Remarks, TaskExamples, add_remark
from llm_jax.data.store.token_store import TokenStore
from llm_jax.storage import AnyPath, Fetcher
from llm_jax.tokenizers.tokenizer import Tokenizer

_READ_AT_ONCE = 1 << 12  # examples
_FETCHED_AT_ONCE = 256

StoredExample = tuple[np.ndarray, np.ndarray, np.ndarray]  # its input, target and notes


class ArrayInMemory:
    """What a `PageWriter` and a `PagedArray` are together."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self.size = 0

    def append(self, values: np.ndarray) -> None:
        self._parts.append(values)
        self.size += len(values)

    def read(self, start: int, stop: int) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0][start:stop]


class ExamplesInMemory:
    """What a `TokenStore` would be for these files."""

    needs_fetching = False

    def __init__(self, files: Sequence[AnyPath], tokenizer: Tokenizer, content: TaskExamples) -> None:
        tokens, ends = ArrayInMemory(), ArrayInMemory()
        self.records = [content.encode(files, tokenizer, tokens, ends)]
        self.size = tokens.size
        self.documents = ends.size
        self.tokens = tokens.read
        self.ends = ends.read

    def gather(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        values = self.tokens(0, self.size)
        return [values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class ExampleStore:
    def __init__(self, parts: TokenStore | ExamplesInMemory, folders: Sequence[AnyPath] = ()) -> None:
        """`folders` are those of a `TokenStore`."""
        self._parts = parts
        self._folders = folders
        self.count = parts.documents // PARTS
        self.is_in_memory = not folders
        self.needs_fetching = parts.needs_fetching
        self.rows: int = sum(record["rows"] for record in parts.records)
        self.ids: int = sum(record["ids"] for record in parts.records)
        self.unknown: int = sum(record["unknown"] for record in parts.records)
        self.key = digest([record["digest"] for record in parts.records])  # Unlike `digest`, this reads nothing.

    @classmethod
    def open(cls, folders: Sequence[AnyPath]) -> "ExampleStore":
        return cls(TokenStore(folders, of_examples=True), folders)

    def warnings(self) -> list[str]:
        """Those about the files' layout, and one for each kind of remark that was made of the rows."""
        of_layout: list[str] = []
        remarks: Remarks = {}
        for record in self._parts.records:
            of_layout += record.get("warnings", ())
            for text, (place, count) in record["remarks"].items():
                add_remark(remarks, text, place, count)
        return of_layout + [f"{place}: {text}, and there are {count:,}." for text, (place, count) in remarks.items()]

    def all_bounds(self) -> np.ndarray:
        """[examples, PARTS + 1]: where each starts, and where each of its parts ends. The rows share their memory."""
        dtype = "<u4" if self._parts.size < 2**32 else "<i8"
        flat = np.zeros(self._parts.documents + 1, dtype)
        for first, bounds in self._stretches():
            flat[PARTS * first : PARTS * first + len(bounds)] = bounds
        return np.lib.stride_tricks.sliding_window_view(flat, PARTS + 1)[::PARTS]

    def read(self, bounds: np.ndarray) -> Iterator[StoredExample]:
        """The examples with these rows of `all_bounds`."""
        for first in range(0, len(bounds), _FETCHED_AT_ONCE):
            some = bounds[first : first + _FETCHED_AT_ONCE].astype(np.int64)
            self.fetch(some, Fetcher())
            spans = self._parts.gather(some[:, 0], some[:, -1])
            for values, (input_end, target_end) in zip(spans, (some[:, 1:3] - some[:, :1]).tolist(), strict=True):
                yield values[:input_end], values[input_end:target_end], values[target_end:]

    def fetch(self, bounds: np.ndarray, fetcher: Fetcher) -> None:
        """Brings from a bucket all that `read` needs."""
        if isinstance(self._parts, TokenStore) and self.needs_fetching:
            fetcher.fetch(self._parts.token_pages(bounds[:, [0, -1]].tolist()))

    def digest(self, keep_in_folder: bool = False) -> str:
        """Of all the examples in order, however they fell into shards. Those of several are read for it, once."""
        if len(self._parts.records) == 1:
            return str(self._parts.records[0]["digest"])
        name = f"digest-{self.key}.json"
        with suppress(Damaged):
            return str(read_record(self._folders[0] / name)["value"])
        folder = self._folders[0] if keep_in_folder else cache_folder() / "digests"
        return str(remembered(folder / name, self._read_for_digest))

    def _read_for_digest(self) -> str:
        content = hashlib.sha256()
        for _, bounds in self._stretches():
            values = self._parts.tokens(int(bounds[0]), int(bounds[-1]))
            content.update(digested_form(values, np.diff(bounds).reshape(-1, PARTS)))
        return content.hexdigest()

    def _stretches(self) -> Iterator[tuple[int, np.ndarray]]:
        for first in range(0, self.count, _READ_AT_ONCE):
            yield first, self._bounds(first, min(first + _READ_AT_ONCE, self.count))

    def _bounds(self, first: int, stop: int) -> np.ndarray:
        """Where example `first` starts, and where each part ends from there on."""
        if first == 0:
            return np.append(0, self._parts.ends(0, PARTS * stop))
        return self._parts.ends(PARTS * first - 1, PARTS * stop)


def as_example(input_ids: np.ndarray, target: np.ndarray, notes: np.ndarray) -> EncodedExample:
    return EncodedExample(input_ids.tolist(), target.tolist(), *read_notes(notes, len(target)))
