"""Warnings about how a file was understood. They can be kept with its examples, for the starts that do not read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from llm_jax import terminal

_kept: ContextVar[list[str] | None] = ContextVar("kept", default=None)


def warn(text: str) -> None:
    texts = _kept.get()
    if texts is None:
        terminal.warn(text)
    else:
        texts.append(text)


@contextmanager
def kept() -> Iterator[list[str]]:
    """The list gets them in place of the terminal. If the block fails they are printed, since they may say why."""
    texts: list[str] = []
    earlier = _kept.set(texts)
    try:
        yield texts
    except Exception:
        for text in texts:
            terminal.warn(text)
        raise
    finally:
        _kept.reset(earlier)
