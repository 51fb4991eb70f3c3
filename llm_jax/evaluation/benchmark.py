"""A task or a suite that is read and encoded once, to score many sets of weights: those of a run as it trains."""

import dataclasses
from collections.abc import Mapping, Sequence

from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers.suites import SUITES, Suite, suite_named
from llm_jax.evaluation.arguments import tables_in
from llm_jax.evaluation.suite import combine, is_whole, whole_tasks
from llm_jax.evaluation.tasks.job import Options, Rows, RowScorer, Selection
from llm_jax.evaluation.tasks.kinds import load_scored_kind
from llm_jax.evaluation.tasks.rows import figure_prefix, read_suite_rows
from llm_jax.inference.language_model import LanguageModel
from llm_jax.models.config import ModelConfig
from llm_jax.tokenizers.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Benchmark:
    scorers: dict[str, RowScorer]
    figure_names: tuple[str, ...]  # The keys of what `run` gives: "sst2/accuracy", and a suite's "sst2/score".
    suite: Suite | None = None

    def run(self, lm: LanguageModel) -> dict[str, float]:
        """Prints nothing. The model gets batches of the same shapes at every call."""
        results = {name: scorer.run(lm, lambda share: None) for name, scorer in self.scorers.items()}
        figures: dict[str, float] = {}
        for name, result in results.items():
            figures |= {f"{name}/{figure}": value for figure, value in result.metrics.items()}
        if self.suite:
            whole = combine(self.suite, results, missing=[])
            figures |= {f"{task}/score": score for task, score in whole.scores.items()}
            figures |= {f"{self.suite.name}/{figure}": value for figure, value in whole.metrics.items()}
        return figures


def prepare_benchmark(
    task: str,
    data: Sequence[str],
    config: ModelConfig,
    tokenizer: Tokenizer,
    *,
    length: int,
    limit: int | None = None,
    reader_version: int = READER_VERSION,
) -> Benchmark:
    """Reads, checks and encodes the first `limit` examples of a task, or of each set of a suite. Needs no weights."""
    suite = suite_named(task)
    sets: Mapping[str, Rows]
    if suite:
        sets, _ = read_suite_rows(suite, data, Selection(limit))
    else:
        kind = load_scored_kind(task, also=SUITES, version=reader_version)
        sets = {figure_prefix(task): kind.read(tables_in("data", list(data)), Selection(limit), (), needs_labels=True)}
    jobs = {name: rows.job(config, tokenizer, length, Options()) for name, rows in sets.items()}
    scorers = {name: job.scorer.with_fixed_shapes() for name, job in jobs.items()}
    names = [f"{name}/{figure}" for name, scorer in scorers.items() for figure in scorer.figure_names()]
    if suite:
        names.extend(f"{member.task}/score" for member in whole_tasks(suite, sets))
        if is_whole(suite, sets):
            names.append(f"{suite.name}/score")
    return Benchmark(scorers, tuple(names), suite)
