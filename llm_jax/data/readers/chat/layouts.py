"""The columns in which a row may hold its conversation."""

from llm_jax.data.readers.chat.messages import (
    NO_TOOLS,
    Message,
    is_filled,
    parse_cell,
    read_messages,
    said_by,
    spells_messages,
    with_folded_names,
)
from llm_jax.data.readers.row import Row
from llm_jax.data.readers.text_files import format_suffix

_LISTS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
_CONTEXTS = ("input", "context")  # Alpaca's name, and Dolly's.
_SYSTEMS = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")

COLUMNS = (*_LISTS, "prompt", "instruction", *_CONTEXTS, *_ANSWERS, "history")
COLUMNS_OF_ANY_LAYOUT = (*_SYSTEMS, *_TOOLS)


def turns_of(row: Row) -> list[Message]:
    """Each row chooses for itself, so a file may be several data sets joined."""
    filled = with_folded_names(row, row.cells)
    lists = [name for name in _LISTS if is_filled(filled, name)]
    if lists:
        return read_messages(filled, lists[0])
    answer = _best_of(filled, *_ANSWERS)
    question = _best_of(filled, "instruction", "prompt")
    if answer and question == "instruction":
        return [*_history(filled), said_by("user", _instruction(filled)), said_by("assistant", filled.text(answer))]
    if answer and question:
        return [*_history(filled), *_side(filled, question, "user"), *_side(filled, answer, "assistant")]
    if question or _best_of(filled, *_LISTS):
        return []  # It has no answer, for which the caller refuses it.
    if "role" in filled.cells or "from" in filled.cells:
        raise row.error('the row is a single message. Make each row a whole conversation: {"messages": [...]}.')
    raise row.missing(
        "'messages', nor 'conversations', nor 'instruction' with 'output', nor 'prompt' with 'completion', "
        "that has a value"
    )


def with_system_column(row: Row, messages: list[Message]) -> list[Message]:
    filled = with_folded_names(row, row.cells)
    columns = [name for name in _SYSTEMS if is_filled(filled, name)]
    if not columns:
        return messages
    system = said_by("system", filled.text(columns[0]))
    if messages[0].role != "system":
        return [system, *messages]
    if messages[0].content != system.content:
        raise row.error(f"the column {columns[0]!r} and the first message are two different system turns. Keep one.")
    return messages


def refuse_tools(row: Row) -> None:
    filled = with_folded_names(row, row.cells)
    for name in _TOOLS:
        if is_filled(filled, name):
            raise row.error(f"the row has {name!r}. {NO_TOOLS}")


def _best_of(row: Row, *names: str) -> str | None:
    """The first that is not empty or, failing that, the first that is there. CSV has an empty cell for a null."""
    present = [name for name in names if name in row.cells]
    filled = [name for name in present if row.cells[name] != ""]
    return next(iter(filled or present), None)


def _instruction(row: Row) -> str:
    texts = [row.text(name) for name in ("instruction", _best_of(row, *_CONTEXTS)) if name]
    return "\n\n".join(text for text in texts if text)


def _side(row: Row, column: str, role: str) -> list[Message]:
    """A text is one turn of `role`. Only CSV and TSV have to spell a list as text."""
    cell = row.cells[column]
    is_spelled_out = isinstance(cell, str) and format_suffix(row.path) in (".csv", ".tsv") and spells_messages(cell)
    if isinstance(cell, list | dict) or is_spelled_out:
        return read_messages(row, column)
    return [said_by(role, row.text(column))]


def _history(row: Row) -> list[Message]:
    """LLaMA-Factory's earlier turns."""
    if not is_filled(row, "history"):
        return []
    cell = row.cells["history"]
    pairs = parse_cell(cell) if isinstance(cell, str) else cell
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise row.error(f"'history' should be a list of [question, answer] pairs, not {cell!r:.60}.")
    messages = []
    for pair in pairs:
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append(said_by(role, row.with_cells({"history": text}).text("history")))
    return messages
