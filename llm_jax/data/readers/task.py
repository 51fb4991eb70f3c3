"""A task turns rows into (input, target) text. Training and evaluation share this one definition."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import pydantic

from llm_jax.data.readers.example import Example
from llm_jax.data.readers.forms.form import Form
from llm_jax.data.readers.forms.registry import FORMS
from llm_jax.data.readers.row import Row, fold
from llm_jax.data.readers.task_text import CLEANERS, fields, fill
from llm_jax.errors import UserError, unknown
from llm_jax.settings.schema import Settings, Size
from llm_jax.settings.yaml_files import as_python_prints

PARTS = ("input", "target", "choices")
_MOST_LABELS_LISTED = 20


class Task(Settings):
    input: tuple[str, ...] = ("{input}",)  # Templates. A row fills the first one whose columns it has.
    target: tuple[str, ...] = ("{target}",)
    choices: tuple[str, ...] = ()  # A row fills all. The target is then a choice's text, or its place counted from 0.
    labels: dict[str, str] = pydantic.Field(default_factory=dict)  # The target's text -> the word for it.
    exact_labels: bool = False  # An answer in another letter case is then no label, as in T5.
    form: str = "plain"  # One of FORMS, for rows that need more than a template.
    header: tuple[str, ...] = ()  # The columns' names, in a TSV or CSV file that has none.
    strip: bool = False  # Removes the whitespace around every cell, even a quoted one.
    clean: dict[str, str] = pydantic.Field(default_factory=dict)  # A field or one of PARTS -> one of CLEANERS.
    special_tokens: Literal["template", "everywhere", "nowhere"] = "template"  # Where their text stands for them.
    scoring: Literal["generation", "likelihood"] = "generation"
    metrics: tuple[str, ...] = ("accuracy",)  # Evaluation checks the names; training needs none.
    max_new_tokens: Size = 256

    @pydantic.field_validator("input", "target", "choices", "metrics", "labels", "header", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, about: pydantic.ValidationInfo) -> Any:
        def text(item: Any) -> Any:
            if isinstance(item, dict):
                raise ValueError('YAML reads bare braces as a group. Put the template in quotes: "{column}".')
            return str(item).lower() if isinstance(item, int | float) else item

        if about.field_name == "labels":
            if not isinstance(value, dict):
                return value
            return {text(label): text(word) for label, word in value.items()}
        listed = value if isinstance(value, list | tuple) else [value]
        items = [text(item) for item in listed if item is not None]
        if about.field_name == "metrics":
            return [fold(str(item)) for item in items]
        return items

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        for part, templates in (("input", self.input), ("target", self.target)):
            all_name_columns = all(fields(template) for template in templates)
            may_be_constant = part == "target" and self.choices  # The right choice may always be the first.
            if not templates or not (all_name_columns or may_be_constant):
                raise ValueError(f'{part}: names no column. Put a column\'s name in braces, as in "{{text}}".')
        for name, cleaner in self.clean.items():
            if name not in (*PARTS, *self.columns):
                raise unknown("field to clean", name, (*PARTS, *self.columns))
            if cleaner not in CLEANERS:
                raise unknown("clean-up", cleaner, CLEANERS)
        if self.form not in FORMS:
            raise unknown("form", self.form, FORMS)
        if self.rules.labels not in (None, len(self.words)):
            raise ValueError(f"form: {self.form} needs {self.rules.labels} labels.")
        if self.exact_labels and (self.choices or not self.labels):
            raise ValueError("exact_labels: goes only with labels, and without choices. Remove it.")
        predicts_text = self.scoring == "generation" or self.choices or self.labels
        if not predicts_text and self.metrics not in ((), ("accuracy",)):
            raise ValueError("metrics: scoring by likelihood gives only accuracy, unless there are choices or labels.")
        return self

    @property
    def rules(self) -> Form:
        return FORMS[self.form]

    @property
    def columns(self) -> list[str]:
        templates = (*self.input, *self.target, *self.choices)
        named = [name for template in templates for name in fields(template)]
        return list(dict.fromkeys((*named, *self.rules.columns)))

    @functools.cached_property
    def words(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.labels.values()))

    @functools.cached_property
    def _words_by_spelling(self) -> dict[str, str]:
        """A file may hold the labels or the words themselves, as the Hub's and GLUE's copies of RTE do."""
        accepted = [*self.labels.items(), *((word, word) for word in self.words)]
        words: dict[str, str] = {}
        for known, word in accepted:
            words.setdefault(fold(known), word)
        return words

    @functools.cached_property
    def _words_by_number(self) -> dict[str, str]:
        """A column of numbers holds the label `+1` as 1."""
        words: dict[str, str] = {}
        for known, word in self._words_by_spelling.items():
            words.setdefault(as_python_prints(known), word)
        return words

    def render(self, row: Row, labelled: bool = True) -> Example:
        """`row` is one that the form has given. Unless it is `labelled`, its target is not read."""
        prompt = _first_template_for(row, self.input)
        answer = _first_template_for(row, self.target) if labelled else ""
        try:
            inputs = self._fill("input", prompt, row)
            targets = [self._word(text) for text in self._fill("target", answer, row)] if labelled else [""]
            choices = tuple(text for template in self.choices for text in self._fill("choices", template, row))
            if len(inputs) != 1:
                raise ValueError(f"a column in {prompt!r} is a list. Pick an item of it, as in {{column.0}}.")
            if not targets:
                raise ValueError(f"{answer} is an empty list. Give the row an answer, or remove it.")
            if self.choices and len(choices) < 2:
                raise ValueError(
                    f"there should be two or more choices, not {len(choices)}. A list needs JSON or Parquet."
                )
            if choices and labelled:
                targets = [_choose(text, choices, by_place=bool(self.labels)) for text in targets]
        except UserError:
            raise
        except ValueError as error:
            raise row.error(str(error)) from None
        example = Example(
            inputs[0],
            targets[0],
            alternatives=tuple(targets[1:]),
            choices=choices or self.words,
            template=prompt,
            place=row.place,
            stripped=self.strip,
            labelled=labelled,
        )
        return self.rules.annotate(example, row)

    def for_training(self, examples: Sequence[Example]) -> list[Example]:
        """What a model learns from them: an input and one target."""
        return [taught for example in examples for taught in self.rules.for_training(example)]

    def _fill(self, part: str, template: str, row: Row) -> list[str]:
        def values(name: str) -> list[str]:
            texts = [text.strip() if self.strip else text for text in row.texts(name)]
            return texts if name in PARTS else self._cleaned(name, texts)

        return self._cleaned(part, fill(template, values))

    def _cleaned(self, name: str, texts: list[str]) -> list[str]:
        if name not in self.clean:
            return texts
        cleaner = CLEANERS[self.clean[name]]
        return [cleaner(text) for text in texts]

    def _word(self, label: str) -> str:
        if not self.labels:
            return label
        spellings = (fold(label), label.strip().removesuffix(".0"))  # pandas writes 1 as 1.0 in a column with gaps.
        for words in (self._words_by_spelling, self._words_by_number):
            for spelling in spellings:
                if spelling in words:
                    return words[spelling]
        known = list(dict.fromkeys((*self.labels, *self.words)))
        listed = ", ".join(known[:_MOST_LABELS_LISTED])
        if len(known) > _MOST_LABELS_LISTED:
            listed += f" and {len(known) - _MOST_LABELS_LISTED:,} more"
        message = f"the label {label!r:.60} is not one of the task's: {listed}."
        if label.strip() == "-1":
            message += " A test split has -1 where its labels are withheld: use the validation split."
        raise ValueError(message)


def _first_template_for(row: Row, templates: Sequence[str]) -> str:
    """The first whose columns the row has."""
    lacking = []
    for template in templates:
        missing = [name for name in fields(template) if not row.has(name)]
        if not missing:
            return template
        lacking.append(" with ".join(repr(name) for name in dict.fromkeys(missing)))
    error = row.missing(", nor ".join(lacking))
    if row.has("messages") or row.has("conversations"):
        raise UserError(f"{error} For conversations, the task is chat.")
    raise error


def _choose(answer: str, choices: tuple[str, ...], by_place: bool) -> str:
    """The choice that `answer` gives, by its text or by its place."""
    named = [choice for choice in choices if choice == answer]
    if not named:
        named = [choice for choice in choices if fold(choice) == fold(answer)]
    as_place = answer if named else answer.strip()
    placed = [choice for place, choice in enumerate(choices) if str(place) == as_place]
    if placed and by_place:
        return placed[0]
    if named and placed and named[0] != placed[0]:
        raise ValueError(
            f"the answer {answer!r} is one choice's text and another's place. "
            "If it is a place, say so in the task: `labels: {0: 0, 1: 1, ...}`."
        )
    if not named and not placed:
        raise ValueError(f"the answer {answer!r:.60} is neither a choice nor a place from 0 to {len(choices) - 1}.")
    return named[0] if named else placed[0]
