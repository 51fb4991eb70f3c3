"""Finds the kind of task that a name stands for."""

from llm_jax.data.readers.pairs import Pairs
from llm_jax.data.readers.suites import SUITES
from llm_jax.data.readers.task_kind import TaskKind
from llm_jax.data.readers.tasks import load_task


def load_kind(name_or_path: str | None, version: int) -> TaskKind:
    return Pairs(load_task(name_or_path, also=SUITES, version=version), version)
