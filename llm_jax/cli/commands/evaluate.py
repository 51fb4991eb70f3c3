"""`llm-jax evaluate`."""

import json
import math
from typing import Annotated

import typer

from llm_jax import storage, terminal
from llm_jax.cli import evaluation_report
from llm_jax.cli.commands.generate import Precision, mesh_settings
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_NEED_DATA = (
    *("task", "limit", "shots", "shots_from", "beams", "length"),
    *("stride", "column", "seed", "chat_template", "precision", "predictions"),
)


def evaluate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A run, RUN@STEP, RUN@best, a model's folder or a Hub id.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="A table, text, prepared data or a suite's folder. Twice for aligned text files. "
            "Without it, a run's own evaluation is repeated.",
        ),
    ] = None,
    mesh: Annotated[list[str] | None, typer.Argument(help="Such as mesh.tensor=2.", show_default=False)] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="A shipped task, a task file, chat, glue, superglue, perplexity or span_corruption. "
            "Else columns input and target."
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Score only the first N examples.")] = None,
    shots: Annotated[int, typer.Option(help="Solved examples to put before each row.")] = 0,
    shots_from: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Draw them from this file, not from the other rows.")
    ] = None,
    beams: Annotated[int, typer.Option(help="1 is greedy.")] = 1,
    length: Annotated[int | None, typer.Option(help="The most tokens that the model reads at once.")] = None,
    stride: Annotated[
        int | None, typer.Option(help="Tokens between perplexity's windows. Default: half of one.")
    ] = None,
    column: Annotated[str, typer.Option(help="The column of a table that holds plain text.")] = "text",
    seed: Annotated[int, typer.Option(help="Draws the shots, and span corruption's masks.")] = 0,
    chat_template: Annotated[
        str | None, typer.Option(help="For conversations: plain, chatml, a .jinja file or a model. Default: its own.")
    ] = None,
    precision: Precision = "auto",
    predictions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each row's prediction to this new JSON Lines file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model on a task, on a suite of tasks, or on plain text."""
    unexpected = [word for word in mesh or () if "=" not in word]
    if unexpected:
        raise UserError(f"Unexpected argument {unexpected[0]!r}. Put --data before each file, or quote the glob.")
    if not data:
        _repeat_the_runs_evaluation(context, model, mesh or [], as_json)
        return
    from llm_jax.sharding.hosts import is_leader

    wants_file = predictions is not None
    predictions_file = storage.path(predictions) if predictions and is_leader() else None
    if predictions_file:
        _check_free(predictions_file)
    from llm_jax.evaluation.evaluate import evaluate as run

    result = run(
        model,
        task,
        data,
        limit=limit,
        shots=shots,
        shots_from=shots_from,
        beams=beams,
        length=length,
        stride=stride,
        column=column,
        seed=seed,
        chat_template=chat_template,
        precision=precision,
        mesh=mesh_settings(mesh or []),
    )
    # Without labels and without a file for them, the predictions are the result.
    shows_predictions = not result.metrics and not result.tasks and not wants_file
    if as_json:
        extra = {"predictions": [row["prediction"] for row in result.predictions]} if shows_predictions else {}
        print(json.dumps(evaluation_report.as_json(result) | extra))
    elif shows_predictions:
        print(terminal.printable("\n".join(row["prediction"].replace("\n", "\\n") for row in result.predictions)))
    else:
        print(terminal.printable(evaluation_report.as_text(result)))
    if predictions_file:
        with storage.local_output(predictions_file) as local, local.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in result.predictions)


def _repeat_the_runs_evaluation(context: typer.Context, run: str, overrides: list[str], as_json: bool) -> None:
    from llm_jax.training.evaluate_run import evaluate_run

    for name in _NEED_DATA:
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            raise UserError(f"--{name.replace('_', '-')} needs --data, with the file or folder to score.")
    figures = evaluate_run(run, *overrides)
    if as_json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in figures.items()}))
        return
    width = max(map(len, figures))
    print(f"{'step':<{width}}  {figures.pop('step'):,}")
    print(terminal.printable("\n".join(f"{name:<{width}}  {value:.4f}" for name, value in figures.items())))


def _check_free(path: AnyPath) -> None:
    """Tried before the work, which may take hours."""
    try:
        storage.require_new_file(path)
    except OSError as error:
        raise UserError(f"Cannot write the predictions to {path}: {error.strerror}. Name a new file.") from None
