"""Reads prepared data: a corpus as one run of token ids, and where its documents end. See docs/formats.md."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from llm_jax import storage
from llm_jax.data.readers.corpus import PLAN
from llm_jax.data.store.pages import Damaged, PagedArray, read_record
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath, BlockFile
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer

VERIFIED_ON_OPENING = 64 << 20  # bytes; a larger corpus, or one in a bucket, is checked as it is read
RECORDS_AT_ONCE = 32
_RECORD = re.compile(r"[0-9]{6,}\.json")


class Unfinished(UserError):
    """Some files have no shard yet."""


def tokenizer_checksum(folder: AnyPath) -> str:
    checksum = hashlib.sha256()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        try:
            checksum.update((folder / "tokenizer" / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Damaged(folder / "tokenizer", f"has no {name}") from None
    return checksum.hexdigest()


def read_plan(folder: AnyPath) -> dict[str, Any]:
    plan = read_record(folder / PLAN)
    if tokenizer_checksum(folder) != plan["tokenizer_sha256"]:
        raise Damaged(folder / "tokenizer", "fails its checksum")
    return plan


def settings_for_task(plan: dict[str, Any]) -> str:
    """Those with which a run takes prepared examples."""
    return f"data.task={plan['task_name']}" if plan["task_name"] else "objective.name=text_to_text data.task=null"


def stored_tokenizer(folder: AnyPath) -> Tokenizer:
    with storage.local_copy(folder / "tokenizer") as local:
        return load_tokenizer(local)


def with_date_of(folder: AnyPath, tokenizer: Tokenizer) -> Tokenizer:
    """A chat template that prints today's date keeps the day on which `folder` was begun, and so gives its ids."""
    try:
        plan = read_plan(folder)
    except Damaged:
        return tokenizer
    date = stored_tokenizer(folder).usage.date if "task" in plan else None
    return tokenizer.with_usage(date=date) if date else tokenizer


def record_paths(folder: AnyPath) -> dict[int, AnyPath]:
    """Each shard's, by the number of its first file."""
    return {int(path.stem): path for path in folder.glob("*.json") if _RECORD.fullmatch(path.name)}


class Shard:
    """The documents of consecutive files. It is named by the first file's number, and exists once its record does."""

    def __init__(self, folder: AnyPath, first: int, listed: Mapping[str, AnyPath] | None = None) -> None:
        """`listed` has the folder's files by name, which spares asking for their sizes."""
        path = self.record_path(folder, first)
        self.record = record = read_record(path)
        if record["first_file"] != first:
            raise Damaged(path, "belongs to another shard")
        self.next_file: int = first + record["files"]

        def array(suffix: str, dtype: str, size: int) -> PagedArray:
            file = path.with_suffix(suffix)
            return PagedArray((listed or {}).get(file.name) or storage.as_listed(file), dtype, size, record["salt"])

        self.tokens = array(".tokens", record["dtype"], record["tokens"])
        self.ends = array(".ends", "<i8", record["documents"])

    @staticmethod
    def record_path(folder: AnyPath, first: int) -> AnyPath:
        return folder / f"{first:06d}.json"

    def departure_from(self, plan: dict[str, Any]) -> str | None:
        if self.record["tokenizer_sha256"] != plan["tokenizer_sha256"]:
            return "was made with another tokenizer"
        if self.record.get("reader_version") != plan.get("reader_version"):
            return "was made with another reader version"
        if self.record.get("names", plan["names"]) != plan["names"]:
            return "was made from another list of files, though every part must be given the names of all"
        return None

    def verify(self) -> None:
        self.tokens.verify()
        self.ends.verify()


def _shards(folder: AnyPath, of_examples: bool) -> Iterator[Shard]:
    plan = read_plan(folder)
    if "task" in plan and not of_examples:
        raise UserError(
            f"{folder} holds a task's examples, and is no corpus. To train on it, set {settings_for_task(plan)}."
        )
    listed = {path.name: path for path in folder.iterdir()}
    numbers = [int(path.stem) for name, path in listed.items() if _RECORD.fullmatch(name)]
    with ThreadPoolExecutor(RECORDS_AT_ONCE) as threads:  # Each may be a request.
        opening = {number: threads.submit(Shard, folder, number, listed) for number in numbers}
    first = 0
    while first < plan["files"]:
        path = Shard.record_path(folder, first)
        if first not in opening:
            raise Unfinished(
                f"The prepared data is unfinished or damaged: {path} is missing. "
                "Run the same `llm-jax prepare` command again, or wait for its other parts."
            )
        shard = opening[first].result()
        if departure := shard.departure_from(plan):
            raise Damaged(path, departure)
        first = shard.next_file
        yield shard


