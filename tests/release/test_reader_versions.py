"""A run keeps the reader version that it began with. The digests are those of bc321ef, so they never change."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import llm_jax
from llm_jax.errors import UserError
from llm_jax.objectives.batches import open_batches
from llm_jax.runs.run import Run

STORED = Path(__file__).parents[1] / "stored"
FILES = {
    "notes/README.md": "About the data. " * 9,
    "notes/a.txt": "one two three " * 20,
    "notes/b.txt": "four five six " * 20,
    "notes/model/model.yaml": "mine: true",
    "notes/model/weights/w.txt": "seven",
    "part-0": '{"text": "one two three"}\n' * 20,
    "lines.csv": "text\r\n" + '"one\r\ntwo"\r\n" "\r\nthree\rfour\r\n' * 20,
    "twice.jsonl": '{"text": "one", "text": "two three"}\n{"Text": "four", "TEXT": "five six"}\n' * 9,
    "code.jsonl": '{"input": " f\\n", "target": "  x\\n"}\n' * 4,
    "joined.csv": 'input,target\n" a ",b\ntarget,input\nc,d\n',
    "labels.csv": "input,target\na,0\nb,1\nc,2\n",
    "labels.yaml": "labels: {0: False, 1: 3.10, 2: +1}",
    "spaced.yaml": 'target: " {target}"',
    "returns/x.input": "a\rb\nc\n",
    "returns/x.target": "d\ne\rf\n",
    "named/a_target.txt": "a\nb\n",
    "named/b_input.txt": "c\nd\n",
} | {f"many/{number:03}.txt": f"{number**3} " * 3 for number in range(130)}
TASK = "objective.name=text_to_text"
CASES = {
    "notes and models": ["data.train=notes"],
    "a held-out file": ["data.train='notes/*.txt'", "data.eval=notes/b.txt"],
    "unnamed JSON": ["data.train=part-0"],
    "line ends": ["data.train=lines.csv"],
    "keys twice": ["data.train=twice.jsonl"],
    "many files": ["data.train=many", "data.tokenizer=bpe:500"],
    "stripping": [TASK, "data.train=code.jsonl"],
    "a second header": [TASK, "data.train=joined.csv"],
    "labels": [TASK, "data.train=labels.csv", "data.task=labels.yaml"],
    "a space in the template": [TASK, "data.train=labels.csv", "data.task=spaced.yaml"],
    "lone returns": [TASK, "data.train=returns"],
    "aligned by name": [TASK, "data.train=named"],
    "parquet": [TASK, "data.train=floats.parquet"],
}
DIGESTS = {
    "notes and models": "f46ec8adb933356f",
    "a held-out file": "5206bdc56b21cb99",
    "unnamed JSON": "0229efd7caa2d7d8",
    "line ends": "d20fd5cf5f6604b2",
    "keys twice": "8aa9667e6114b081",
    "many files": "a9d4cc60af04890c",
    "stripping": "947fc249be8015fe",
    "a second header": "263e8cb719a0e318",
    "labels": "0a8f1fd759e2dc74",
    "a space in the template": "866fd4c8a4b4a295",
    "lone returns": "c6f21b399fed2e54",
    "aligned by name": "a9f37dab6ba5f540",
    "parquet": "bcfcf5a6f032df6e",
}
# Of an uninterrupted run of reader-2/recipe.yaml. The stored run stops at step 2.
LOSSES = [3.279814, 3.194942, 3.120094, 3.044925]


def write_files(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    floats = pyarrow.array([3.8, np.nan, 0.1], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"input": ["a", "b", "c"], "target": floats}), folder / "floats.parquet")


def digest(case, **options):
    recipe = llm_jax.load_recipe("llama/tiny", "data.tokenizer=bytes", *CASES[case])
    data = open_batches(
        recipe.data, recipe.objective, length=16, batch_size=2, seed=0, encoder_decoder=False, **options
    )
    batches = [data.batch(0), data.batch(1000), *data.eval_batches(2)]
    content = [data.fingerprint, [batch[name].tolist() for batch in batches for name in sorted(batch)]]
    return hashlib.sha256(str(content).encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_files(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_version_1_reads_as_the_release_did_and_shares_no_cache_with_the_newest(case, files, monkeypatch):
    monkeypatch.chdir(files)
    assert digest(case, reader_version=1) == DIGESTS[case]
    if case in ("keys twice", "parquet"):
        with pytest.raises(UserError, match=r"two columns|no value"):
            digest(case)
    else:
        assert digest(case) != DIGESTS[case]


@pytest.mark.slow
def test_a_released_run_keeps_its_version_however_often_it_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(STORED / "release-1/gpt3", Path("corpus/run"))
    shutil.copy(STORED / "release-1/squares.txt", "corpus/README")  # Only version 1 reads a file of this name.
    expected = llm_jax.open_data(run / "config.yaml", "data.train=corpus/README").batch(6)["tokens"]
    llm_jax.train(run / "config.yaml", "data.train=corpus", "steps=5")
    assert Run(run).read_config()["reader_version"] == 1
    llm_jax.train(run / "config.yaml")  # It has no step left, but refuses other data.
    np.testing.assert_array_equal(llm_jax.open_data(run / "config.yaml").batch(6)["tokens"], expected)


def test_open_data_follows_the_version_of_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "release-1/gpt3", "run")
    Path("corpus").mkdir()
    shutil.copy(STORED / "release-1/squares.txt", "corpus/README")
    data = llm_jax.open_data("run/config.yaml", "data.train=corpus")
    assert data._data.fingerprint == Run("run").read_config()["fingerprints"]["data"]
    with pytest.raises(UserError, match="no data in corpus"):
        llm_jax.open_data("run/config.yaml", "data.train=corpus", "run_dir=new")


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "reader-2", tmp_path / "stored"))
    return Run("tables/run")


def test_a_stored_run_of_version_2_goes_on_inside_its_corpus(stored_run, capsys):
    llm_jax.train(stored_run.config_file, "steps=4")
    assert "Resuming from step 2" in capsys.readouterr().err
    assert stored_run.read_config()["reader_version"] == 2
    losses = [json.loads(line)["loss"] for line in stored_run.metrics_file.read_text().splitlines()]
    np.testing.assert_allclose(losses, LOSSES, atol=1e-4, rtol=0)


def test_a_later_version_is_refused(stored_run):
    stored_run.write(stored_run.read_config() | {"reader_version": 4}, None)
    with pytest.raises(UserError, match=r"reader version 4.*Upgrade"):
        llm_jax.open_data("recipe.yaml")
