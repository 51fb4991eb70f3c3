"""`llm-jax generate --chat` at a terminal."""

import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from llm_jax import terminal
from llm_jax.errors import UserError
from llm_jax.inference.dialogue import Dialogue

_PROMPT = "> "


def converse(dialogue: Dialogue, as_json: bool) -> None:
    """Until Ctrl-D. A turn that is refused leaves the conversation as it was."""
    terminal.note("Each line is a turn. Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    while True:
        try:
            question = _read_line()
            if question.strip():
                _answer(dialogue, question, as_json)
        except EOFError:
            terminal.note("")
            return
        except UnicodeDecodeError:
            terminal.error("That line is not UTF-8 text. Set the terminal to UTF-8.")
        except UserError as error:
            terminal.error(str(error))


def _read_line() -> str:
    if sys.stdout.isatty():
        import readline  # noqa: F401  # It gives `input` editing, and lines longer than the terminal's own limit.

        return input(_PROMPT)
    print(_PROMPT, end="", file=sys.stderr, flush=True)  # Standard output then holds the answers alone.
    return input()


def _answer(dialogue: Dialogue, question: str, as_json: bool) -> None:
    text = ""
    with _ctrl_c_as_a_flag() as stopped, contextlib.closing(dialogue.answer(question)) as pieces:
        for piece in pieces:
            text += piece
            if not as_json:
                print(terminal.printable(piece), end="", flush=True)
            if stopped.is_set():
                break
    print(json.dumps({"prompt": question, "text": text}) if as_json else "", flush=True)
    if stopped.is_set():
        terminal.note("Stopped.")
    elif dialogue.was_cut:
        terminal.note("The answer was cut at its limit: --max-new-tokens, or the model's length.")


@contextlib.contextmanager
def _ctrl_c_as_a_flag() -> Iterator[threading.Event]:
    """So that an answer stops between two tokens. A second Ctrl-C ends the command, as one does at the prompt."""
    pressed = threading.Event()

    def on_ctrl_c(number: int, frame: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, before)

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
