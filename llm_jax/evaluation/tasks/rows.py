"""Reads the rows to score, and their shots: those of a task, or of each validation set of a suite."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from llm_jax import terminal
from llm_jax.data.readers.example import Example
from llm_jax.data.readers.pairs import Pairs
from llm_jax.data.readers.row import fold
from llm_jax.data.readers.spelled_tokens import SpelledTokens
from llm_jax.data.readers.suites import Suite, SuiteFolder
from llm_jax.data.readers.task import Task
from llm_jax.data.readers.tasks import first_examples, load_task, read_examples, shipped_tasks
from llm_jax.errors import UserError
from llm_jax.evaluation.metrics import check_metrics, check_targets
from llm_jax.evaluation.tasks.job import Job, Options, Selection
from llm_jax.evaluation.tasks.prompts import PromptEncoder
from llm_jax.evaluation.tasks.scorer import TaskScorer
from llm_jax.evaluation.tasks.shots import Shots
from llm_jax.models.config import ModelConfig
from llm_jax.sharding.hosts import is_leader
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer


class ScoredPairs:
    takes_shots = True
    uses_chat_template = False

    def __init__(self, pairs: Pairs, name: str) -> None:
        check_metrics(pairs.task, name)
        self._task = pairs.task
        self.generates = pairs.task.scoring == "generation"

    def read(
        self, files: Sequence[AnyPath], selection: Selection, shot_files: Sequence[AnyPath], needs_labels: bool
    ) -> "TaskRows":
        return read_task_rows(self._task, files, selection, shot_files, needs_labels)


class TaskRows(NamedTuple):
    task: Task
    examples: list[Example]
    shots: Shots
    protocol: list[str]
    read_as: Callable[[Task], "TaskRows"]  # The same rows, through other templates.

    def job(self, config: ModelConfig, tokenizer: Tokenizer, length: int, options: Options) -> Job[TaskScorer]:
        spelled = SpelledTokens(self.task, tokenizer)
        if spelled.ids:
            return self._job_with_special_tokens(spelled, config, tokenizer, length, options.beams)
        encoder = PromptEncoder(config, tokenizer, self.shots, length)
        scorer = TaskScorer.prepare(self.task, self.examples, encoder, options.beams)
        return Job(scorer, encoder.count_unknown(self.examples), self.protocol)

    def _job_with_special_tokens(
        self, spelled: SpelledTokens, config: ModelConfig, tokenizer: Tokenizer, length: int, beams: int
    ) -> Job[TaskScorer]:
        """The model reads the marked texts. The metrics get targets as it can write them, without those tokens."""
        rows = self if spelled.task is self.task else self.read_as(spelled.task)
        marked = [spelled.mark_cells(example) for example in rows.examples]
        encoder = PromptEncoder(config, tokenizer, rows.shots.changed(spelled.mark_cells), length)
        scorer = TaskScorer.prepare(self.task, marked, encoder, beams)
        as_decoded = [spelled.removed_from(example) for example in marked]
        examples = self.examples
        if self.task.scoring == "generation":
            pairs = zip(as_decoded, self.examples, strict=True)
            examples = [dataclasses.replace(decoded, input=plain.input) for decoded, plain in pairs]
        where = "its templates and cells" if self.task.special_tokens == "everywhere" else "its templates"
        protocol = [*self.protocol, f"special tokens: those that the task spells in {where} are tokens"]
        return Job(dataclasses.replace(scorer, examples=examples), encoder.count_unknown(as_decoded), protocol)


def figure_prefix(task: str) -> str:
    """A shipped task's name, or a task file's stem."""
    return fold(task) if fold(task) in shipped_tasks() else Path(task).stem


def read_task_rows(
    task: Task,
    files: Sequence[AnyPath],
    selection: Selection,
    shot_files: Sequence[AnyPath] = (),
    needs_labels: bool = True,
) -> TaskRows:
    # The shots come from the whole file, so that `limit` does not change them.
    shots_come_from_data = selection.shots > 0 and not shot_files
    scores_the_target = task.scoring == "likelihood" and not task.choices and not task.labels
    limit = None if shots_come_from_data else selection.limit
    examples = read_examples(task, files, limit, needs_labels=needs_labels or scores_the_target)
    if shots_come_from_data and not examples[0].labelled:
        raise UserError(f"{files[0]} has no labels, so it gives no shots. Name a labelled file with --shots-from.")
    pool = read_examples(task, shot_files) if shot_files else examples
    shots = Shots(task.for_training(pool) if selection.shots else (), selection.shots, selection.seed)
    examples = first_examples(examples, selection.limit)
    shots.check_enough_for(examples)
    if examples[0].labelled:
        check_targets(task, examples)
    return TaskRows(
        task,
        examples,
        shots,
        _describe_prompts(examples, selection, shot_files),
        read_as=lambda other: read_task_rows(other, files, selection, shot_files, needs_labels),
    )


def read_suite_rows(
    suite: Suite, paths: Sequence[str], selection: Selection, shot_paths: Sequence[str] = ()
) -> tuple[dict[str, TaskRows], list[str]]:
    """Each validation set by its name, and what is missing. The shots of `shot_paths` are from its training sets."""
    folder = SuiteFolder(suite, paths)
    found = folder.validation_sets()
    shot_files = {}
    if shot_paths:
        shot_files = {part.task: part.files for part in SuiteFolder(suite, shot_paths).training_sets().sets}
    rows = {
        part.name: read_task_rows(load_task(part.task), part.files, selection, shot_files.get(part.task, ()))
        for part in found.sets
    }
    if found.missing and is_leader():
        terminal.warn(f"{folder.path} lacks {', '.join(found.missing)}. The rest of {suite.name} is scored.")
    return rows, found.missing


def _describe_prompts(examples: Sequence[Example], selection: Selection, shot_files: Sequence[AnyPath]) -> list[str]:
    templates = dict.fromkeys(example.template for example in examples)
    shots_line = f"shots: {selection.shots}"
    if selection.shots:
        source = ", ".join(map(str, shot_files)) or "the data itself"
        shots_line += f", drawn with seed {selection.seed} from {source}; no row is among its own"
    return [*(f"prompt: {template!r}" for template in templates), shots_line]
