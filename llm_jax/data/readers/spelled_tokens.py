"""The special tokens that a task spells. Each is marked before the cells go in, so that a cell's own stay text."""

import dataclasses
from collections.abc import Callable

from llm_jax.data.readers.example import Example
from llm_jax.data.readers.task import PARTS, Task
from llm_jax.tokenizers.special_tokens import alias, any_of
from llm_jax.tokenizers.tokenizer import Tokenizer


class SpelledTokens:
    """An example with marks is rendered by `task`, and then goes through `mark_cells`. `encode_pairs` knows them."""

    def __init__(self, task: Task, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.ids = _spelled_ids(task, tokenizer)  # by their texts; empty for most tasks
        self._marks = any_of([alias(number) for number in self.ids.values()])
        self.task = task
        if self.ids and task.special_tokens == "template":
            marked = {part: tuple(map(tokenizer.mark_special_tokens, getattr(task, part))) for part in PARTS}
            self.task = task.model_copy(update=marked)

    def mark_cells(self, example: Example) -> Example:
        if self.task.special_tokens != "everywhere":
            return example
        return _with_texts(example, self._tokenizer.mark_special_tokens)

    def removed_from(self, marked: Example) -> Example:
        """Its texts as decoding gives them, which leaves special tokens out."""
        return _with_texts(marked, lambda text: self._marks.sub("", text))


def _spelled_ids(task: Task, tokenizer: Tokenizer) -> dict[str, int]:
    if task.special_tokens == "nowhere":
        return {}
    if task.special_tokens == "everywhere":
        return tokenizer.special_ids
    templates = [template for part in PARTS for template in getattr(task, part)]
    spelled = [name for template in templates for name in tokenizer.special_spelling.findall(template)]
    return {name: tokenizer.special_ids[name] for name in spelled}


def _with_texts(example: Example, change: Callable[[str], str]) -> Example:
    return dataclasses.replace(
        example,
        input=change(example.input),
        target=change(example.target),
        alternatives=tuple(map(change, example.alternatives)),
        choices=tuple(map(change, example.choices)),
    )
