"""The tasks of `eval.tasks`, read, checked and encoded before the first step."""

import collections

from llm_jax.data.batches.suite_sources import held_out_task
from llm_jax.data.config import READER_VERSION, Source
from llm_jax.data.readers.corpus import digest
from llm_jax.data.readers.suites import suite_named
from llm_jax.errors import UserError
from llm_jax.evaluation.benchmark import Benchmark, prepare_benchmark
from llm_jax.inference.language_model import LanguageModel
from llm_jax.sharding import hosts
from llm_jax.tokenizers.tokenizer import Tokenizer
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.recipes.scored_tasks import ScoredTask
from llm_jax.training.scores.best_steps import Rows, describe_best_steps


class ScoredTasks:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, reader_version: int = READER_VERSION) -> None:
        entries = _trained_tasks(recipe) if recipe.eval.tasks == "trained" else recipe.eval.tasks
        self._benchmarks = [(entry, _prepare(entry, recipe, tokenizer, reader_version)) for entry in entries]
        self.figure_names = [
            _renamed(entry, figure) for entry, benchmark in self._benchmarks for figure in benchmark.figure_names
        ]
        repeated = [name for name, count in collections.Counter(self.figure_names).items() if count > 1]
        if repeated:
            raise UserError(f"eval.tasks would give {repeated[0]} twice. Remove one entry, or give it a `name`.")
        if not hosts.all_same(self._fingerprint()):  # They would not agree on which checkpoint is the best.
            raise UserError("The processes have different files for eval.tasks. Give every host the same.")

    def _fingerprint(self) -> str:
        scorers = [scorer for _, benchmark in self._benchmarks for scorer in benchmark.scorers.values()]
        return digest([scorer.content() for scorer in scorers])

    def describe_best_steps(self, rows: Rows) -> list[str]:
        """The paper's table of each suite, from the run's evaluations."""
        lines = []
        for _, benchmark in self._benchmarks:
            if suite := benchmark.suite:
                scored = [name.removesuffix("/score") for name in benchmark.figure_names if name.endswith("/score")]
                tasks = [task for task in scored if task != suite.name]
                lines += describe_best_steps(rows, suite.name, tasks, suite.averaged)
        return lines

    def score(self, lm: LanguageModel) -> dict[str, float]:
        figures: dict[str, float] = {}
        for entry, benchmark in self._benchmarks:
            figures |= {_renamed(entry, figure): value for figure, value in benchmark.run(lm).items()}
        return figures


def _prepare(entry: ScoredTask, recipe: Recipe, tokenizer: Tokenizer, reader_version: int) -> Benchmark:
    most = recipe.model.max_length
    if entry.length and entry.length > most:
        raise UserError(f"eval.tasks: length {entry.length:,} is more than the model's {most:,} tokens. Lower it.")
    try:
        benchmark = prepare_benchmark(
            entry.task,
            entry.data,
            recipe.model,
            tokenizer,
            length=entry.length or most,
            limit=entry.limit,
            reader_version=reader_version,
        )
    except UserError as error:
        raise UserError(f"eval.tasks: {error}") from None
    if entry.name and benchmark.suite:
        raise UserError(f"eval.tasks: the tasks of {entry.task} have their own names. Remove name: {entry.name}.")
    return benchmark


def _renamed(entry: ScoredTask, figure: str) -> str:
    return f"{entry.name}/{figure.partition('/')[2]}" if entry.name else figure


def _trained_tasks(recipe: Recipe) -> tuple[ScoredTask, ...]:
    """Each held-out source that has a task. With no `data.eval`, each suite, whose folders hold validation files."""
    data = recipe.data
    if data.eval:
        sources = [(source.task or held_out_task(data), source.path) for source in data.eval if not _is_corpus(source)]
    else:
        sources = [(source.task or data.task, source.path) for source in data.train if not _is_corpus(source)]
        sources = [(task, path) for task, path in sources if suite_named(task)]
    entries = tuple(ScoredTask(task=task, data=path) for task, path in sources if task)
    if not entries:
        raise UserError(
            "eval.tasks=trained scores a suite in data.train, or the tasks in data.eval, and this run has neither. "
            "Give data.eval and data.task, or a list such as eval.tasks='[{task: sst2, data: dev.tsv}]'."
        )
    return entries


def _is_corpus(source: Source) -> bool:
    return source.objective is not None and source.objective["name"] != "text_to_text"
