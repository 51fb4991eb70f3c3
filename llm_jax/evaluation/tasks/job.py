"""The stages of scoring any kind of task: its file, then its rows, then their ids, and only then the weights."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from llm_jax.evaluation.result import Evaluation, Progress
from llm_jax.evaluation.unknown_tokens import UnknownTokens
from llm_jax.inference.language_model import LanguageModel
from llm_jax.models.config import ModelConfig
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer


class Selection(NamedTuple):
    limit: int | None = None
    shots: int = 0
    seed: int = 0  # draws the shots


class Options(NamedTuple):
    beams: int = 1  # for a kind that `generates`
    chat_template: str | None = None  # for one that `uses_chat_template`


class Scorer(Protocol):
    def run(self, lm: LanguageModel, progress: Progress) -> Evaluation: ...


class RowScorer(Scorer, Protocol):
    """One that a run can call at each of its evaluations."""

    def figure_names(self) -> list[str]:
        """Those that `run` will give."""

    def content(self) -> object:
        """As JSON: what is scored."""

    def with_fixed_shapes(self) -> "RowScorer":
        """One that gives every model batches of the same shapes."""


AnyScorer = TypeVar("AnyScorer", bound=Scorer, covariant=True)


class Job(NamedTuple, Generic[AnyScorer]):
    """Encoded data that waits for the weights."""

    scorer: AnyScorer
    unknown_tokens: UnknownTokens
    protocol: list[str]


class Rows(Protocol):
    """Read and checked."""

    def job(self, config: ModelConfig, tokenizer: Tokenizer, length: int, options: Options) -> Job[RowScorer]: ...


class ScoredKind(Protocol):
    """A task whose file has been checked."""

    takes_shots: bool
    generates: bool
    uses_chat_template: bool

    def read(
        self, files: Sequence[AnyPath], selection: Selection, shot_files: Sequence[AnyPath], needs_labels: bool
    ) -> Rows: ...
