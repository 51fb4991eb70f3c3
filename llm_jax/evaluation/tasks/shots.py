"""GPT-3's few-shot prompts (Brown et al. 2020, section 2.4): solved examples before the row to be solved."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from llm_jax.data.readers.tasks import Example, for_decoder
from llm_jax.errors import UserError
from llm_jax.evaluation.result import Progress

Result = TypeVar("Result")


class Shots:
    """`count` examples drawn once from `pool`, so that the rows share them and their cache."""

    def __init__(self, pool: Sequence[Example] = (), count: int = 0, seed: int = 0) -> None:
        distinct = list({example.input: example for example in pool}.values())
        random.Random(seed).shuffle(distinct)
        self.count = count
        self._drawn = distinct[: count + 1]  # One is spare.

    def changed(self, change: Callable[[Example], Example]) -> "Shots":
        shots = Shots(count=self.count)
        shots._drawn = [change(example) for example in self._drawn]
        return shots

    def check_enough_for(self, rows: Sequence[Example]) -> None:
        drawn = {example.input for example in self._drawn}
        among_them = (row for row in rows if row.input in drawn)
        self.before(next(among_them, rows[0]))  # Such a row has the fewest others.

    def before(self, row: Example | None = None) -> list[Example]:
        """A row that is itself among the examples gets the spare one instead."""
        others = [example for example in self._drawn if row is None or example.input != row.input]
        chosen = others[: self.count]
        if len(chosen) < self.count:
            where = f"{row.place}: " if row and row.place else ""
            raise UserError(
                f"{where}{self.count} shots need as many different examples besides the row that is scored, but there "
                f"are {len(chosen)}. Ask for fewer, or take them from another file with --shots-from."
            )
        return chosen

    def text(self, row: Example | None = None) -> str:
        """What goes before a row's input."""
        return "".join(map(solved, self.before(row)))


def solved(example: Example) -> str:
    prompt, answer = for_decoder(example)
    return f"{prompt}{answer}\n\n"


def with_shared_prefix(
    run: Callable[..., list[Result]],
    rows: Sequence[tuple[list[int], list[int]]],
    prefix: list[int],
    progress: Progress,
) -> list[Result]:
    """Calls `run` on the rows whose context begins with `prefix`, which it computes once, and then on the rest."""
    with_prefix = []
    without_prefix = []
    for index, (context, _) in enumerate(rows):
        if len(context) > len(prefix) and context[: len(prefix)] == prefix:
            with_prefix.append(index)
        else:
            without_prefix.append(index)
    results: dict[int, Result] = {}

    def on_progress(count: int) -> None:
        progress((len(results) + count) / len(rows))

    for indices, shared in ((with_prefix, prefix), (without_prefix, [])):
        if indices:
            group = [rows[index] for index in indices]
            remainders = [(context[len(shared) :], target) for context, target in group]
            outputs = run(remainders, prefix=shared, on_progress=on_progress)
            results.update(zip(indices, outputs, strict=True))
    return [results[index] for index in range(len(rows))]
