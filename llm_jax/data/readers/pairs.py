"""The usual kind of task, whose examples are an input and a target."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from llm_jax.data.readers.example import Example
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.spelled_tokens import SpelledTokens
from llm_jax.data.readers.task import Task
from llm_jax.data.readers.task_kind import EncodedExample, EncodedRows, Remark, Room, TaskKind
from llm_jax.data.readers.tasks import encode_pairs, for_decoder, read_task_files, with_eos
from llm_jax.storage import AnyPath

if TYPE_CHECKING:
    from llm_jax.tokenizers.tokenizer import Tokenizer

_ONLY_FOR_SCORING = {"exact_labels", "scoring", "metrics", "max_new_tokens"}
_EMPTY = "the input or the target is empty. Such rows are kept"


class Pairs(TaskKind):
    same_for_prefix_lm = True

    def __init__(self, task: Task, version: int) -> None:
        self.task = task
        self._version = version

    def definition(self) -> object:
        return self.task.model_dump(mode="json", exclude=_ONLY_FOR_SCORING, exclude_defaults=True)

    def template(self, tokenizer: "Tokenizer") -> object:
        spelled = SpelledTokens(self.task, tokenizer).ids
        if not spelled:
            return None
        # These decide what becomes of the spaces beside a special token.
        strips = [(tokenizer.specials[number].lstrip, tokenizer.specials[number].rstrip) for number in spelled.values()]
        return [spelled, strips, tokenizer.usage.prepend_scheme]

    def read_rows(self, paths: Sequence[AnyPath]) -> Iterator[Row]:
        return read_task_files(self.task, paths, self._version)

    def texts(self, row: Row) -> list[str]:
        return [f"{example.input} {example.target}" for example in self.task.for_training(_render(self.task, [row]))]

    def encode(
        self, rows: Sequence[Row], tokenizer: "Tokenizer", encoder_decoder: bool, prefix_lm: bool = False
    ) -> EncodedRows:
        rendered = _render(self.task, rows)
        remarks = [Remark(example.place, _EMPTY) for example in rendered if self._is_empty(example)]
        spelled = SpelledTokens(self.task, tokenizer)
        if spelled.ids:  # Only now, so that the message about a faulty row shows no marks.
            rendered = [spelled.mark_cells(example) for example in _render(spelled.task, rows)]
        taught = self.task.for_training(rendered)
        if encoder_decoder:
            texts = [(example.input, example.target) for example in taught]
            pairs = encode_pairs(tokenizer, texts, encoder_decoder=True)
            return EncodedRows([EncodedExample(prompt, target) for prompt, target in pairs], remarks)
        pairs = encode_pairs(tokenizer, [for_decoder(example) for example in taught], encoder_decoder=False)
        return EncodedRows([EncodedExample(prompt, with_eos(target, tokenizer)) for prompt, target in pairs], remarks)

    def cut(self, example: EncodedExample, room: Room, tokenizer: "Tokenizer") -> EncodedExample:
        prompt, target = example.input, example.target
        if room.target_length:
            return EncodedExample(_cut_before_eos(prompt, room.length), _cut_before_eos(target, room.target_length))
        # A prompt loses its start, as in evaluation. The target can claim half of the row, and then loses its end.
        size = room.length + 1
        target = target[: max(size - len(prompt), size // 2)]
        excess = len(prompt) + len(target) - size
        if excess > 0:
            prefix_length = len(tokenizer.prefix_ids)
            prompt = prompt[:prefix_length] + prompt[prefix_length + excess :]
            prompt = prompt[: size - len(target)]
        return EncodedExample(prompt, target)

    def _is_empty(self, example: Example) -> bool:
        lacks_target = not example.target.strip() and not self.task.rules.allows_empty_targets
        return lacks_target or not example.input.strip()


def _render(task: Task, rows: Sequence[Row]) -> list[Example]:
    return [task.render(inner) for row in rows for inner in task.rules.rows(row)]


def _cut_before_eos(ids: list[int], length: int) -> list[int]:
    """As in T5, a text loses its end and keeps its EOS."""
    *text, eos = ids
    return [*text[: length - 1], eos]
