"""An evaluation as the command prints it."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_jax.evaluation.result import Evaluation

_WORTH_REPEATING = ("cut:", "unknown tokens:")  # Of a task's own protocol, below its suite's table.


def as_json(result: "Evaluation") -> dict[str, Any]:
    output: dict[str, Any] = {} if result.step is None else {"step": result.step}
    output |= {"examples": result.examples, "unknown_tokens": result.unknown_tokens, **result.counts}
    output |= {name: value if math.isfinite(value) else None for name, value in result.metrics.items()}
    if result.tasks:
        output["score"] = result.metrics.get("score")
        output["scores"] = result.scores
        output["missing"] = result.missing
        output["tasks"] = {name: as_json(task) for name, task in result.tasks.items()}
    return output | {"protocol": result.protocol}


def as_text(result: "Evaluation") -> str:
    if result.tasks:
        lines = _table(result)
    else:
        lines = [f"{'examples':<15} {result.examples:,}"]
        lines += [f"{name:<15} {count:,}" for name, count in result.counts.items()]
        lines += [_figure_line(name, value) for name, value in result.metrics.items()]
    if result.step is not None:  # Below the figures, since scripts read those by their line.
        lines.append(f"{'step':<15} {result.step:,}")
    lines += ["", *result.protocol]
    for name, task in result.tasks.items():
        lines += [f"{name}: {line}" for line in task.protocol if line.startswith(_WORTH_REPEATING)]
    return "\n".join(lines)


def _figure_line(name: str, value: float) -> str:
    decimals = 2 if abs(value) >= 10 else 4
    return f"{name:<15} {value:.{decimals}f}"


def _table(suite: "Evaluation") -> list[str]:
    """Every figure from 0 to 100, as in T5's paper."""
    lines = [_table_line("task", "examples", "score", "figures")]
    for name, task in suite.tasks.items():
        figures = "  ".join(f"{figure} {100 * value:.2f}" for figure, value in task.metrics.items())
        score = f"{suite.scores[name]:.2f}" if name in suite.scores else ""
        lines.append(_table_line(name, f"{task.examples:,}", score, figures))
        for joint, joint_score in suite.scores.items():  # MNLI's, below the last of its sets.
            sets = [other for other in suite.tasks if other.startswith(f"{joint}_")]
            if sets[-1:] == [name]:
                lines.append(_table_line(joint, "", f"{joint_score:.2f}", ""))
    if "score" in suite.metrics:
        lines.append(_table_line("average", "", f"{suite.metrics['score']:.2f}", ""))
    return lines


def _table_line(name: str, examples: str, score: str, figures: str) -> str:
    return f"{name:<15} {examples:>8} {score:>7}  {figures}".rstrip()
