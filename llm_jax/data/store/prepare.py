"""Writes prepared data. Whatever stops it, the same call keeps the whole shards and makes the rest."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

from rich.progress import Progress

from llm_jax import terminal
from llm_jax.data.readers import compression
from llm_jax.data.readers.corpus import some_of
from llm_jax.data.store.content import Content
from llm_jax.data.store.ownership import locked, writing_to
from llm_jax.data.store.pages import Damaged
from llm_jax.data.store.plan import settle_plan
from llm_jax.data.store.shard_writer import ShardWriter
from llm_jax.data.store.token_store import Shard, record_paths, stored_tokenizer
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer

SHARD_BYTES = 256 << 20  # of input; a shard takes whole files until it has this much


def prepare(
    files: Sequence[AnyPath],
    tokenizer: Tokenizer | str,
    out: AnyPath,
    content: Content,
    part: tuple[int, int] = (1, 1),
    max_tokens: int | None = None,
) -> None:
    """Tokenises part (k, n) of the files into `out`, which is ours. A string names a tokenizer to train on them all.

    Each part stops at an equal share of `max_tokens`.
    """
    # Where each file would start, were they joined. An empty one counts as a byte, so that some part takes it.
    offsets = [0, *itertools.accumulate(file.stat().st_size + 1 if file.is_file() else 0 for file in files)]
    if content.reads_together(files):
        own = [range(len(files) if part[0] == 1 else 0)]
        shard_bytes = offsets[-1]
    else:
        own = _own_files(files, offsets, part)
        shard_bytes = SHARD_BYTES
    plan = settle_plan(out, files, tokenizer, content, own)
    if isinstance(tokenizer, str):
        tokenizer = stored_tokenizer(out)
    missing_tokens = None if max_tokens is None else math.ceil(max_tokens / part[1])
    made_before = sorted(record_paths(out))
    with writing_to(out), terminal.progress_bar() as bar:
        progress = _Progress(bar, files, offsets, own)
        writer = ShardWriter(out, files, plan, content, tokenizer, progress.on_read)
        for numbers in own:
            first = numbers.start
            while first < numbers.stop:
                with locked(out, str(first)) as claim:
                    record = _whole_record(out, first, plan)
                    if record is None or _stopped_too_soon(record, missing_tokens):
                        stop = min([numbers.stop, *(other for other in made_before if other > first)])
                        full_at = bisect.bisect_left(offsets, offsets[first] + shard_bytes)
                        record = writer.write(range(first, min(stop, full_at)), missing_tokens, stop, claim)
                first += record["files"]
                if missing_tokens is not None:
                    missing_tokens -= record["tokens"]
                progress.move_to(offsets[first])


def _own_files(files: Sequence[AnyPath], offsets: list[int], part: tuple[int, int]) -> list[range]:
    """The numbers of a part's files, in runs that no shard crosses."""
    absent = [file for file in files if not file.is_file()]
    if absent:
        terminal.warn(f"This part takes the files that are here. Others must take {some_of(absent)}.")
        # Each is a shard, so that the parts fit together even if two machines have the same file.
        return [range(number, number + 1) for number, file in enumerate(files) if file.is_file()]
    part_number, parts = part
    first = _nearest_file(offsets, offsets[-1] * (part_number - 1) / parts)
    stop = _nearest_file(offsets, offsets[-1] * part_number / parts)
    return [range(first, stop)]


def _nearest_file(offsets: list[int], byte: float) -> int:
    return min(range(len(offsets)), key=lambda file: abs(offsets[file] - byte))


def _whole_record(out: AnyPath, first: int, plan: dict[str, Any]) -> dict[str, Any] | None:
    """That of a shard to keep. `settle_plan` has checked the inputs of every shard that is not empty."""
    if not Shard.record_path(out, first).exists():
        return None
    try:
        shard = Shard(out, first)
        shard.verify()
    except Damaged as error:
        terminal.warn(f"{error.path} {error.fault}. Making its shard again.")
        return None
    return shard.record if shard.tokens.size and not shard.departure_from(plan) else None


def _stopped_too_soon(record: dict[str, Any], missing_tokens: int | None) -> bool:
    return "limit" in record and (missing_tokens is None or missing_tokens > record["tokens"])


class _Progress:
    """By the bytes of a part's files."""

    def __init__(self, bar: Progress, files: Sequence[AnyPath], offsets: list[int], own: list[range]) -> None:
        self._bar = bar
        self._files = files
        self._offsets = offsets
        self._start = offsets[own[0].start]
        self._position = float(self._start)
        self._task = bar.add_task("Tokenising", total=offsets[own[-1].stop] - self._start)

    def on_read(self, number: int, characters: int) -> None:
        file = self._files[number]
        ratio = 3 if file.suffix.lower() in (*compression.SUFFIXES, ".parquet") else 1  # An estimate.
        position = max(self._position, self._offsets[number]) + characters / ratio
        self.move_to(min(position, self._offsets[number + 1]))
        self._bar.update(self._task, description=terminal.printable(f"Tokenising {file.name}"))

    def move_to(self, position: float) -> None:
        self._position = position
        self._bar.update(self._task, completed=position - self._start)
