"""The tokenizers and prepared data that `train` makes from raw files, kept until their content changes."""

import functools
import json
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_jax import storage, terminal
from llm_jax.data.readers.corpus import cache_folder, checksums, digest, stamp
from llm_jax.data.store.content import Content
from llm_jax.data.store.ownership import locked, writing_to
from llm_jax.data.store.pages import FORMAT, Damaged, read_record, write_record
from llm_jax.data.store.plan import settle_plan
from llm_jax.data.store.prepare import prepare
from llm_jax.data.store.shard_writer import name_group
from llm_jax.data.store.token_store import TokenStore, Unfinished, read_plan
from llm_jax.data.store.workers import own_module
from llm_jax.errors import RunError, UserError
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer

_WORTH_A_PROCESS = 1 << 20  # bytes of input


def cached_tokenizer(name: str, files: Sequence[AnyPath], content: Content) -> Tokenizer:
    folder_now = functools.partial(entry, "tokenizers", files, content.key, name, content.version)
    folder = folder_now()
    try:
        read_plan(folder)
    except Damaged:
        run_apart(settle_plan, out=folder, files=files, tokenizer=name, content=content)
        require_unchanged(files, folder, folder_now())
    return load_tokenizer(folder)


def cached_tokens(files: Sequence[AnyPath], tokenizer: Tokenizer, content: Content) -> Path:
    tokenizer_key = content.tokenizer_key(tokenizer)
    folder_now = functools.partial(entry, "prepared", files, content.key, tokenizer_key, content.version)
    folder = folder_now()
    try:
        TokenStore([folder], of_examples=True)
    except (Damaged, Unfinished):
        run_apart(prepare, out=folder, files=files, tokenizer=tokenizer, content=content)
        require_unchanged(files, folder, folder_now())
    return folder


def entry(kind: str, files: Sequence[AnyPath], content: str, tokenizer: str, version: int) -> Path:
    """Named after the files' bytes, and their names, which tell how they are read. The two strings are keys."""

    def folder(*of_the_files: object) -> Path:
        key = digest([FORMAT, *of_the_files, content, tokenizer])
        return cache_folder() / kind / (key if version == 1 else f"{key}-{version}")

    of_earlier_releases = folder([str(file.resolve()) for file in files], stamp(files))
    if of_earlier_releases.exists():
        return of_earlier_releases
    return folder([file.name for file in files], _remembered_checksums(files))


def remembered(path: AnyPath, work: Callable[[], Any]) -> Any:
    """What `work` gives, which JSON can hold. It is done only if `path` has no whole record of it."""
    with suppress(Damaged):
        return read_record(path)["value"]
    value = work()
    with writing_to(path.parent), locked(path.parent, path.name):
        write_record(path, {"value": value})
    return value


def _remembered_checksums(files: Sequence[AnyPath]) -> list[str]:
    """Only a file whose stamp has changed is read."""
    memo = cache_folder() / "checksums" / f"{digest([str(file.resolve()) for file in files])}.json"
    stamps = [digest([number, *each]) for number, each in enumerate(stamp(files))]
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):  # Another process may be writing it.
        known = json.loads(memo.read_bytes())
    unknown = {each: file for each, file in zip(stamps, files, strict=True) if each not in known}
    if unknown:
        known |= zip(unknown, checksums(list(unknown.values())), strict=True)
        with writing_to(memo.parent):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps({each: known[each] for each in stamps}))
    return [known[each] for each in stamps]


def require_unchanged(files: Sequence[AnyPath], folder: Path, folder_now: Path) -> None:
    if folder_now != folder:  # It would pass for the earlier content.
        storage.remove_tree(folder)
        raise UserError(f"{name_group(files)} changed while it was read. Run the same command again.")


def run_apart(work: Callable[..., object], files: Sequence[AnyPath], **arguments: object) -> None:
    """In a process of its own: `train` gives all its threads one heap, which slows a tokenizer's threads sixfold."""
    if sum(file.stat().st_size for file in files) < _WORTH_A_PROCESS:
        work(files=files, **arguments)
        return
    command, environment = own_module(__name__)
    child = subprocess.run(
        command,
        input=pickle.dumps((work, {"files": files, **arguments}, terminal.console.quiet)),
        stdout=subprocess.PIPE,
        env=environment,
        check=False,
    )
    if child.stdout:
        raise pickle.loads(child.stdout)
    if child.returncode:
        raise RunError(f"Preparing {files[0]} stopped with status {child.returncode}. Run the same command again.")


def _serve() -> None:
    work, arguments, quiet = pickle.load(sys.stdin.buffer)
    terminal.console.quiet = quiet
    try:
        work(**arguments)
    except (UserError, RunError, OSError) as error:
        kind = UserError if isinstance(error, UserError) else RunError
        pickle.dump(kind(str(error)), sys.stdout.buffer)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):  # The parent reports it.
        _serve()
