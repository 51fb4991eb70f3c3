"""A task as the content of prepared data: its examples, uncut, so that one preparation serves every length."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from llm_jax.data.readers import layout_warnings
from llm_jax.data.readers.corpus import FoundFiles, digest
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.tables import is_table, no_rows
from llm_jax.data.readers.task_kind import Remark, TaskKind
from llm_jax.data.store.content import Content, OpenShard
from llm_jax.data.store.example_format import digested_form, to_parts
from llm_jax.data.store.pages import TASK_FORMAT
from llm_jax.data.store.shard_writer import dtype_of
from llm_jax.data.store.workers import Workers
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.tokenizers.vocabulary import train_tokenizer

ModelKind = Literal["decoder", "encoder-decoder", "prefix-lm"]
Remarks = dict[str, tuple[str, int]]  # For each text, its first place and its count.

CHUNK = 1 << 17  # characters of rows that are encoded at once
CHUNKS_WITHOUT_WORKERS = 16  # So much takes about as long as starting them.
WORKERS = min(os.cpu_count() or 1, 16)  # One process reads the rows, and could not keep more busy.


@dataclasses.dataclass
class TaskExamples(Content):
    name: str | None  # as the user gave it
    kind: TaskKind
    model: ModelKind
    version: int
    in_order_of_names: bool = False  # This can decide which of two aligned files has the inputs.
    chat_template: str | None = None  # for `fit_tokenizer`
    decided_by = "task or kind of model"
    other_tokenizer = "another tokenizer or chat template"

    def __post_init__(self) -> None:
        if self.model == "prefix-lm" and self.kind.same_for_prefix_lm:
            self.model = "decoder"

    @property
    def key(self) -> str:
        return digest([self.plan_keys(), self.in_order_of_names])

    def plan_keys(self) -> dict[str, Any]:
        return {"format": TASK_FORMAT, "task": digest(self.kind.definition()), "model": self.model}

    def plan_labels(self) -> dict[str, Any]:
        return {"task_name": self.name}

    def tokenizer_key(self, tokenizer: Tokenizer) -> str:
        control_ids = tokenizer.sentinel_ids if self.model == "encoder-decoder" else tokenizer.prefix_ids
        return digest([tokenizer.fingerprint, control_ids, tokenizer.unk_id, self.kind.template(tokenizer)])

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        encoder_decoder = self.model == "encoder-decoder"
        if encoder_decoder:
            tokenizer = tokenizer.for_encoder_decoder()
        if not self.kind.uses_chat_template:
            return tokenizer
        from llm_jax.tokenizers.chat.templates import with_chat_template

        return with_chat_template(tokenizer, self.chat_template, encoder_decoder=encoder_decoder)

    def reads_together(self, files: Sequence[AnyPath]) -> bool:
        return _are_aligned(files, self.version)

    def train_tokenizer(self, name: str, files: Sequence[AnyPath]) -> Tokenizer:
        return train_on_texts(name, [Texts(self.kind, files)])

    def write(self, shard: OpenShard, tokenizer: Tokenizer) -> tuple[dict[str, Any], int]:
        return self.encode(shard.files, tokenizer, shard.tokens, shard.ends, shard.on_read), len(shard.files)

    def encode(
        self,
        files: Sequence[AnyPath],
        tokenizer: Tokenizer,
        tokens: "Appendable",
        ends: "Appendable",
        on_read: Callable[[int, int], None] = lambda number, characters: None,
    ) -> dict[str, Any]:
        """Returns the counts and the digest for a shard's record."""
        content = hashlib.sha256()
        counts = {"rows": 0, "ids": 0, "unknown": 0}
        remarks: Remarks = {}
        encode = functools.partial(_encode_chunk, self.kind, self.model, tokenizer)
        with layout_warnings.kept() as warnings, closing(_map_in_order(encode, self._chunks(files, on_read))) as chunks:
            for chunk in chunks:
                ends.append(tokens.size + np.cumsum(chunk.sizes))
                tokens.append(chunk.values)
                content.update(digested_form(chunk.values, chunk.sizes))
                counts["rows"] += chunk.rows
                counts["ids"] += int(chunk.sizes[:, :2].sum())
                counts["unknown"] += chunk.unknown
                for place, text in chunk.remarks:
                    add_remark(remarks, text, place, 1)
        sizes = {"tokens": tokens.size, "documents": ends.size}
        return sizes | counts | {"remarks": remarks, "warnings": warnings, "digest": content.hexdigest()}

    def _chunks(self, files: Sequence[AnyPath], on_read: Callable[[int, int], None]) -> Iterator[list[Row]]:
        groups = [files] if self.reads_together(files) else [[file] for file in files]
        chunk: list[Row] = []
        size = 0
        try:
            for number, group in enumerate(groups):
                for row in self.kind.read_rows(group):
                    chunk.append(row)
                    size += len(repr(row.cells))
                    if size >= CHUNK:
                        on_read(number, size)
                        yield chunk
                        chunk, size = [], 0
        except UserError:
            yield chunk  # An earlier row's fault is reported first.
            raise
        yield chunk


