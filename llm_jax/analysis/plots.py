"""Draws runs' curves: a panel for each metric, and one colour a run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from llm_jax import terminal
from llm_jax.analysis.curves import Curves, names, panel_of
from llm_jax.errors import UserError
from llm_jax.runs.metrics import tokens_seen

FORMATS = (".png", ".svg", ".pdf")
_POINTS = 500  # A longer curve is averaged down to about as many.
_MARKED_POINTS = 40  # A curve with no more shows each.
_LINE_STYLES = ("-", "--", ":")
_COLORS = 10  # in matplotlib's cycle. Further runs take the next line style.
_MOST_PANELS = 48


class Scales(NamedTuple):
    by_tokens: bool = False
    log_x: bool = False
    log_y: bool = False


def averaged(points: np.ndarray) -> np.ndarray:
    if len(points) <= _POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, _POINTS)])


def draw(runs: Sequence[Curves], metrics: Sequence[str], scales: Scales) -> Figure:
    panels: dict[str, list[str]] = {}
    for metric in metrics:
        panels.setdefault(panel_of(metric), []).append(metric)
    if len(panels) > _MOST_PANELS:
        raise UserError(f"That is {len(panels)} metrics, and a figure holds {_MOST_PANELS}. Choose with --metric.")
    shows_a_loss = "loss" in metrics or "eval_loss" in metrics
    if shows_a_loss and any(curves.targets != runs[0].targets for curves in runs):
        terminal.warn("These runs differ in tokenizer or objective, so their losses are not on one scale.")
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((7, 4) if len(panels) == 1 else (4.5 * columns, 3.2 * rows), layout="constrained")
    for place, (name, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for metric in members:
            _draw_lines(axes, runs, metric, scales)
        _draw_axes(axes, runs, name if len(members) > 1 else members[0], members, scales)
    handles = [Line2D([], [], **_style(number)) for number in range(len(runs))]
    for text in figure.axes[0].legend(handles, names(runs)).get_texts():
        text.set_parse_math(False)  # A path may hold dollar signs.
    return figure


def _draw_lines(axes: Axes, runs: Sequence[Curves], metric: str, scales: Scales) -> None:
    """The loss has the held-out loss too, as dots."""
    for number, curves in enumerate(runs):
        steps, values = averaged(curves.of(metric)).T
        x = _along_x(curves, steps, scales)
        if metric != "loss":
            axes.plot(x, values, marker="." if len(steps) <= _MARKED_POINTS else "", **_style(number))
            continue
        marker = "." if len(steps) == 1 else ""  # One point makes no line.
        axes.plot(x, values, marker=marker, alpha=0.6, linewidth=1, **_style(number))
        eval_steps, eval_losses = curves.of("eval_loss").T
        axes.plot(_along_x(curves, eval_steps, scales), eval_losses, "o", color=_style(number)["color"], markersize=4)


def _draw_axes(axes: Axes, runs: Sequence[Curves], name: str, metrics: Sequence[str], scales: Scales) -> None:
    if scales.log_x:
        axes.set_xscale("log")
    if scales.log_y:
        _use_a_log_scale(axes, runs, name, metrics)
    if name == "loss" and not (scales.log_x or scales.log_y):
        _zoom_to_settled_losses(axes, runs)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("tokens" if scales.by_tokens else "step")
    label = "loss (line: training; dots: held out)" if name == "loss" else terminal.printable(name)
    axes.set_ylabel(label, parse_math=False)
    axes.grid(alpha=0.3)


def _along_x(curves: Curves, steps: np.ndarray, scales: Scales) -> np.ndarray:
    return tokens_seen(curves.config, steps) if scales.by_tokens else steps


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "linestyle": _LINE_STYLES[number // _COLORS % len(_LINE_STYLES)]}


def _use_a_log_scale(axes: Axes, runs: Sequence[Curves], name: str, metrics: Sequence[str]) -> None:
    values = np.concatenate([curves.of(metric)[:, 1] for curves in runs for metric in metrics])
    if (values <= 0).any():
        terminal.warn(f"{name} has values of 0 or less, which a logarithmic axis cannot show. Its axis stays linear.")
    else:
        axes.set_yscale("log")


def _zoom_to_settled_losses(axes: Axes, runs: Sequence[Curves]) -> None:
    """Leaves out the first thirtieth of each run, whose losses would take most of the height."""
    parts = []
    for curves in runs:
        steps, losses = averaged(curves.of("loss")).T
        parts.append(losses[steps >= steps[-1] / 30])
        parts.append(curves.of("eval_loss")[:, 1])
    settled = np.concatenate(parts)
    settled = settled[np.isfinite(settled)]
    if len(settled) == 0:
        return
    span = settled.max() - settled.min()
    if span > 0:
        axes.set_ylim(settled.min() - span / 20, settled.max() + span / 10)
