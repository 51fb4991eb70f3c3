"""What prepared data holds: a corpus's documents or a task's examples. The rest of preparing is the same for both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llm_jax.data.store.pages import PageWriter
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer


class OpenShard(NamedTuple):
    """One that is being written."""

    files: Sequence[AnyPath]
    first_file: int  # its number among all
    tokens: PageWriter
    ends: PageWriter
    limit: int | None  # on its tokens
    on_read: Callable[[int, int], None]  # hears of a file's place in `files`, and the characters just read from it


class Content(ABC):
    version: int  # of the readers
    decided_by: str  # For a message: what else than files and tokenizer has to be the same.
    other_tokenizer = "another tokenizer"  # For a message: one with another `tokenizer_key`.

    @property
    @abstractmethod
    def key(self) -> str:
        """Changes with all that decides the ids, other than the files, the tokenizer and the version."""

    @abstractmethod
    def plan_keys(self) -> dict[str, Any]:
        """What the plan says of it."""

    def plan_labels(self) -> dict[str, Any]:
        """What the plan has only for messages. It may differ between two parts."""
        return {}

    def tokenizer_key(self, tokenizer: Tokenizer) -> str:
        """Equal for tokenizers that give it the same ids."""
        return tokenizer.fingerprint

    def fit_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """One that has just been trained or loaded, as a run would have it."""
        return tokenizer

    def reads_together(self, files: Sequence[AnyPath]) -> bool:
        """Whether the files have to be in one shard."""
        return False

    @abstractmethod
    def train_tokenizer(self, name: str, files: Sequence[AnyPath]) -> Tokenizer:
        """`name` is such as bpe:8192."""

    @abstractmethod
    def write(self, shard: OpenShard, tokenizer: Tokenizer) -> tuple[dict[str, Any], int]:
        """Returns the counts and the digest for the shard's record, and how many files were reached."""
