"""GLUE and SuperGLUE as a whole, test files, and prepared data. The model follows a script."""

import json
import math
import shutil
from pathlib import Path

import pytest

from llm_jax.errors import UserError
from llm_jax.evaluation import evaluate as evaluation
from llm_jax.evaluation.benchmark import prepare_benchmark
from llm_jax.evaluation.evaluate import evaluate
from llm_jax.tokenizers.vocabulary import train_tokenizer
from tests.evaluation.test_right_scores import Scripted, without_weights
from tests.suite_files import write_suite

# To a prompt's first word: the word of class 1, which three rows in four have.
ANSWERS = {
    **{"cola": "acceptable", "sst2": "positive", "mrpc": "equivalent", "stsb": "1.0", "qqp": "duplicate"},
    **{"mnli": "neutral", "qnli": "not_entailment", "rte": "not_entailment", "wsc:": "Al", "record": "Bo"},
    **{"boolq": "True", "cb": "contradiction", "copa": "choice2", "multirc": "True", "wic": "True"},
}
WITH_F1 = (75 + 600 / 7) / 2
GLUE = {"cola": 0, "sst2": 75, "mrpc": WITH_F1, "stsb": 0, "qqp": WITH_F1, "mnli": 62.5, "qnli": 75, "rte": 75}
SUPERGLUE = {"boolq": 75, "cb": (75 + 200 / 7) / 2, "copa": 75, "multirc": WITH_F1, "record": 100}
SUPERGLUE |= {"superglue_rte": 75, "wic": 75, "wsc": 75}


class Answering(Scripted):
    def __init__(self):
        super().__init__("t5")
        self.step = 1200

    def generate_ids(self, prompts, **_):
        answers = [ANSWERS[self.tokenizer.decode(prompt).split()[0]] for prompt in prompts]
        return [[*ids, self.tokenizer.eos_id] for ids in self.tokenizer.encode(answers)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(command, monkeypatch):
    """`llm-jax evaluate` with the scripted model."""
    monkeypatch.setattr(evaluation, "evaluate", lambda _, *others, **options: evaluate(Answering(), *others, **options))
    return lambda *arguments: command("evaluate", "model", *arguments)


@pytest.mark.parametrize("hub", [False, True])
@pytest.mark.parametrize(("suite", "averaged", "others"), [("glue", GLUE, {"wnli": 25}), ("superglue", SUPERGLUE, {})])
def test_the_average_is_over_the_tasks_means_and_leaves_out_wnli(suite, averaged, others, hub, capsys):
    lm, data = Answering(), write_suite(Path("data"), suite, hub)
    result = evaluate(lm, suite.upper(), data)
    assert result.scores == pytest.approx(averaged | others)
    assert result.metrics == pytest.approx({"score": sum(averaged.values()) / 8})

    benchmark = prepare_benchmark(suite, ["data"], lm.config, lm.tokenizer, length=192)
    figures = benchmark.run(lm)
    expected = {f"{name}/{key}": value for name, task in result.tasks.items() for key, value in task.metrics.items()}
    expected |= {f"{name}/score": score for name, score in (result.scores | {suite: result.metrics["score"]}).items()}
    assert figures == pytest.approx(expected, nan_ok=True)
    assert tuple(figures) == benchmark.figure_names
    assert (benchmark.suite.name, benchmark.suite.averaged) == (suite, tuple(averaged))
    assert capsys.readouterr() == ("", "")


def test_the_command_prints_the_table_and_each_tasks_own_output(run):
    write_suite(Path("data"), "glue")
    lines = [line.split() for line in run("--task=glue", "--data=data")[1].splitlines()]
    assert ["mrpc", "4", "80.36", "accuracy", "75.00", "f1", "85.71"] in lines
    assert lines[lines.index(["mnli_mismatched", "2", "accuracy", "50.00"]) + 1] == ["mnli", "62.50"]
    assert lines[lines.index(["average", "56.03"]) + 1] == ["step", "1,200"]

    output = json.loads(run("--task=glue", "--data=data", "--json", "--predictions=rows.jsonl")[1])
    assert (output["step"], output["score"], output["missing"]) == (1200, pytest.approx(56.03, abs=0.005), [])
    assert output["tasks"]["mrpc"] == json.loads(run("--task=mrpc", "--data=data/MRPC/dev.tsv", "--json")[1])
    assert output["tasks"]["stsb"]["pearson"] is None
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert len(rows) == output["examples"] == 38
    assert rows[-1] == {
        **{"task": "wnli", "input": "wsc: dev3 *It* ran.", "target": "entailment"},
        **{"candidate": "The rat", "answer": "Al", "prediction": "not_entailment"},
    }


def test_what_is_missing_is_named_and_there_is_then_no_average(run):
    lm, data = Answering(), write_suite(Path("data"), "glue")
    shutil.rmtree(data / "WNLI")
    assert "score" in evaluate(lm, "glue", data).metrics
    shutil.rmtree(data / "QQP")
    (data / "MNLI/dev_mismatched.tsv").unlink()
    missing = ["QQP", "the validation_mismatched file of MNLI", "WNLI"]
    status, text, errors = run("--task=glue", "--data=data")
    assert status == 0 and ", ".join(missing) in errors and f"{', '.join(missing)}; so there is no average" in text
    output = json.loads(run("--task=glue", "--data=data", "--json")[1])
    assert (output["score"], output["missing"]) == (None, missing)
    assert "mnli_matched" in output["tasks"] and "mnli" not in output["scores"]
    benchmark = prepare_benchmark("glue", ["data"], lm.config, lm.tokenizer, length=192)
    assert tuple(benchmark.run(lm)) == benchmark.figure_names
    assert not {"glue/score", "mnli/score", "qqp/score"} & set(benchmark.figure_names)


def test_a_suites_shots_come_from_its_training_sets():
    lm, data = Scripted("t5"), write_suite(Path("data"), "superglue")
    prompts = []
    lm.generate_ids = lambda rows, **_: [prompts.append(lm.tokenizer.decode(row)) or lm.script for row in rows]
    evaluate(lm, "superglue", data, shots=1, shots_from=data, limit=1)
    assert len(prompts) == 8 and all("train" in prompt for prompt in prompts)
    assert prompts[-1].endswith(" Al\n\nwsc: Al said *he* val0")


@pytest.mark.parametrize(
    ("data", "added", "message"),
    [
        ("dta", {}, "dta is not one folder. Give the folder that holds CoLA, SST-2"),
        ("data/CoLA", {}, "has no validation file of glue. It holds dev.tsv, test.tsv, train.tsv"),
        ("data", {"cola/dev.tsv": ""}, "Both data/CoLA and data/cola"),
        ("data", {"RTE/dev.jsonl": ""}, "dev.jsonl and data/RTE/dev.tsv hold the same split"),
        ("data/hub", {"hub/rte/validation-00001-of-00002.parquet": ""}, "one of 2 files, but there are 1"),
        ("data", {"SST-2/dev.tsv": "sentence\tlabel\na\t1\nb\t2\n"}, "SST-2/dev.tsv, line 3: the label '2'"),
        ("data", {"SST-2/dev.tsv": "index\tsentence\n0\ta\n"}, "SST-2/dev.tsv, line 2: there is no column 'label'"),
    ],
)
def test_a_wrong_folder_label_or_column_is_refused_before_the_weights_are_read(data, added, message):
    write_suite(Path("data"), "glue")
    for name, text in added.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)
    with pytest.raises(UserError, match=message):
        evaluate(without_weights("t5"), "glue", data)


