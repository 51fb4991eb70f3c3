"""Finds the kind of task that a name stands for."""

import pkgutil
from collections.abc import Iterable

from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers.pairs import Pairs
from llm_jax.data.readers.row import fold
from llm_jax.data.readers.suites import SUITES
from llm_jax.data.readers.task_kind import TaskKind
from llm_jax.data.readers.tasks import find_task_file, load_task
from llm_jax.errors import UserError, unknown
from llm_jax.settings.yaml_files import read_yaml

# What a task file's `kind` can name, each with the function that reads such a file. With no `kind`, it is `Pairs`.
KINDS = {"chat": "llm_jax.data.readers.chat.kind:load_chat"}


def load_kind(name_or_path: str | None, version: int = READER_VERSION, also: Iterable[str] = SUITES) -> TaskKind:
    """`also` are other names that the caller accepts, for the message about an unknown one."""
    if name_or_path is not None:
        path = find_task_file(name_or_path, also)
        keys = read_yaml(path)
        if "kind" in keys:
            kind = fold(str(keys["kind"]))
            if kind not in KINDS:
                raise UserError(f"{path}: {unknown('kind', kind, KINDS)} A task of inputs and targets has no `kind`.")
            return pkgutil.resolve_name(KINDS[kind])(path)
    return Pairs(load_task(name_or_path, version=version), version)