class TokenStore:
    """The prepared data in `folders`, end to end."""

    def __init__(self, folders: Sequence[AnyPath], of_examples: bool = False) -> None:
        by_folder = [list(_shards(folder, of_examples)) for folder in folders]
        self.records = [shard.record for shards in by_folder for shard in shards]
        self._shards = [shard for shards in by_folder for shard in shards if shard.tokens.size]
        self._token_starts = [0, *itertools.accumulate(shard.tokens.size for shard in self._shards)]
        self._document_starts = [0, *itertools.accumulate(shard.ends.size for shard in self._shards)]
        self._shard_starts = np.array([self._document_starts, self._token_starts])
        self.size = self._token_starts[-1]
        self.documents = self._document_starts[-1]
        self.unknown: int = sum(shard.record["unknown"] for shard in self._shards)
        # Sums of the files' own digests, so it does not matter how the files fell into shards.
        self.digests = [sum(int(shard.record["digest"], 16) for shard in shards) % 2**128 for shards in by_folder]
        at_hand = [shard for shard in self._shards if not shard.tokens.file.needs_fetching]
        self.needs_fetching = len(at_hand) < len(self._shards)
        if sum(shard.tokens.bytes + shard.ends.bytes for shard in at_hand) <= VERIFIED_ON_OPENING:
            for shard in at_hand:
                shard.verify()

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """Ids with nothing between documents."""
        spans = _split(self._token_starts, start, stop)
        parts = [self._shards[shard].tokens.read(begin, end) for shard, begin, end in spans]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def gather(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """What `tokens` gives for each start and stop, but sooner. None may reach from one shard into the next."""
        shards = self._shard_starts[1].searchsorted(starts, "right") - 1
        spans: list[Any] = [None] * len(starts)
        for shard in np.unique(shards).tolist():
            places = np.flatnonzero(shards == shard)
            offset = self._token_starts[shard]
            joined = self._shards[shard].tokens.gather(starts[places] - offset, stops[places] - offset)
            ends = np.cumsum(stops[places] - starts[places]).tolist()
            for place, start, end in zip(places.tolist(), [0, *ends], ends, strict=False):
                spans[place] = joined[start:end]
        return spans

    def ends(self, start: int, stop: int) -> np.ndarray:
        """Where documents `start` to `stop` end among the tokens."""
        spans = _split(self._document_starts, start, stop)
        parts = [self._shards[shard].ends.read(begin, end) + self._token_starts[shard] for shard, begin, end in spans]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def token_pages(self, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[BlockFile, range]]:
        """For a `Fetcher`: what `tokens` would read for each start and stop."""
        for start, stop in spans:
            for shard, begin, end in _split(self._token_starts, start, stop):
                yield self._shards[shard].tokens.pages(begin, end)

    def end_pages(self, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[BlockFile, range]]:
        """Likewise, for `ends`."""
        for start, stop in spans:
            for shard, begin, end in _split(self._document_starts, start, stop):
                yield self._shards[shard].ends.pages(begin, end)

    def document_at(self, position: int) -> int:
        """The document that holds `position`."""

        def end(document: int) -> int:
            return self.ends(document, document + 1)[0]

        shard = bisect.bisect_right(self._token_starts, position) - 1
        first, stop = self._document_starts[shard : shard + 2]
        return bisect.bisect_right(range(stop), position, first, stop - 1, key=end)

    def documents_near(self, positions: np.ndarray, separators: int) -> np.ndarray:
        """A guess, with no read, at the document that holds each position, were all longer by `separators`."""
        documents, tokens = self._shard_starts
        return np.interp(positions, tokens + separators * documents, documents).astype(np.int64)


def _split(starts: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each shard that a range touches, and the range within it."""
    shard = bisect.bisect_right(starts, start) - 1
    while start < stop:
        end = min(stop, starts[shard + 1])
        yield shard, start - starts[shard], end - starts[shard]
        start = end
        shard += 1
