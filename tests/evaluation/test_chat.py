"""The loss on conversations, against ids that are spelled out here and against the batches of training."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import llm_jax
from llm_jax.cli import evaluation_report
from llm_jax.errors import UserError
from llm_jax.evaluation.benchmark import prepare_benchmark
from tests.data.test_chat_batches import FIRST, SECOND, SHORT, TALK, row
from tests.tiny_models import mesh_of, tiny_config, tiny_model

KINDS = {"causal": ("llama", {}), "prefix": ("llama", {"prefix_lm": True}), "encoder": ("t5", {})}


@functools.cache
def model(kind="causal"):
    family, changes = KINDS[kind]
    return tiny_model(tiny_config(family, num_layers=1, **changes))


def ids(text):
    """¶ is EOS."""
    return [model().tokenizer.eos_id if letter == "¶" else model().tokenizer.encode([letter])[0][0] for letter in text]


def log_likelihood(lm, pairs):
    return sum(score.log_probs.sum() for score in lm.score_ids([(ids(given), ids(said)) for given, said in pairs]))


@pytest.fixture(autouse=True)
def talks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row(TALK))}\n{json.dumps(row(SHORT))}\n")


@pytest.mark.parametrize("kind", ["causal", "encoder", pytest.param("prefix", marks=pytest.mark.slow)])
def test_the_loss_is_that_of_each_answer_after_its_history(kind):
    closing, end = ("", "¶") if kind == "encoder" else ("¶", "")
    pairs = [
        (FIRST + end, "b c¶"),
        (f"{FIRST}b c{closing}{SECOND}{end}", "e¶"),
        (f"User:\nx\n\nAssistant:\n{end}", "y¶"),
    ]
    result = llm_jax.evaluate(model(kind), "chat", "a.jsonl")
    assert result.metrics["loss"] == pytest.approx(-log_likelihood(model(kind), pairs) / 8, abs=1e-5)
    assert [record["tokens"] for record in result.predictions] == [6, 2]
    assert evaluation_report.as_json(result)["tokens"] == 8
    assert evaluation_report.as_text(result).splitlines()[1].split() == ["tokens", "8"]


def test_packed_batches_and_a_runs_evaluation_give_the_same_loss():
    lm = model()
    loss = llm_jax.evaluate(lm, "chat", "a.jsonl").metrics["loss"]
    settings = ("data.train=a.jsonl", "data.eval=a.jsonl", "data.task=chat", "objective.name=text_to_text")
    batch = llm_jax.open_data("llama/tiny", *settings, "data.tokenizer=bytes", "batch_size=1", "length=96").batch(1)
    assert batch["segments"].max() == 2
    assert lm.loss(batch) == pytest.approx(loss, abs=1e-5)
    benchmark = prepare_benchmark("chat", ["a.jsonl"], lm.config, lm.tokenizer, length=192)
    figures = benchmark.run(lm)
    assert tuple(figures) == benchmark.figure_names
    assert figures["chat/loss"] == loss


def test_the_protocol_says_what_was_cut():
    result = llm_jax.evaluate(model(), "chat", "a.jsonl", length=30)
    assert "cut: 1 of 2 conversations, to fit 30 tokens; 1 of them have nothing left to score" in result.protocol
    assert (result.examples, result.counts) == (2, {"tokens": 2})


def test_another_template_can_be_named(tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    result = llm_jax.evaluate(model(), "chat", "a.jsonl", chat_template=tmp_path / "t.jinja")
    expected = log_likelihood(model(), [("u:x¶a:", "y¶")])
    assert result.predictions[1]["log_likelihood"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("chat", {"shots": 1}, "--shots goes only with"),
        ("chat", {"beams": 2}, "--beams goes only with"),
        ("chat", {"length": 8}, "No conversation has an answer within its first 8 tokens"),
        ("sst2", {"chat_template": "plain"}, "--chat-template goes only with"),
    ],
)
def test_what_cannot_work_is_refused(task, options, message):
    with pytest.raises(UserError, match=message):
        llm_jax.evaluate(model(), task, "a.jsonl", **options)


@pytest.mark.parametrize(("key", "cell"), [("template", "a</s>"), ("everywhere", "a¶")])
def test_a_tasks_special_tokens_are_those_of_training(tmp_path, key, cell):
    (tmp_path / "b.csv").write_text("q,a\na</s>,b\nc,d\n")
    task = f'input: "{{q}}</s>A:"\ntarget: "{{a}}</s>"\nspecial_tokens: {key}\n'
    (tmp_path / "t.yaml").write_text(f"{task}scoring: likelihood")
    result = llm_jax.evaluate(model(), "t.yaml", "b.csv", shots=1)
    pairs = [(f"c¶A: d¶\n\n{cell}¶A:", " b¶"), (f"{cell}¶A: b¶\n\nc¶A:", " d¶")]
    expected = [log_likelihood(model(), [pair]) for pair in pairs]
    np.testing.assert_allclose([record["log_likelihood"] for record in result.predictions], expected, atol=1e-4)
    assert result.predictions[0]["input"] == "a</s></s>A:"


@pytest.mark.parametrize(("version", "prompt"), [(1, "c</s>A:"), (2, "c</s>A:"), (3, "c¶A:")])
def test_a_run_scores_special_tokens_as_its_reader_version_learns_them(tmp_path, version, prompt):
    (tmp_path / "b.csv").write_text("q,target\nc,d\n")
    (tmp_path / "t.yaml").write_text('input: "{q}</s>A:"')
    lm = model()
    benchmark = prepare_benchmark("t.yaml", ["b.csv"], lm.config, lm.tokenizer, length=64, reader_version=version)
    assert benchmark.scorers["t"].prompts.pairs == [(ids(prompt), [])]


def test_an_earlier_releases_run_is_asked_as_it_was_trained(tmp_path):
    (tmp_path / "b.csv").write_text("q,target\n1,2\n")
    run, scores = Path(__file__).parents[1] / "stored/release-1/gpt3", {}
    for key in ("", "special_tokens: nowhere", "special_tokens: template"):
        (tmp_path / "t.yaml").write_text(f'input: "{{q}}</s>"\nscoring: likelihood\n{key}')
        scores[key] = llm_jax.evaluate(run, "t.yaml", "b.csv", mesh=mesh_of()).metrics["log_likelihood"]
    assert scores[""] == scores["special_tokens: nowhere"] != scores["special_tokens: template"]


def test_a_generated_answer_is_right_without_the_templates_closing_token(tmp_path, monkeypatch):
    (tmp_path / "b.csv").write_text("q,a\nc,d\n")
    (tmp_path / "t.yaml").write_text('input: "{q}</s>A:"\ntarget: "{a}</s>"')
    asked = []
    monkeypatch.setattr(model(), "generate_ids", lambda prompts, **_: asked.extend(prompts) or [ids(" d¶")])
    assert llm_jax.evaluate(model(), "t.yaml", "b.csv").metrics == {"accuracy": 1}
    assert asked == [ids("c¶A:")]
