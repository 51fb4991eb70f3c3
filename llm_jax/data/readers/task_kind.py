"""How a kind of task gives its rows to training: as ids, whole, with its own rule for cutting them to a length."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from llm_jax.data.readers.row import Row
from llm_jax.storage import AnyPath

if TYPE_CHECKING:
    from llm_jax.tokenizers.tokenizer import Tokenizer


class EncodedExample(NamedTuple):
    """An encoder reads `input`. A decoder-only model has both sides in one row, and `input` is a prefix LM's prefix.

    Neither side is empty.
    """

    input: list[int]
    target: list[int]
    learned: list[bool] | None = None  # For each id of `target`, whether the loss covers it. None: all.
    marks: tuple[int, ...] = ()  # Numbers from 0 up that the kind keeps for its `cut`, such as where turns end.
    continues: bool = False  # It is trained on or held out together with the example before it.

    @classmethod
    def of_mask(cls, ids: Sequence[int], learned: Sequence[bool], marks: Sequence[int] = ()) -> "EncodedExample | None":
        """For a decoder-only model: the input is all before the first id that is learned. None if none is."""
        first = next((place for place in range(1, len(ids)) if learned[place]), None)  # Nothing predicts id 0.
        if first is None:
            return None
        return cls(list(ids[:first]), list(ids[first:]), list(learned[first:]), tuple(marks))


class Remark(NamedTuple):
    """Of a row. A run warns once for each text, with the first place and the number of rows."""

    place: str
    text: str  # such as "the input or the target is empty. Such rows are kept", to which ", and there are 3." is added


class EncodedRows(NamedTuple):
    examples: list[EncodedExample]
    remarks: Sequence[Remark] = ()


class Room(NamedTuple):
    length: int
    target_length: int | None  # None for a decoder-only model

    def holds(self, input_size: Any, target_size: Any) -> Any:
        """Whether an example of these sizes fits. Arrays of sizes give an array."""
        if self.target_length:
            return (input_size <= self.length) & (target_size <= self.target_length)
        return input_size + target_size <= self.length + 1  # The last id is only predicted.


class TaskKind(ABC):
    """It is pickled for the processes that call `encode`, and keeps nothing from one call to the next."""

    uses_chat_template: ClassVar[bool] = False  # Its tokenizer is given one first.
    same_for_prefix_lm: ClassVar[bool] = False  # `encode` ignores `prefix_lm`, so one preparation serves both.

    @abstractmethod
    def definition(self) -> object:
        """As JSON: all in the task that decides its examples. Stored examples are made again when this changes."""

    def template(self, tokenizer: "Tokenizer") -> object:
        """As JSON: what else `encode` takes from the tokenizer than the ids of plain text. None if nothing."""
        return None

    @abstractmethod
    def read_rows(self, paths: Sequence[AnyPath]) -> Iterator[Row]:
        """One process reads all the rows, so whatever takes time is left to `encode`."""

    @abstractmethod
    def texts(self, row: Row) -> list[str]:
        """One for each of the row's examples, to train a tokenizer on."""

    @abstractmethod
    def encode(
        self, rows: Sequence[Row], tokenizer: "Tokenizer", encoder_decoder: bool, prefix_lm: bool = False
    ) -> EncodedRows:
        """Uncut. What a row gives does not depend on the rows beside it."""

    @abstractmethod
    def cut(self, example: EncodedExample, room: Room, tokenizer: "Tokenizer") -> EncodedExample | None:
        """For an example that `room` does not hold: one that it does, or None if nothing to learn would be left."""
