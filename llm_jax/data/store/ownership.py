"""Whether `prepare` wrote what is in a folder, from which inputs, and which process may write there now."""

import errno
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from llm_jax import storage, terminal
from llm_jax.data.config import stored_reader_version
from llm_jax.data.readers.corpus import LOCKS, PLAN, cache_folder, checksums, digest, is_prepared, stamp
from llm_jax.data.store.pages import Damaged, read_record
from llm_jax.data.store.token_store import RECORDS_AT_ONCE, record_paths
from llm_jax.errors import RunError, UserError
from llm_jax.storage import AnyPath, Claim, Taken

_WRITTEN_BEFORE_THE_PLAN = {LOCKS, "tokenizer", "prepared.partial", f".{PLAN}.partial"}
_PAUSE = 0.25  # seconds between attempts at a lock
_QUIET_ATTEMPTS = 8


def require_ours(out: AnyPath) -> None:
    """Refuses a folder that is neither new, nor empty, nor known by a whole record to be prepared data."""
    if out.exists() and not (out.is_dir() and _is_ours(out)):
        raise UserError(f"{out} exists and is not prepared data. Choose a new or empty folder.")


def _is_ours(out: AnyPath) -> bool:
    names = {child.name for child in out.iterdir()}
    is_just_begun = LOCKS in names and names <= _WRITTEN_BEFORE_THE_PLAN
    if not names or is_just_begun:
        return True
    if not is_prepared(out) or _is_other_json(out / PLAN):
        return False
    return bool(_whole_record(out / PLAN) or shard_records(out))


def _is_other_json(path: AnyPath) -> bool:
    """Damage leaves a plan unreadable, or with most of its keys."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return not isinstance(values, dict) or not values.keys() & {"format", "tokenizer_sha256"}


def _whole_record(path: AnyPath) -> dict[str, Any] | None:
    try:
        return read_record(path)
    except Damaged:
        return None


def shard_records(out: AnyPath) -> list[dict[str, Any]]:
    """Those that are whole."""
    with ThreadPoolExecutor(RECORDS_AT_ONCE) as threads:
        return list(filter(None, threads.map(_whole_record, sorted(record_paths(out).values()))))


def reader_version_of(out: AnyPath, newest: int) -> int:
    """The version that the data in `out` was begun with, so that all its shards are read alike."""
    plan = _whole_record(out / PLAN)
    records = [plan] if plan else shard_records(out)
    return stored_reader_version(records[0], str(out)) if records else newest


def describe_inputs(files: Sequence[AnyPath], key: str) -> dict[str, str]:
    """For a shard's record. `key` is its content's."""
    return {"inputs_stamp": _inputs_stamp(files, key), "inputs_digest": _inputs_digest(files, key)}


def has_inputs(record: dict[str, Any], files: Sequence[AnyPath], key: str) -> bool:
    """Whether a shard was made from these bytes. Files that have not moved or changed are not read."""
    if record["inputs_stamp"] == _inputs_stamp(files, key):
        return True
    return bool(record["inputs_digest"] == _inputs_digest(files, key))


def _inputs_stamp(files: Sequence[AnyPath], key: str) -> str:
    return digest([[str(file.resolve()) for file in files], stamp(files), key])


def _inputs_digest(files: Sequence[AnyPath], key: str) -> str:
    return digest([checksums(files), key])


@contextmanager
def writing_to(folder: AnyPath) -> Iterator[None]:
    """Explains a full disk, and a lack of rights."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(
                f"The disk is full: cannot write to {folder} ({error.strerror}). "
                "Free some space and run the same command again; the shards that are whole will be kept."
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            remedy = "set XDG_CACHE_HOME" if cache_folder() in folder.parents else "choose another folder"
            raise UserError(f"Cannot write to {folder} ({error.strerror}). Make it writable, or {remedy}.") from None
        raise


def lock(folder: AnyPath, name: str) -> AbstractContextManager[Claim]:
    """Raises `Taken` while another process has it. That of a process that dies is freed."""
    (folder / LOCKS).mkdir(parents=True, exist_ok=True)
    if name == PLAN:  # The first write. A missing bucket would look like a claim that is always taken.
        storage.require_writable(folder / LOCKS)
        (folder / LOCKS / ".begun").write_bytes(b"")  # In a bucket the folder would go with its last claim.
    return storage.claim(folder / LOCKS / name)


def wait_for_another(folder: AnyPath, attempt: int) -> None:
    if attempt == _QUIET_ATTEMPTS:
        terminal.note(f"Waiting for another process that is preparing {folder}.")
    time.sleep(_PAUSE)


@contextmanager
def locked(folder: AnyPath, name: str) -> Iterator[Claim]:
    """Waits for the lock."""
    with ExitStack() as stack:
        for attempt in itertools.count():
            with suppress(Taken):
                claim = stack.enter_context(lock(folder, name))
                break
            wait_for_another(folder, attempt)
        yield claim
