"""Checks what `evaluate` is given. A number is named by its flag, since the command passes its own on."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from llm_jax.arguments import require
from llm_jax.data.readers.corpus import find_files
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

Paths = str | Path | Iterable[str | Path]


def whole_number(option: str, value: Any, least: int) -> int:
    """NumPy's integers become Python's."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UserError(f"{option} should be a whole number, not {value!r:.60}.")
    if not least <= int(value) < 2**32:
        raise UserError(f"--{option} should be from {least} to {2**32 - 1:,}, not {value}.")
    return int(value)


def optional_number(option: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(option, value, least)


def misplaced(option: str, place: str) -> UserError:
    return UserError(f"--{option} goes only with {place}. Remove it.")


def path_list(name: str, paths: Any) -> list[str]:
    """From one path or any iterable of them, which is read once."""
    is_one = isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(paths, Iterable)
    listed = [paths] if is_one else list(paths)
    for path in listed:
        require(name, path, str | os.PathLike, "a file's path, or a list of paths")
    texts = [os.fsdecode(path) for path in listed]
    return sorted(texts) if isinstance(paths, Set) else texts  # A set's own order differs between processes.


def files_in(name: str, paths: list[str]) -> list[AnyPath]:
    if not paths or not all(paths):
        raise UserError(f"{name} names no file. Give a table, or plain text.")
    return find_files(paths)


def tables_in(name: str, paths: list[str]) -> list[AnyPath]:
    files = files_in(name, paths)
    prepared = [path for path in files if path.is_dir()]
    if prepared:
        raise UserError(f"{prepared[0]} is prepared text or task data, which is not scored as a task. Give the tables.")
    return files
