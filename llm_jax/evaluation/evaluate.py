"""`evaluate`: from a model, a task and files to figures."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from llm_jax import terminal
from llm_jax.arguments import require
from llm_jax.data.config import READER_VERSION, stored_reader_version
from llm_jax.data.readers.row import fold
from llm_jax.data.readers.suites import SUITES, suite_named
from llm_jax.errors import UserError, unknown
from llm_jax.evaluation.arguments import (
    Paths,
    files_in,
    misplaced,
    optional_number,
    path_list,
    tables_in,
    whole_number,
)
from llm_jax.evaluation.documents import PlainText
from llm_jax.evaluation.plain_text import PerplexityScorer, SpanCorruptionScorer
from llm_jax.evaluation.result import Evaluation
from llm_jax.evaluation.suite import combine
from llm_jax.evaluation.tasks.job import Job, Options, Rows, Scorer, Selection
from llm_jax.evaluation.tasks.kinds import load_scored_kind
from llm_jax.evaluation.tasks.rows import read_suite_rows
from llm_jax.evaluation.unknown_tokens import UnknownTokens
from llm_jax.inference.language_model import LanguageModel
from llm_jax.inference.loading import load_opened
from llm_jax.runs.base import run_address
from llm_jax.runs.stored_model import StoredModel, open_model
from llm_jax.sharding.hosts import is_leader

# The default lengths for plain text, unless the model is a run or takes less: T5's, and GPT-3's.
_TEXT_LENGTHS = {"span_corruption": 512, "perplexity": 2048}


def evaluate(
    model: LanguageModel | str | Path,
    task: str | Path | None,
    data: Paths,
    *,
    limit: int | None = None,
    shots: int = 0,
    shots_from: Paths | None = None,
    beams: int = 1,
    length: int | None = None,
    stride: int | None = None,
    column: str = "text",
    seed: int = 0,
    chat_template: str | Path | None = None,
    mesh: Any = None,
    precision: str = "auto",
    **unknown_options: Any,
) -> Evaluation:
    """Scores `model` on the first `limit` examples in `data`. The options are those of `llm-jax evaluate`.

    `task` is a shipped task such as "chat", a task file, "glue", "superglue", "span_corruption", "perplexity", or None
    for `input` and `target` columns.
    """
    if unknown_options:
        raise unknown("option", next(iter(unknown_options)), _option_names())
    require("model", model, LanguageModel | str | os.PathLike, "a loaded model, a folder or a Hub id")
    require("task", task, str | os.PathLike | None, "a task's name, a task file or None")
    require("column", column, str, "a column's name")
    require("chat_template", chat_template, str | os.PathLike | None, "a template's name or file, or a model")
    require("mesh", mesh, Mesh | Mapping | None, 'a mesh, or its sizes such as {"tensor": 2}')
    require("precision", precision, str, "auto, float32 or bfloat16")
    data_paths = path_list("data", data)
    shot_paths = [] if shots_from is None else path_list("shots_from", shots_from)
    limit = optional_number("limit", limit, least=1)
    shots = whole_number("shots", shots, least=0)
    beams = whole_number("beams", beams, least=1)
    length = optional_number("length", length, least=4)
    stride = optional_number("stride", stride, least=1)
    seed = whole_number("seed", seed, least=0)

    text_task = fold(str(task)) if fold(str(task)) in _TEXT_LENGTHS else None
    suite = suite_named(str(task))
    kind = None
    if not text_task and not suite:
        kind = load_scored_kind(str(task) if task else None, [*SUITES, *_TEXT_LENGTHS], _reader_version(model))
    generates = kind.generates if kind else suite is not None
    takes_shots = kind.takes_shots if kind else suite is not None
    if shots and not takes_shots:
        raise misplaced("shots", "a task with inputs and targets")
    if shot_paths and not shots:
        raise misplaced("shots-from", "--shots")
    if beams > 1 and not generates:
        raise misplaced("beams", "a task that is scored by generation")
    if chat_template is not None and not (kind and kind.uses_chat_template):
        raise misplaced("chat-template", "a task of conversations, such as --task chat")
    if stride and text_task != "perplexity":
        raise misplaced("stride", "--task perplexity")
    if column != "text" and not text_task:
        raise misplaced("column", "--task perplexity or span_corruption")
    if isinstance(model, LanguageModel) and (mesh is not None or precision != "auto"):
        raise UserError("A loaded model has its mesh and precision already. Give them to `load`.")

    # The files are read first, then the model's config and tokenizer, and its weights only once nothing is refused.
    name = str(task or "")
    selection = Selection(limit, shots, seed)
    sets: Mapping[str, Rows]
    if suite:
        sets, missing = read_suite_rows(suite, data_paths, selection, shot_paths)
    elif kind:
        files = tables_in("data", data_paths)
        shot_files = tables_in("shots_from", shot_paths) if shot_paths else []
        sets = {name: kind.read(files, selection, shot_files, needs_labels=False)}
    else:
        files = files_in("data", data_paths)
    described = model if isinstance(model, LanguageModel) else open_model(model)
    tokenizer = described.tokenizer if isinstance(described, LanguageModel) else described.tokenizer()
    length = _choose_length(described, length, text_task)
    jobs: dict[str, Job[Scorer]]
    if text_task:
        _check_architecture(text_task, described.config.encoder_decoder)
        text = PlainText(files, column, tokenizer, UnknownTokens(tokenizer))
        if text_task == "span_corruption":
            jobs = {name: Job(SpanCorruptionScorer(text, length, limit, seed), text.unknown, [])}
        else:
            jobs = {name: Job(PerplexityScorer(text, length, stride, limit), text.unknown, [])}
    else:
        options = Options(beams, None if chat_template is None else str(chat_template))
        jobs = {name: rows.job(described.config, tokenizer, length, options) for name, rows in sets.items()}
    if is_leader():
        for job in jobs.values():
            job.unknown_tokens.warn()

    lm = described if isinstance(described, LanguageModel) else load_opened(described, tokenizer, mesh, precision)
    results = {name: _run(name, job, lm) for name, job in jobs.items()}
    if not suite:
        return results[name]
    whole = combine(suite, results, missing)
    return dataclasses.replace(whole, protocol=[*whole.protocol, _precision_line(lm)], step=lm.step)


def _reader_version(model: LanguageModel | str | Path) -> int:
    """A run's own, so that it is asked with the ids that it learned from."""
    address = None if isinstance(model, LanguageModel) else run_address(os.fspath(model))
    return stored_reader_version(address.run.read_config(), str(address.run)) if address else READER_VERSION


