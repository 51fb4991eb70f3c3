"""A conversation, as transformers takes it: [{"role": "user", "content": "Hello"}, ...]."""

from collections.abc import Mapping, Sequence
from typing import Any

from llm_jax.errors import UserError, unknown

ROLES = ("system", "user", "assistant", "tool")

Message = Mapping[str, Any]  # `role`, `content`, and any other keys that a template reads, such as `tool_calls`
Conversation = Sequence[Message]


class ConversationError(UserError):
    """A fault of one conversation. The message does not say which, so that a reader can add its file and line."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index  # in the list that was given


def checked(conversation: Any, index: int = 0) -> list[dict[str, Any]]:
    """As a template gets it: like transformers, this drops the keys whose value is None."""
    example = '{"role": "user", "content": "Hello"}'
    if isinstance(conversation, str | bytes) or not isinstance(conversation, Sequence) or not conversation:
        message = f"A conversation should be a list of turns, such as [{example}], not {conversation!r:.60}."
        raise ConversationError(message, index)
    messages = []
    for number, turn in enumerate(conversation, 1):
        if not isinstance(turn, Mapping) or "role" not in turn:
            raise ConversationError(f"Turn {number} should be like {example}, not {turn!r:.60}.", index)
        if turn["role"] not in ROLES:
            raise ConversationError(f"Turn {number}: {unknown('role', str(turn['role'])[:60], ROLES)}", index)
        content = turn.get("content")
        only_calls_tools = content is None and turn.get("tool_calls")
        if not isinstance(content, str) and not only_calls_tools:
            raise ConversationError(f"The content of turn {number} should be a text, not {content!r:.60}.", index)
        messages.append({key: value for key, value in turn.items() if value is not None})
    return messages
