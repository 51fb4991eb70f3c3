"""A task file of the kind `chat`, which says where a row's conversation is."""

import functools
from typing import Literal, Self

import pydantic

from llm_jax.data.readers.chat import layouts
from llm_jax.data.readers.chat.messages import Message, read_messages, said_by
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.task import Task
from llm_jax.data.readers.task_text import fields, fill
from llm_jax.settings.schema import Settings

TEXT_KEYS = ("messages", "input", "target", "system")


class ChatTask(Settings):
    """With none of its keys, each row is read in whichever of the usual layouts it has."""

    kind: Literal["chat"] = "chat"
    messages: str | None = None  # The column that holds the list.
    input: str | None = None  # In place of a list: templates for one turn of the user's, and its answer.
    target: str | None = None
    system: str | None = None  # A template, for the rows that have no system turn.
    special_tokens: Literal["template", "everywhere"] = "template"  # Where their text stands for them.

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.input is None) != (self.target is None):
            raise ValueError("give `input` and `target` together: the user's turn, and the assistant's.")
        if self.messages and self.input:
            raise ValueError("give `messages`, or `input` with `target`, and not both.")
        self.columns  # noqa: B018  It checks the templates.
        return self

    @functools.cached_property
    def _one_exchange(self) -> Task | None:
        return None if self.input is None else Task.parse({"input": self.input, "target": self.target})

    @property
    def columns(self) -> list[str]:
        if self._one_exchange:
            own = self._one_exchange.columns
        else:
            own = [self.messages] if self.messages else list(layouts.COLUMNS)
        return [*own, *fields(self.system or ""), *layouts.COLUMNS_OF_ANY_LAYOUT]

    def conversation(self, row: Row) -> list[Message]:
        """It has an answer to learn."""
        layouts.refuse_tools(row)
        messages = self._turns(row)
        if not any(message.role == "assistant" for message in messages):
            raise row.error("the conversation has no assistant turn. Add an answer, or remove the row.")
        if not any(message.is_learned for message in messages):
            raise row.error("every assistant turn has the weight 0. Give one the weight 1, or remove the row.")
        messages = layouts.with_system_column(row, messages)
        if self.system is None or messages[0].role == "system":
            return messages
        (system,) = fill(self.system, lambda name: [row.text(name)])
        return [said_by("system", system), *messages]

    def _turns(self, row: Row) -> list[Message]:
        if self._one_exchange:
            example = self._one_exchange.render(row)
            return [said_by("user", example.input), said_by("assistant", example.target)]
        return read_messages(row, self.messages) if self.messages else layouts.turns_of(row)
