import json
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from llm_jax.analysis import plots
from llm_jax.analysis.curves import choose_metrics, read_curves
from llm_jax.runs.run import Run

ROWS = [
    {"step": 1, "loss": 7.0},
    {"step": 10, "loss": 5.0, "eval_loss": 5.5},
    {"step": 20, "loss": 4.0, "eval_loss": 4.25},
    {"step": 30, "loss": 3.0, "eval_loss": 4.5},
]


def make_run(folder, rows=ROWS, tokenizer="a", batch_size=4):
    folder.mkdir(parents=True)
    config = {"model": {}, "objective": {"name": "causal_lm"}, "batch_size": batch_size, "length": 8}
    Run(folder).write(config | {"fingerprints": {"tokenizer": tokenizer}}, None)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_command_draws_and_compares(command, tmp_path):
    runs = make_run(tmp_path / "a" / "run"), make_run(tmp_path / "b" / "run", ROWS[:1])
    status, out, err = command("plot", *runs, "--out", tmp_path / "new" / "loss.png")
    assert status == 0 and "Warning" not in err
    assert [line.split() for line in out.splitlines()[1:]] == [
        ["a/run", "30", "3.000", "4.500", "4.250", "at", "20"],
        ["b/run", "1", "7.000", "-", "-"],
    ]
    assert (tmp_path / "new" / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("by_tokens", "scales"), [(False, (1, 1)), (True, (32, 64))])
def test_figure_holds_the_logged_points(tmp_path, by_tokens, scales):
    runs = [read_curves(make_run(tmp_path / str(size), batch_size=size)) for size in (4, 8)]
    lines = [line.get_xydata() for line in plots.draw(runs, ["loss"], plots.Scales(by_tokens)).axes[0].lines]
    for training, held_out, scale in zip(lines[::2], lines[1::2], scales, strict=True):
        assert training.tolist() == [[scale, 7], [10 * scale, 5], [20 * scale, 4], [30 * scale, 3]]
        assert held_out.tolist() == [[10 * scale, 5.5], [20 * scale, 4.25], [30 * scale, 4.5]]


SCORED = [
    {"step": 10, "loss": 5.0, "learning_rate": 0.1, "stsb/pearson": None, "cola/score": 0.0, "cola/matthews": 0.0},
    {"step": 20, "loss": 4.0, "learning_rate": 0.01, "stsb/pearson": 0.5, "cola/score": 30.0, "cola/matthews": 0.3},
    {"step": 30, "loss": 3.0, "learning_rate": 0.001, "stsb/pearson": 0.25, "cola/score": 20.0, "cola/matthews": 0.2},
]


def test_the_experts_loads_are_drawn_only_if_asked_for_and_a_layers_share_a_panel(command, tmp_path):
    loads = {f"expert_load/decoder/{layer}/{expert}": expert / 64 for layer in (1, 11) for expert in range(64)}
    run = make_run(tmp_path / "run", [row | loads | {"dropped_tokens/decoder/1": 0.5} for row in ROWS])
    runs = [read_curves(run)]
    assert choose_metrics(runs, []) == ["loss"]
    assert choose_metrics(runs, ["expert_load/decoder/1"]) == list(loads)[:64]
    panels = plots.draw(runs, choose_metrics(runs, ["expert_load/*"]), plots.Scales()).axes
    assert [axes.get_ylabel() for axes in panels] == ["expert_load/decoder/1", "expert_load/decoder/11"]
    assert [line.get_ydata()[0] for line in panels[1].lines] == [expert / 64 for expert in range(64)]
    out = command("plot", run, "--metric", "dropped_tokens/*", "--out", tmp_path / "dropped.svg")[1]
    assert out.splitlines()[-1].split() == ["dropped_tokens/decoder/1", "run", "0.5", "-"]


def test_scores_are_drawn_unasked(command, tmp_path):
    run = make_run(tmp_path / "run", SCORED)
    assert choose_metrics([read_curves(run)], []) == ["loss", "cola/score", "stsb/pearson"]
    out = command("plot", run, "--out", tmp_path / "scores.png")[1]
    assert [line.split() for line in out.splitlines()[-2:]] == [
        ["cola/score", "run", "20", "30", "at", "20"],
        ["stsb/pearson", "run", "0.25", "0.5", "at", "20"],
    ]


