"""Renders a chat template, with limits on time and size, in the process that runs sandbox.py."""

import atexit
import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llm_jax.errors import RunError, UserError
from llm_jax.tokenizers.chat.messages import Conversation

MAX_SECONDS = 5.0  # of processor time for one conversation, so a busy machine does not trip it
MAX_MEMORY = 1 << 30
MAX_CHARACTERS = 1 << 20  # that a template may write, and MAX_GROWTH more for each one of the conversation
MAX_GROWTH = 8

_REMEDY = "Mend it, or name another template."


class Job(NamedTuple):
    messages: Conversation
    generation_prompt: bool


class Rejection(NamedTuple):
    """The template does not take these turns, though it may take others."""

    reason: str


class Template(NamedTuple):
    source: str
    variables: Mapping[str, str]  # such as eos_token
    date: str | None = None  # in place of today's

    def render(self, jobs: Sequence[Job]) -> list[str | Rejection]:
        request = {
            "template": self.source,
            "variables": self.variables,
            "now": self.date or datetime.datetime.now().isoformat(),
            "conversations": jobs,
            "seconds": MAX_SECONDS,
            "memory": MAX_MEMORY,
            "characters": MAX_CHARACTERS,
            "growth": MAX_GROWTH,
        }
        return _sandbox.ask(request, len(jobs)) if jobs else []


class _Sandbox:
    """One process serves all threads. It starts when it is first needed, and again after a fault."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        self._errors: Any = None

    def ask(self, request: dict[str, Any], answers: int) -> list[str | Rejection]:
        line = json.dumps(request, default=str).encode() + b"\n"
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                with contextlib.suppress(BrokenPipeError):  # Reading then says why.
                    self._process.stdin.write(line)
                    self._process.stdin.flush()
                return [self._read_answer() for _ in range(answers)]
            except BaseException:  # Also Ctrl-C: the answers that are left would be taken for the next request's.
                self.stop()
                raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), self._errors, process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py")), str(MAX_MEMORY)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  A pipe could fill up, and the process would wait.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # out of Ctrl-C's reach
        )

    def _read_answer(self) -> str | Rejection:
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise self._why_it_ended()
        outcome, text = json.loads(line)
        if outcome == "broken":
            raise UserError(f"The chat template {text.rstrip('.')}. {_REMEDY}")
        return text if outcome == "text" else Rejection(f"The chat template {text.rstrip('.')}.")

    def _why_it_ended(self) -> Exception:
        status = self._process.wait()
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if status == -signal.SIGPROF:
            return UserError(f"The chat template runs for longer than the limit of {MAX_SECONDS:g} s. {_REMEDY}")
        if last_words == "MemoryError":
            return UserError(f"These conversations need more than {MAX_MEMORY >> 20:,} MiB to render. Shorten them.")
        return RunError(f"The process that renders the chat template ended with status {status}. {last_words:.300}")


_sandbox = _Sandbox()
atexit.register(_sandbox.stop)
os.register_at_fork(after_in_child=_sandbox.forget)
