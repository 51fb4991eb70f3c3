import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from llm_jax.data.config import DataConfig
from llm_jax.data.store import prepare, token_store
from llm_jax.data.store.documents import Documents
from llm_jax.data.store.token_store import TokenStore
from llm_jax.errors import UserError
from llm_jax.objectives.base import Objective
from llm_jax.objectives.batches import open_batches
from llm_jax.tokenizers.tokenizer import load_tokenizer

STORED = Path(__file__).parents[1] / "stored" / "prepared-1"
STORED_TEXTS = ["The ferry leaves at six, and the café opens at seven.\n", "Nobody aboard has had breakfast. </s>\n"]
COMMAND = [sys.executable, "-m", "llm_jax.cli.main", "prepare", "--tokenizer", "bytes"]


def documents(folder):
    tokens, tokenizer = TokenStore([folder]), load_tokenizer(folder)
    parts = np.split(tokens.tokens(0, tokens.size), tokens.ends(0, tokens.documents)[:-1])
    return [tokenizer.decode(part) for part in parts]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train_on(folder, **options):
    options = {"length": 16, "batch_size": 2, "seed": 0, "encoder_decoder": False} | options
    return open_batches(DataConfig.parse({"train": folder}), Objective.parse({"name": "causal_lm"}), **options)


