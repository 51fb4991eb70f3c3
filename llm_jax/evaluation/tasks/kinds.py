"""How each kind of task is scored."""

import pkgutil
from collections.abc import Iterable

from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers.kinds import load_kind
from llm_jax.evaluation.tasks.job import ScoredKind

# By the class of the kind. Each is made from the kind and the task's name.
_SCORED_KINDS = {
    "Pairs": "llm_jax.evaluation.tasks.rows:ScoredPairs",
    "Chat": "llm_jax.evaluation.tasks.conversations:ScoredChat",
}


def load_scored_kind(task: str | None, also: Iterable[str], version: int = READER_VERSION) -> ScoredKind:
    """`also` are other names that the caller accepts, for the message about an unknown one.

    `version` is a run's reader version. It decides only whether the special tokens that the task spells are tokens.
    """
    kind = load_kind(task, max(version, 2), also)  # Version 1 differs from 2 in other rules alone.
    return pkgutil.resolve_name(_SCORED_KINDS[type(kind).__name__])(kind, str(task))
