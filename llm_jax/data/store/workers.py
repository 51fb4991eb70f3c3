"""Processes that apply one function to many inputs, for work that Python's threads cannot share.

`multiprocessing` would run the user's script again in each child, or fork a process that has threads, and its workers
outlive a parent that is killed. These end when their input does.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from llm_jax.errors import RunError, UserError


def own_module(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run one of our modules with the packages that this process has."""
    return [sys.executable, "-P", "-m", name], os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


class Workers:
    """`function` is pickled once for each. A UserError or RunError that it raises comes out of the future."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function = pickle.dumps(function)
        self._started: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count, "workers")  # Each waits for one process.

    def submit(self, argument: Any) -> Future[Any]:
        return self._threads.submit(self._ask, pickle.dumps(argument))

    def _ask(self, question: bytes) -> Any:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
            question = self._function + question
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(question)
            worker.stdin.flush()
            answer = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RunError(
                f"A process that was tokenising stopped with status {worker.wait()}. Run the same command again."
            ) from None
        self._idle.put(worker)
        if isinstance(answer, UserError | RunError):
            raise answer
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        command, environment = own_module(__name__)
        one_core = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment | one_core)
        self._started.append(worker)
        return worker

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._started:
            with suppress(BrokenPipeError), worker:  # Closes its pipes, and waits for it.
                worker.kill()


def _serve(questions: IO[bytes], answers: IO[bytes]) -> None:
    function = pickle.load(questions)
    while True:
        argument = pickle.load(questions)
        try:
            answer = function(argument)
        except UserError as error:
            answer = UserError(str(error))
        except RunError as error:
            answer = RunError(str(error))
        answers.write(pickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), os.fdopen(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)  # What a library prints is no answer.
        _serve(sys.stdin.buffer, to_parent)