def add_remark(remarks: Remarks, text: str, place: str, count: int) -> None:
    first_place, earlier = remarks.get(text, (place, 0))
    remarks[text] = first_place, earlier + count


def depends_on_order_of_names(files: Sequence[AnyPath], version: int) -> bool:
    return isinstance(files, FoundFiles) and files.in_order_of_names and _are_aligned(files, version)


def _are_aligned(files: Sequence[AnyPath], version: int) -> bool:
    return not all(is_table(file, version) for file in files)


class Appendable(Protocol):
    size: int

    def append(self, values: np.ndarray) -> None: ...


@dataclasses.dataclass
class Texts:
    """One for each example, to train a tokenizer on. Not a generator, which would keep its file open."""

    kind: TaskKind
    files: Sequence[AnyPath]

    def __iter__(self) -> Iterator[str]:
        is_empty = True
        for row in self.kind.read_rows(self.files):
            is_empty = False
            yield from self.kind.texts(row)
        if is_empty:
            raise no_rows(self.files)


def train_on_texts(name: str, tasks: Sequence[Texts]) -> Tokenizer:
    with layout_warnings.kept():  # They come with the examples.
        return train_tokenizer(name, tasks)


class _Chunk(NamedTuple):
    values: np.ndarray
    sizes: np.ndarray
    rows: int
    unknown: int
    remarks: Sequence[Remark]


def _encode_chunk(kind: TaskKind, model: ModelKind, tokenizer: Tokenizer, rows: list[Row]) -> _Chunk:
    examples, remarks = kind.encode(rows, tokenizer, model == "encoder-decoder", model == "prefix-lm")
    unknown = 0
    if tokenizer.unk_id is not None:
        unknown = sum((example.input + example.target).count(tokenizer.unk_id) for example in examples)
    return _Chunk(*to_parts(examples, dtype_of(tokenizer)), len(rows), unknown, remarks)


def _map_in_order(encode: Callable[[list[Row]], _Chunk], chunks: Iterable[list[Row]]) -> Generator[_Chunk, None, None]:
    """The first few in this process, and any others on every core."""
    remaining = filter(None, chunks)
    yield from map(encode, itertools.islice(remaining, CHUNKS_WITHOUT_WORKERS))
    next_chunk = next(remaining, None)
    if next_chunk is None:
        return
    with closing(Workers(encode, WORKERS)) as workers:
        pending: deque[Future[_Chunk]] = deque([workers.submit(next_chunk)])
        while pending:
            try:
                pending.extend(map(workers.submit, itertools.islice(remaining, 2 * WORKERS - len(pending))))
            except UserError:
                for earlier in pending:
                    earlier.result()
                raise
            yield pending.popleft().result()