def _run(name: str, job: Job[Scorer], lm: LanguageModel) -> Evaluation:
    with terminal.progress_bar() as bar:
        entry = bar.add_task(f"Evaluating {name}", total=1)
        result = job.scorer.run(lm, lambda share: bar.update(entry, completed=share))
    protocol = [*job.protocol, *result.protocol, *job.unknown_tokens.protocol(), _precision_line(lm)]
    return dataclasses.replace(result, protocol=protocol, unknown_tokens=job.unknown_tokens.total, step=lm.step)


def _precision_line(lm: LanguageModel) -> str:
    return f"precision: {jnp.dtype(lm.module.execution.dtype)}"


def _option_names() -> list[str]:
    parameters = inspect.signature(evaluate).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]


def _check_architecture(text_task: str | None, encoder_decoder: bool) -> None:
    if text_task == "span_corruption" and not encoder_decoder:
        raise UserError("span_corruption needs an encoder-decoder, and this model is decoder-only. Use perplexity.")
    if text_task == "perplexity" and encoder_decoder:
        raise UserError("perplexity needs a decoder-only model, and this is an encoder-decoder. Use span_corruption.")


def _choose_length(model: LanguageModel | StoredModel, length: int | None, text_task: str | None) -> int:
    max_length = model.config.max_length
    if length and length > max_length:
        raise UserError(f"--length {length:,} is more than the model's {max_length:,} tokens. Lower it.")
    if length:
        return length
    if text_task:  # A run may take longer rows than it was trained on, but does badly on them.
        return min(model.trained_length or _TEXT_LENGTHS[text_task], max_length)
    return max_length
