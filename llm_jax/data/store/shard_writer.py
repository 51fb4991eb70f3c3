"""Tokenises a group of files into one shard."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llm_jax import storage, terminal
from llm_jax.data.readers.corpus import digest, stamp
from llm_jax.data.store.content import Content, OpenShard
from llm_jax.data.store.ownership import describe_inputs
from llm_jax.data.store.pages import PageWriter, write_record
from llm_jax.data.store.token_store import Shard
from llm_jax.storage import AnyPath, Claim
from llm_jax.tokenizers.tokenizer import Tokenizer


def dtype_of(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def salt_of(files: Sequence[AnyPath], content: Content, tokenizer_sha256: str) -> int:
    return int(digest([stamp(files), content.key, tokenizer_sha256])[:12], 16)


def name_group(files: Sequence[AnyPath]) -> str:
    return f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else str(files[0])


class ShardWriter:
    """For the shards of one plan. `on_read` hears of a file's number and the characters just read from it."""

    def __init__(
        self,
        out: AnyPath,
        files: Sequence[AnyPath],
        plan: dict[str, Any],
        content: Content,
        tokenizer: Tokenizer,
        on_read: Callable[[int, int], None],
    ) -> None:
        self._out = out
        self._files = files
        self._plan = plan
        self._content = content
        self._tokenizer = tokenizer
        self._on_read = on_read

    def write(self, group: range, limit: int | None, stop: int, claim: Claim) -> dict[str, Any]:
        """Returns the record. A shard that reaches `limit` tokens stands for the unread files up to `stop` too."""
        is_all = len(group) == len(self._files)  # A slice would not know whose order the files are in.
        files = self._files if is_all else self._files[group.start : group.stop]
        content = self._content
        record_path = Shard.record_path(self._out, group.start)
        record = {
            "first_file": group.start,
            "files": len(group),
            "tokenizer_sha256": self._plan["tokenizer_sha256"],
            "dtype": dtype_of(self._tokenizer),
            "salt": salt_of(files, content, self._plan["tokenizer_sha256"]),
        }

        def on_read(number: int, characters: int) -> None:
            self._on_read(group.start + number, characters)

        if limit is None or limit > 0:
            terminal.note(f"Tokenising {name_group(files)}.")
        with (
            storage.writing_whole(record_path.with_suffix(".tokens")) as tokens_file,
            storage.writing_whole(record_path.with_suffix(".ends")) as ends_file,
        ):
            tokens = PageWriter(tokens_file, record["dtype"], record["salt"])
            ends = PageWriter(ends_file, "<i8", record["salt"])
            shard = OpenShard(files, group.start, tokens, ends, limit, on_read)
            counts, files_read = content.write(shard, self._tokenizer)
            tokens.finish()
            ends.finish()
            if limit is not None and tokens.size >= limit:
                record |= {"files": stop - group.start, "files_read": files_read, "limit": limit}
                files = files[:files_read]
            if content.version > 1:
                record |= {"reader_version": content.version, "names": self._plan["names"]}
                record |= describe_inputs(files, content.key)
            claim.confirm()
            record_path.unlink(missing_ok=True)  # Only now, so that a failure above costs no earlier shard.
        claim.confirm()
        write_record(record_path, record | counts)
        return record | counts


def gives_the_same_tokens(
    record: dict[str, Any], files: Sequence[AnyPath], content: Content, tokenizer: Tokenizer
) -> bool:
    """For a shard of reader version 1, which has no digest of its inputs."""
    with Path(os.devnull).open("wb") as nowhere:
        tokens, ends = PageWriter(nowhere, "<u4", 0), PageWriter(nowhere, "<i8", 0)
        shard = OpenShard(files, record["first_file"], tokens, ends, record.get("limit"), on_read=lambda *_: None)
        counts, _ = content.write(shard, tokenizer)
    return bool(counts["digest"] == record["digest"])