def test_any_metric_from_a_step_on_and_on_log_axes(tmp_path):
    runs = [read_curves(make_run(tmp_path / "run", SCORED), first_step=20)]
    metrics = choose_metrics(runs, ["Learning_Rate", "cola/*"])
    assert metrics == ["learning_rate", "cola/score", "cola/matthews"]
    axes = plots.draw(runs, metrics, plots.Scales(log_x=True, log_y=True)).axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[20, 0.01], [30, 0.001]]
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")


def test_a_metric_or_a_step_that_is_not_there(command, tmp_path):
    plot = ("plot", make_run(tmp_path / "run", SCORED), "--out", tmp_path / "plot.svg")
    assert "Did you mean 'stsb/pearson'" in command(*plot, "--metric", "stsb/person")[2]
    assert "ends at step 30" in command(*plot, "--from", 31)[2]
    assert "stays linear" in command(*plot, "--metric", "cola/score", "--log-y")[2]


def test_long_curve_is_averaged_not_sampled():
    points = np.stack([np.arange(1000), np.arange(1000) % 2], axis=1)
    assert plots.averaged(points).tolist() == [[step + 0.5, 0.5] for step in range(0, 1000, 2)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + '{"step": 40, "lo',
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        str.rstrip,
    ],
    ids=["being written", "saved on Windows", "no last newline"],
)
def test_other_forms_give_the_same_curves(tmp_path, change):
    metrics = make_run(tmp_path / "run") / "metrics.jsonl"
    metrics.write_bytes(change(metrics.read_text()).encode())
    assert read_curves(metrics).of("loss").tolist() == [[row["step"], row["loss"]] for row in ROWS]


def test_names_stay_text(command, tmp_path):
    runs = [make_run(tmp_path / name) for name in ("_$\\nothing$<b>", "\x1b[31m")]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        status, out, _ = command("plot", *runs, "--out", tmp_path / "loss.svg")
    assert status == 0 and "\x1b" not in out
    assert {"_$\\nothing$<b>", "\\x1b[31m"} <= set(ElementTree.parse(tmp_path / "loss.svg").getroot().itertext())


def test_warns_of_losses_on_other_scales(command, tmp_path):
    runs = [make_run(tmp_path / name, tokenizer=name) for name in "ab"]
    assert "not on one scale" in command("plot", *runs, "--out", tmp_path / "loss.pdf")[2]


@pytest.mark.parametrize(
    ("run", "out", "message"),
    [
        ("runs", "loss.png", "Did you mean runs/broken?"),
        ("nowhere", "loss.png", "not a run directory"),
        ("runs/empty", "loss.png", "no loss yet"),
        ("runs/broken", "loss.png", "Line 2 of"),
        ("runs/good", "runs/good/metrics.jsonl", ".png, .svg, .pdf"),
    ],
)
def test_mistakes(command, tmp_path, monkeypatch, run, out, message):
    monkeypatch.chdir(tmp_path)
    for name, rows in {"good": ROWS, "empty": [], "broken": [ROWS[0], {"loss": 1}]}.items():
        make_run(tmp_path / "runs" / name, rows)
    status, printed, err = command("plot", run, "--out", out)
    assert (status, printed) == (2, "") and message in err
    assert not (tmp_path / "loss.png").exists()


def test_the_summary_follows_the_runs_own_direction_and_shows_no_stale_last_value(command, tmp_path):
    errors = {10: 0.5, 20: 0.25, 30: None}
    run = make_run(
        tmp_path / "run", [{"step": n, "loss": 1.0, "eval_loss": 1.0, "my/wer": e} for n, e in errors.items()]
    )
    Run(run).write(Run(run).read_config() | {"checkpoint": {"best": "my/wer", "best_is": "lowest"}}, None)
    out = command("plot", run, "--out", tmp_path / "plot.svg")[1]
    assert out.splitlines()[-1].split() == ["my/wer", "run", "-", "0.25", "at", "20"]
