"""A cell's list of messages, in the spellings of OpenAI, transformers and ShareGPT."""

import ast
import json
from typing import Any, NamedTuple

from llm_jax.data.readers.row import Row, cells_by_name, fold
from llm_jax.errors import unknown

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_TOOL_ROLES = ("tool", "tool_call", "tool_response", "function", "function_call", "observation", "ipython")
_TOOL_KEYS = ("tool_calls", "function_call")
_READ_BY_TEMPLATES = ("name", "reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NO_VALUE: tuple[object, ...] = (None, "", "[]", [], {})
_EXPECTED = 'a list such as [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'

NO_TOOLS = "Conversations with tools are not supported. Remove the row, or write the calls and their results as text."


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    content: str
    is_learned: bool = False  # Only an assistant's is, unless its `weight` is 0.
    extras: tuple[tuple[str, str], ...] = ()  # Those of _READ_BY_TEMPLATES that it has, with their texts.

    def for_template(self) -> dict[str, str]:
        return {"role": self.role, "content": self.content, **dict(self.extras)}


def said_by(role: str, content: str) -> Message:
    return Message(role, content, is_learned=role == "assistant")


def with_folded_names(row: Row, cells: dict[str, Any]) -> Row:
    """`cells` at the row's place, without the nulls that Parquet gives a row for the fields of other rows."""
    return row._replace(cells=cells_by_name([(fold(name), cell) for name, cell in cells.items() if cell is not None]))


def is_filled(row: Row, name: str) -> bool:
    """Of a row with folded names."""
    return row.cells.get(name) not in _NO_VALUE


def read_messages(row: Row, column: str) -> list[Message]:
    cell = row.cell(column)
    items = _as_list(parse_cell(cell) if isinstance(cell, str) else cell)
    if items is None:
        raise row.error(f"{column!r} should be {_EXPECTED}, not {cell!r:.60}.")
    return [_message(with_folded_names(row, item), number) for number, item in enumerate(items, 1)]


def parse_cell(text: str) -> Any:
    """A list that was saved as text: JSON, or what Python prints, as pandas writes it. None if it is neither."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def spells_messages(text: str) -> bool:
    items = _as_list(parse_cell(text)) or []
    return bool(items) and all({"role", "from"} & set(map(fold, item)) for item in items)


def _as_list(cell: Any) -> list[dict[str, Any]] | None:
    if isinstance(cell, dict):
        cell = _transposed(cell) or [cell]
    if not isinstance(cell, list):
        return None
    are_objects = all(isinstance(item, dict) and all(isinstance(key, str) for key in item) for item in cell)
    return cell if are_objects else None


def _transposed(cell: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The datasets library stores a `Sequence` of objects as one object of lists."""
    lists = list(cell.values())
    if not all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
        return None
    return [dict(zip(cell, values, strict=True)) for values in zip(*lists, strict=True)]


def _message(item: Row, number: int) -> Message:
    spelling = fold(item.text(_key(item, number, "role", "from")))
    if spelling in _TOOL_ROLES or any(is_filled(item, key) for key in _TOOL_KEYS):
        raise item.error(f"message {number} is a tool's call or result. {NO_TOOLS}")
    if spelling not in _ROLES:
        raise item.error(f"message {number}: {unknown('role', spelling[:60], [*_SPELLINGS, 'human', 'gpt'])}")
    role = _ROLES[spelling]
    content = _content(item, number, _key(item, number, "content", "value", "text"))
    is_learned = role == "assistant" and _has_weight(item, number)
    extras = tuple((key, item.text(key)) for key in _READ_BY_TEMPLATES if isinstance(item.cells.get(key), str))
    return Message(role, content, is_learned, extras)


def _key(item: Row, number: int, *spellings: str) -> str:
    for key in spellings:
        if key in item.cells:
            return key
    found = ", ".join(f"{key!r:.60}" for key in item.cells) or "none"
    raise item.error(f"message {number} has no {spellings[0]!r}, nor {spellings[1]!r}. Its keys with a value: {found}.")


def _content(item: Row, number: int, key: str) -> str:
    """A list of parts is joined with nothing between them, as chat templates do."""
    parts = item.cells[key]
    if not isinstance(parts, list):
        return item.text(key)
    texts = []
    for cells in parts:
        part = with_folded_names(item, cells if isinstance(cells, dict) else {"text": cells})
        kind = fold(part.text("type")) if "type" in part.cells else "text"
        if kind not in _TEXT_PARTS or "text" not in part.cells:
            raise item.error(f"message {number} has a part that is not text: {cells!r:.60}. Remove it.")
        texts.append(part.text("text"))
    return "".join(texts)


def _has_weight(item: Row, number: int) -> bool:
    """OpenAI's mark of an answer that is read and not learned is a `weight` of 0."""
    weight = item.text("weight").strip().removesuffix(".0") if "weight" in item.cells else "1"
    if weight not in ("0", "1"):
        raise item.error(f"message {number} has the weight {weight!r:.60}. It should be 1, or 0 to leave it unlearned.")
    return weight == "1"
