"""What runs have logged in their metrics.jsonl, as curves."""

import collections
import fnmatch
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llm_jax import storage, terminal
from llm_jax.errors import UserError, unknown
from llm_jax.runs.metrics import is_better_low
from llm_jax.runs.run import Run
from llm_jax.storage import AnyPath

_NO_POINTS = np.empty((0, 2))
_OF_A_LAYER = re.compile(r"(.+/(?:en|de)coder/\d+)(/\d+)?")  # what a block sows, and an index if that is a vector


@dataclass(frozen=True)
class Curves:
    run: AnyPath
    points: dict[str, np.ndarray]  # by metric, [N, 2]: step and value
    config: dict[str, Any]  # the run's
    targets: tuple[object, ...]  # Losses compare only where this is equal.

    def of(self, metric: str) -> np.ndarray:
        return self.points.get(metric, _NO_POINTS)

    def is_better_low(self, metric: str) -> bool:
        kept = self.config.get("checkpoint") or {}
        is_given = kept.get("best") == metric and kept.get("best_is", "auto") != "auto"
        return kept["best_is"] == "lowest" if is_given else is_better_low(metric)


def read_curves(run: AnyPath, first_step: int = 0) -> Curves:
    """The run may be under way. It is named by its folder, or by its metrics.jsonl."""
    run = storage.path(run)
    if run == Run(run.parent).metrics_file:
        run = run.parent
    path = Run(run).metrics_file
    if not path.is_file() or not Run(run).config_file.is_file():
        runs_inside = sorted(str(file.parent) for file in run.glob(f"*/{path.name}"))
        remedy = f"Did you mean {runs_inside[0]}?" if runs_inside else "Name a run_dir of `llm-jax train`."
        raise UserError(f"{run} is not a run directory with a {path.name}. {remedy}")
    points = _read_points(path)
    if "loss" not in points:
        raise UserError(f"{run} has logged no loss yet. Try again after its first step.")
    last_step = points["loss"][-1, 0]
    if last_step < first_step:
        raise UserError(f"{run} ends at step {last_step:,.0f}, before --from {first_step:,}. Lower it.")
    config = Run(run).read_config()
    tokenizer = config.get("fingerprints", {}).get("tokenizer")
    return Curves(
        run=run,
        points={metric: pairs[pairs[:, 0] >= first_step] for metric, pairs in points.items()},
        config=config,
        targets=(tokenizer, config["objective"]["name"]),
    )


def _read_points(path: AnyPath) -> dict[str, np.ndarray]:
    points: dict[str, list[tuple[int, float]]] = collections.defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                for metric, step, value in _figures(line):
                    points[metric].append((step, value))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                if line.endswith("\n"):  # Otherwise it is still being written.
                    raise UserError(f"Line {number} of {path} is not a row of metrics. Mend or remove it.") from None
    return {metric: np.array(pairs, float) for metric, pairs in points.items()}


def _figures(line: str) -> list[tuple[str, int, float]]:
    """A score that is null has no point, and a user's own note in a row is passed over."""
    row = json.loads(line) if line.strip() else {}
    metrics = [key for key, value in row.items() if key in ("loss", "eval_loss") or isinstance(value, int | float)]
    return [(metric, int(row["step"]), float(row[metric])) for metric in metrics if metric != "step"]


def choose_metrics(runs: Sequence[Curves], patterns: Sequence[str]) -> list[str]:
    """Those that match, in the patterns' order. With none: the loss, and each task's scores."""
    logged = list(dict.fromkeys(metric for curves in runs for metric in curves.points))
    if not patterns:
        return ["loss", *(metric for metric in logged if _is_a_main_score(metric, logged))]
    chosen = []
    for pattern in patterns:
        matches = [name for name in logged if panel_of(name) == pattern or name == pattern]
        matches = matches or [name for name in logged if _matches(name, pattern)]
        if not matches:
            raise unknown("metric", pattern, logged)
        chosen += matches
    return list(dict.fromkeys(chosen))


def panel_of(metric: str) -> str:
    """The elements of a layer's vector, such as its experts' loads, share a panel."""
    sown = _OF_A_LAYER.fullmatch(metric)
    return sown[1] if sown else metric


def _matches(metric: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(metric.lower(), pattern.strip().lower())


def _is_a_main_score(metric: str, logged: list[str]) -> bool:
    """A suite's task is shown by its score alone."""
    task, _, name = metric.partition("/")
    if not name or task == "losses" or _OF_A_LAYER.fullmatch(metric):
        return False
    return name == "score" or f"{task}/score" not in logged


def names(runs: Sequence[Curves]) -> list[str]:
    """Each run's path, without the folders that all of them share."""
    paths = [Path(os.path.abspath(str(curves.run))) for curves in runs]  # noqa: PTH100  (A link keeps its own name.)
    shared = os.path.commonpath([path.parent for path in paths])
    return [terminal.printable(str(path.relative_to(shared))) for path in paths]


def summary(runs: Sequence[Curves], metrics: Sequence[str]) -> list[str]:
    """A line for each run's losses, and then one for each run and other metric."""
    rows = [("run", "step", "loss", "held out", "best held out")]
    for name, curves in zip(names(runs), runs, strict=True):
        step, loss = curves.of("loss")[-1]
        rows.append((name, f"{step:,.0f}", f"{loss:.3f}", *_last_and_best(curves, "eval_loss", ".3f")))
    others = [metric for metric in metrics if metric not in ("loss", "eval_loss")]
    if not others:
        return _columns(rows)
    other_rows = [("metric", "run", "last", "best")]
    for metric in others:
        for name, curves in zip(names(runs), runs, strict=True):
            other_rows.append((terminal.printable(metric), name, *_last_and_best(curves, metric, ".4g")))
    return [*_columns(rows), "", *_columns(other_rows)]


def _last_and_best(curves: Curves, metric: str, form: str) -> tuple[str, str]:
    steps, values = curves.of(metric).T
    if len(steps) == 0:
        return "-", "-"
    is_score = "/" in metric and not _OF_A_LAYER.fullmatch(metric)
    was_null_since = is_score and (curves.of("eval_loss")[:, 0] > steps[-1]).any()
    last = "-" if was_null_since else f"{values[-1]:{form}}"
    if metric != "eval_loss" and not is_score:  # A rate, a norm or a load has no best.
        return last, "-"
    best = values.argmin() if curves.is_better_low(metric) else values.argmax()
    return last, f"{values[best]:{form}} at {steps[best]:,.0f}"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
