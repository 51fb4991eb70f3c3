"""A corpus as the content of prepared data: the ids of its documents, end to end."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from llm_jax.data.config import CORPUS_VERSION
from llm_jax.data.readers.corpus import digest, read_documents
from llm_jax.data.store.content import Content, OpenShard
from llm_jax.data.store.encoding import Encoded, encode_files
from llm_jax.data.store.pages import PageWriter
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.tokenizers.vocabulary import train_tokenizer

MOST_EXTRA_TOKENS = 1 << 16  # past a limit, to finish the document
SAMPLE_PLACES = 128  # in the corpus, from which a tokenizer's text is read


@dataclasses.dataclass
class Documents(Content):
    column: str = "text"
    version: int = CORPUS_VERSION
    decided_by = "version or column"

    @property
    def key(self) -> str:
        return self.column

    def plan_keys(self) -> dict[str, Any]:
        return {"column": self.column}

    def train_tokenizer(self, name: str, files: Sequence[AnyPath]) -> Tokenizer:
        """Reads on from places all over the corpus, from file to file. `chars` reads all, to miss no character."""
        stride = 1 if name == "chars" else math.ceil(len(files) / SAMPLE_PLACES)
        files_at_a_place = 1 if self.version == 1 else stride
        groups = [files[start : start + files_at_a_place] for start in range(0, len(files), stride)]
        groups.sort(key=lambda group: sum(file.stat().st_size for file in group if file.is_file()))
        return train_tokenizer(name, [_Texts(group, self.column, self.version) for group in groups])

    def write(self, shard: OpenShard, tokenizer: Tokenizer) -> tuple[dict[str, Any], int]:
        with closing(encode_files(shard.files, self.column, tokenizer, self.version, shard.on_read)) as encoded:
            chunks = _up_to(shard.limit, encoded)
            return _write_documents(chunks, shard.first_file, shard.tokens, shard.ends, tokenizer.unk_id)


class _Texts:
    """Not a generator, which would keep its file open after its share has been read."""

    def __init__(self, files: Sequence[AnyPath], column: str, version: int) -> None:
        self._files = files
        self._column = column
        self._version = version

    def __iter__(self) -> Iterator[str]:
        for file in self._files:
            yield from itertools.chain.from_iterable(read_documents(file, self._column, self._version))


def _up_to(limit: int | None, encoded: Iterator[Encoded]) -> Iterator[Encoded]:
    """Stops with the document that reaches `limit` tokens, or within it if it goes on for long."""
    if limit is None:
        yield from encoded
        return
    if limit <= 0:
        return
    for chunk in encoded:
        last = np.searchsorted(chunk.ends, limit)
        end = limit + MOST_EXTRA_TOKENS
        if last < len(chunk.ends):
            end = min(end, chunk.ends[last])
        if end <= len(chunk.tokens):
            yield Encoded(chunk.file, chunk.tokens[:end], np.append(chunk.ends[:last], end))
            return
        yield chunk
        limit -= len(chunk.tokens)


def _write_documents(
    encoded: Iterable[Encoded], first: int, tokens: PageWriter, ends: PageWriter, unk_id: int | None
) -> tuple[dict[str, Any], int]:
    """Returns the counts and the digest for the shard's record, and how many files were reached."""
    unknown = 0
    digest_sum = 0
    last_end = 0
    files_read = 0
    for number, chunks in itertools.groupby(encoded, key=lambda chunk: chunk.file):
        token_hash = hashlib.sha256(str(first + number).encode())
        length_hash = hashlib.sha256()
        for chunk in chunks:
            positions = chunk.ends + tokens.size
            lengths = np.diff(positions, prepend=last_end)
            last_end += int(lengths.sum())
            ends.append(positions[lengths > 0])  # Empty documents are dropped.
            tokens.append(chunk.tokens)
            if unk_id is not None:
                unknown += int(np.count_nonzero(chunk.tokens == unk_id))
            token_hash.update(chunk.tokens)
            length_hash.update(lengths[lengths > 0])
        digest_sum += int(digest([token_hash.hexdigest(), length_hash.hexdigest()]), 16)
        files_read = number + 1
    counts = {"tokens": tokens.size, "documents": ends.size, "unknown": unknown}
    return counts | {"digest": f"{digest_sum % 2**128:032x}"}, files_read