def test_a_test_file_gives_predictions_alone(run):
    Path("test.tsv").write_text("index\tsentence\n0\ta\n1\tb\n")
    arguments = ("--task=cola", "--data=test.tsv")
    status, output, errors = run(*arguments)
    assert (status, output) == (0, "acceptable\nacceptable\n") and "no column 'label'" in errors
    assert json.loads(run(*arguments, "--json")[1])["predictions"] == ["acceptable"] * 2
    assert "matthews" not in run(*arguments, "--predictions=rows.jsonl")[1]
    first = json.loads(Path("rows.jsonl").read_text().splitlines()[0])
    assert first == {"input": "cola sentence: a", "prediction": "acceptable"}
    assert "gives no shots" in run(*arguments, "--shots=1")[2]


def test_a_test_file_of_choices_is_answered_by_likelihood():
    Path("test.jsonl").write_text(json.dumps({"ctx": "a", "endings": ["zz", "b"], "label": ""}))
    result = evaluate(Scripted(), "hellaswag", "test.jsonl")
    assert (result.metrics, result.predictions[0]["prediction"]) == ({}, "b")


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize(("family", "task"), [("llama", "perplexity"), ("t5", "span_corruption")])
def test_prepared_data_scores_as_its_text_does(command, family, task, limit):
    texts = ["one two three " * 3, "", "é", "four five " * 9]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    status, _, errors = command("prepare", "a.jsonl", "--out=prepared", "--tokenizer=bytes")
    assert status == 0, errors
    results = [evaluate(Scripted(family), task, data, length=24, limit=limit) for data in ("prepared", "a.jsonl")]
    assert results[0] == results[1] and math.isfinite(results[0].metrics["loss"])
    other = train_tokenizer("chars", [["ab"]])
    other = other.for_encoder_decoder() if family == "t5" else other
    with pytest.raises(UserError, match="prepared was prepared with another tokenizer than the model's"):
        evaluate(Scripted(family, tokenizer=other), task, "prepared")
    with pytest.raises(UserError, match="not scored as a task"):
        evaluate(Scripted(family), "sst2", "prepared")