def prepare_under(limits, *arguments):
    """The command in a process of its own, under the system's caps, such as {"FSIZE": 1000}."""
    caps = "".join(f"resource.setrlimit(resource.RLIMIT_{name}, ({cap}, {cap})); " for name, cap in limits.items())
    launcher = [sys.executable, "-c", f"import os, resource, sys; {caps}os.execv(sys.argv[1], sys.argv[1:])"]
    threads = dict.fromkeys(("RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2")  # Each thread's stack counts as memory.
    environment = os.environ | threads | {"PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run([*launcher, *COMMAND, *arguments], capture_output=True, text=True, env=environment)


@pytest.fixture
def refusal_to_train(command, tmp_path, out):
    """What `train` says of `out`. It must leave that as it is, and start no run."""

    def message():
        before, run_dir = contents(out), tmp_path / "run"
        settings = [f"data.train={out}", "data.tokenizer=null", f"run_dir={run_dir}"]
        status, printed, error = command("train", "llama/tiny", *settings)
        assert (status, printed) == (2, "") and contents(out) == before and not (run_dir / "config.yaml").exists()
        return error

    return message


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    for number in range(5):
        (tmp_path / "corpus" / f"{number}.txt").write_text(f"File {number} says hello.\n" * 200)
    return tmp_path / "corpus"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(command, out):
    return lambda *arguments: command("prepare", "--tokenizer", "bytes", "--out", out, *arguments)


def test_files_folders_and_globs_as_people_have_them(tmp_path, monkeypatch, run, out):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "mes données [1]"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.txt").write_bytes("\ufeffcafé\r\n\r\nend\r\n".encode())
    (folder / "deep" / "b.TXT.GZ").write_bytes(gzip.compress(b"zipped\n"))
    (folder / "deep" / "loop").symlink_to(folder)
    (folder / "empty.txt").touch()
    (folder / ".DS_Store").write_bytes(b"\0\xff")
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "one </s>"}\n\n{"text": ""}\n{"Text": "two"}'))
    (tmp_path / "c.csv").write_text('id;text\n1;"three;\nfour"\n')
    status, printed, _ = run("~/mes données [1]", "~/c.*", folder / "a.txt")
    assert (status, printed) == (0, f"{out}: 40 tokens in 5 documents, 0.00% unknown.\n")
    assert documents(out) == ["café\n\nend\n", "zipped\n", "three;\nfour", "one </s>", "two"]


def test_another_column(tmp_path, run, out):
    (tmp_path / "a.jsonl").write_text('{"body": "words"}')
    status, _, message = run(tmp_path / "a.jsonl")
    assert status == 2 and "columns found are: 'body'" in message
    assert run(tmp_path / "a.jsonl", "--column", "body")[0] == 0
    assert documents(out) == ["words"]


def test_a_long_line_gives_the_tokens_of_the_whole(tmp_path, run, out):
    words = np.random.default_rng(0).choice(["the", "a", "ferry,", "  ", "café", "12", "it's"], 200_000)
    (tmp_path / "line.txt").write_text(text := " ".join(words), encoding="utf-8")
    assert run(tmp_path / "line.txt", "--tokenizer", "bpe:280")[0] == 0
    tokens = TokenStore([out])
    assert (tokens.documents, tokens.tokens(0, tokens.size).tolist()) == (1, load_tokenizer(out).encode([text])[0])


def test_ids_above_16_bits(tmp_path, run, out):
    text = "".join(map(chr, range(0x10000, 0x21000)))
    (tmp_path / "wide.txt").write_text(text, encoding="utf-8")
    assert run(tmp_path / "wide.txt", "--tokenizer", "chars")[0] == 0
    assert TokenStore([out]).tokens(0, len(text)).tolist() == list(range(3, len(text) + 3))


@pytest.mark.parametrize("parts", [2, 7])
def test_machines_split_a_corpus_by_file(corpus, tmp_path, run, out, parts):
    whole = tmp_path / "whole"
    run(corpus, "--tokenizer", "bpe:270", "--out", whole)
    for part in range(parts, 0, -1):  # Each has a disk of its own, and the folders are copied together.
        own = tmp_path / f"machine{part}"
        status, printed, _ = run(corpus, "--tokenizer", "bpe:270", "--part", f"{part}/{parts}", "--out", own)
        assert status == 0 and "others are not yet" in printed
        if out.exists():
            with pytest.raises(UserError, match="unfinished"):
                train_on(out)
        shutil.copytree(own, out, dirs_exist_ok=True)
    assert documents(out) == documents(whole)
    assert train_on(out).fingerprint == train_on(whole).fingerprint


def test_two_processes_at_once(corpus, out):
    both = [subprocess.Popen([*COMMAND, corpus, "--out", out], stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum(process.communicate()[1].count("Tokenising") for process in both) == 1
    assert [process.returncode for process in both] == [0, 0]
    assert documents(out) == [path.read_text() for path in sorted(corpus.iterdir())]


@pytest.mark.slow
def test_the_same_command_finishes_after_a_kill(corpus, run, out, refusal_to_train):
    (corpus / "9.txt").write_text("and so on " * 300_000)
    assert run(corpus, "--part", "1/100")[0] == 0
    kept = (out / "000000.tokens").stat().st_mtime_ns
    process = subprocess.Popen([*COMMAND, corpus, "--out", out])
    partial = out / ".000005.tokens.partial"
    while not (partial.exists() and partial.stat().st_size):
        assert process.poll() is None
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert re.search(r"unfinished.*000005.json", refusal_to_train())
    assert run(corpus)[1] == f"{out}: 3,019,000 tokens in 6 documents, 0.00% unknown.\n"
    assert (out / "000000.tokens").stat().st_mtime_ns == kept
    assert as_bytes(out) == b"".join(path.read_bytes() for path in sorted(corpus.iterdir()))


def as_bytes(folder):
    tokens = TokenStore([folder])
    return (tokens.tokens(0, tokens.size) - 3).astype(np.uint8).tobytes()


@pytest.mark.parametrize("room", [1000, 20_000], ids=["for the tokenizer", "for the tokens"])
def test_a_full_disk(corpus, run, out, room):
    result = prepare_under({"FSIZE": room}, corpus, "--out", out)
    assert result.returncode == 1 and "The disk is full" in result.stderr and "Traceback" not in result.stderr
    assert not list(out.glob("*00000*"))
    assert run(corpus)[0] == 0 and len(documents(out)) == 5


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {"flipped": flip, "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]), "missing": Path.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["000000.tokens", "000000.ends", "000000.json", "prepared.json", "tokenizer/tokenizer.json"]
)
def test_damage_is_detected_and_mended(corpus, run, out, refusal_to_train, name, damage):
    run(corpus)
    whole = contents(out)
    DAMAGE[damage](out / name)
    assert re.search(rf"damaged.*{name.split('/')[0]}.*llm-jax prepare", refusal_to_train())
    assert run(corpus)[0] == 0
    assert contents(out) == whole


def test_a_large_corpus_is_checked_as_it_is_read(corpus, run, out, monkeypatch):
    monkeypatch.setattr(token_store, "VERIFIED_ON_OPENING", 0)
    run(corpus)
    path = out / "000000.tokens"
    content = path.read_bytes()
    path.write_bytes(content[:4096] + content[:4096] + content[8192:])  # A whole page, in the wrong place.
    batches = train_on(out, length=1000, batch_size=18).batches(0)
    with pytest.raises(UserError, match="fails its checksum near byte 4,096"):
        next(batches)


def test_a_newer_format_is_refused_and_left_alone(corpus, run, out, refusal_to_train):
    run(corpus)
    (out / "prepared.json").write_text(json.dumps({"format": 3}))
    before = contents(out)
    assert re.search(r"format 3.*Upgrade", refusal_to_train())
    status, _, message = run(corpus)
    assert status == 2 and "Upgrade" in message and contents(out) == before


def test_the_stored_sample_still_opens():
    assert documents(STORED) == STORED_TEXTS
    data = train_on(STORED)
    # A run that resumes in a later release must find the same fingerprint, and the same batches.
    assert data.fingerprint == "59659645436946f7da860a2fc04857cb"
    assert [data.tokenizer.decode(row) for row in data.batch(1_000_000)["tokens"]] == [
        "d the café opens",
        "eaves at six, an",
    ]


def test_the_format_is_as_documented():
    record = json.loads((STORED / "000000.json").read_text())
    pages = np.fromfile(STORED / "000000.tokens", np.uint8).reshape(-1, 4096)
    ids = pages[:, :4092].ravel().view(record["dtype"])[: record["tokens"]]
    assert load_tokenizer(STORED).decode(ids) == "".join(STORED_TEXTS)


def test_nothing_of_the_users_is_overwritten(corpus, run, out):
    before = contents(corpus)
    for place in (corpus, corpus / "0.txt"):
        status, _, message = run(corpus, "--out", place)
        assert status == 2 and "is not prepared data" in message
    assert contents(corpus) == before

    run(corpus)
    before = contents(out)
    for arguments, cause in [
        ([corpus, "--tokenizer", "chars"], "another tokenizer"),
        ([corpus / "0.txt"], "other files"),
    ]:
        status, _, message = run(*arguments)
        assert status == 2 and cause in message
    (corpus / "0.txt").write_text("Shorter.")
    assert run(corpus)[0] == 2
    assert contents(out) == before


@pytest.mark.parametrize(
    "files",
    [
        {"prepared.json": '{"cooked": true}'},
        {"prepared.json": '{"format": 1, "tokenizer_sha256": "mine"}'},
        {"prepared.json": "[1"},
        {"000000.tokens": "mine"},
        {"tokenizer/tokenizer.json": "{}"},
        {".locks/prepared.json": "", "prepared.json": "[]"},
    ],
    ids=str,
)
def test_files_that_only_have_our_names_are_left_alone(corpus, run, out, files):
    for name, text in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)
    before = contents(out)
    status, _, message = run(corpus)
    assert status == 2 and "is not prepared data" in message and contents(out) == before


@pytest.mark.parametrize("lost", [None, "prepared.json", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("part", ["1/1", "1/2"])
def test_other_text_under_the_same_names_and_sizes_is_refused(corpus, tmp_path, run, out, part, lost):
    other = shutil.copytree(corpus, tmp_path / "other")
    (other / "1.txt").write_text((corpus / "1.txt").read_text().upper())
    run(corpus, "--part", part)
    if lost:
        (out / lost).unlink()
    before = contents(out)
    status, _, message = run(other)
    assert status == 2 and "other files: the text of" in message
    assert "another tokenizer" in run(corpus, "--tokenizer", "chars")[2]
    assert contents(out) == before


def test_a_copy_of_the_same_text_changes_nothing(corpus, tmp_path, run, out):
    printed = run(corpus)[1]
    before = contents(out)
    assert run(shutil.copytree(corpus, tmp_path / "copy")) == (0, printed, "")
    assert contents(out) == before


def test_data_of_reader_version_1_is_finished_by_its_rules(corpus, tmp_path, run, out):
    (corpus / "README").write_text("About.")
    files = sorted(corpus.iterdir())
    prepare.prepare(files, "bytes", out, Documents(version=1), part=(1, 2))
    before = contents(out)
    assert not any(b"reader_version" in content for content in before.values())
    other = shutil.copytree(corpus, tmp_path / "other")
    (other / "1.txt").write_text((corpus / "1.txt").read_text().upper())
    assert "other files: the text of" in run(other)[2]
    status, _, message = run(shutil.copytree(corpus, tmp_path / "copy"))
    assert status == 0 and "reader version 1" in message
    assert documents(out) == [file.read_text() for file in files]
    assert before.items() <= contents(out).items()


def test_parts_of_two_reader_versions_do_not_mix(corpus, tmp_path, run, out):
    prepare.prepare(sorted(corpus.iterdir()), "bytes", out, Documents(version=1), part=(1, 2))
    run(corpus, "--part", "2/2", "--out", tmp_path / "second")
    shutil.copytree(tmp_path / "second", out, dirs_exist_ok=True)
    with pytest.raises(UserError, match="another reader version"):
        TokenStore([out])
    assert run(corpus)[0] == 0 and len(documents(out)) == 5


def test_a_thousand_files_give_the_vocabulary_of_one(tmp_path, run):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (1000, 5))
    texts = [f" {''.join(word)}" * 3 for word in letters]
    (tmp_path / "many").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "many" / f"{number:03}.txt").write_text(text)
    (tmp_path / "one.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name in ("many", "one.jsonl"):
        assert run(tmp_path / name, "--tokenizer", "bpe:2000", "--out", tmp_path / f"{name}-out")[0] == 0
    assert load_tokenizer(tmp_path / "many-out").fingerprint == load_tokenizer(tmp_path / "one.jsonl-out").fingerprint


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_the_output_may_lie_among_the_text(corpus, run, pattern):
    first = run(corpus / pattern, "--out", corpus / "out")
    assert run(corpus / pattern, "--out", corpus / "out") == (0, first[1], "")


def test_a_corrected_file_costs_no_finished_shard(corpus, run, out, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 1)
    (corpus / "3.txt").write_bytes("café".encode("latin-1"))
    status, _, message = run(corpus)
    assert status == 2 and "3.txt is not UTF-8" in message
    assert not list(out.glob("000003*"))
    (corpus / "3.txt").write_text("café", encoding="utf-8")
    status, _, message = run(corpus)
    assert status == 0 and message.count("Tokenising") == 2 and documents(out)[3] == "café"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text".encode("utf-16"), [], "a.txt is not UTF-8"),
        ("text".encode("utf-16-le"), [], "a.txt is not UTF-8"),
        (gzip.compress(b"text" * 100, mtime=0)[:-10], [], "damaged gzip"),  # With the time in it, the id would vary.
        (b"", [], "no text"),
        (b" \n", ["--tokenizer", "bpe:300"], "no text"),
        (b"text", ["--tokenizer", "byte"], "Did you mean 'bytes'"),
        (b"text", ["--tokenizer", "none/tokenizer.json"], "no tokenizer file"),
        (b"text", ["--part", "0/2"], "K from 1 to N"),
        (b"text", ["A.txt"], "Did you mean a.txt"),
        (b"text", ["*.jsonl"], "No file or folder matches"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, run, out, content, options, message):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_bytes(content)
    status, printed, error = run("a.txt", *options)
    assert (status, printed) == (2, "") and message in error
    Path("a.txt").write_text("Corrected text.")
    assert run("a.txt")[0] == 0 and documents(out) == ["Corrected text."]


caps_memory = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA counts mapped memory on Linux only")


@caps_memory
@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"text": "'), ("a.csv.gz", b"text\n")])
def test_a_row_of_four_gigabytes_is_refused_under_caps_on_memory_and_time(tmp_path, out, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"a" * (1 << 20)) * 4096)
    result = prepare_under({"DATA": 600 << 20, "CPU": 60}, tmp_path / name, "--out", out)
    assert result.returncode == 2 and "longer than the limit of 67,108,864 characters" in result.stderr
    assert not list(out.glob("*00000*"))


@pytest.mark.slow
@caps_memory
def test_200_megabytes_with_no_newline_fit_in_bounded_memory(tmp_path, out):
    with (tmp_path / "line.txt").open("w") as file:
        for _ in range(200):
            file.write("the ferry leaves at six. " * 40_000)
    result = prepare_under({"DATA": 600 << 20}, tmp_path / "line.txt", "--tokenizer", "bpe:300", "--out", out)
    assert result.returncode == 0, result.stderr
    assert "48,000,001 tokens in 1 documents" in result.stdout
