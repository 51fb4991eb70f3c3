"""`prepare` on several machines, up to a number of tokens, and with many shards."""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

from llm_jax import process
from llm_jax.data.store import cache, encoding, prepare
from llm_jax.data.store import documents as store_documents
from llm_jax.data.store.documents import Documents
from llm_jax.data.store.token_store import TokenStore
from llm_jax.errors import UserError
from llm_jax.storage import random_access
from llm_jax.tokenizers.vocabulary import train_tokenizer

TEXTS = [f"{number:09}." for number in range(60)]  # of 10 tokens, and 10 to a file


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    for file in range(6):
        lines = [json.dumps({"text": text}) for text in TEXTS[10 * file : 10 * file + 10]]
        (tmp_path / "corpus" / f"{file}.jsonl").write_text("\n".join(lines))
    return tmp_path / "corpus"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(command, out):
    return lambda *arguments: command("prepare", "--tokenizer", "bytes", "--out", out, *arguments)


@pytest.fixture
def whole(run, corpus, tmp_path):
    run(corpus, "--out", tmp_path / "whole")
    return TokenStore([tmp_path / "whole"])


def documents(folder):
    store = TokenStore([folder])
    parts = np.split(store.tokens(0, store.size) - 3, store.ends(0, store.documents)[:-1])
    return [part.astype(np.uint8).tobytes().decode() for part in parts]


def machine_with(corpus, folder, numbers):
    """The names of all the files, on a machine that has only some."""
    folder.mkdir()
    for number in numbers:
        shutil.copy(corpus / f"{number}.jsonl", folder)
    return [folder / f"{number}.jsonl" for number in range(6)]


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("held", [([0, 1, 2], [3, 4, 5]), ([0, 2, 4], [1, 3, 5]), ([0, 1, 2, 3], [1, 2, 3, 4, 5])])
def test_a_part_needs_only_its_own_files(corpus, whole, tmp_path, run, out, held, is_shared):
    for part, numbers in enumerate(held, 1):
        own = out if is_shared else tmp_path / f"out{part}"
        names = machine_with(corpus, tmp_path / f"machine{part}", numbers)
        status, _, message = run(*names, "--part", f"{part}/2", "--out", own)
        assert status == 0 and "takes the files that are here" in message
        if not is_shared:
            shutil.copytree(own, out, dirs_exist_ok=True)
    assert documents(out) == TEXTS and TokenStore([out]).digests == whole.digests
    status, _, message = run(corpus)
    assert status == 0 and "Tokenising" not in message


def test_what_a_part_cannot_do_without_the_other_files(corpus, tmp_path, run, out):
    names = machine_with(corpus, tmp_path / "machine", [0, 1, 2])
    for arguments, cause in [
        (names, "No file or folder matches"),
        ([*names[3:], "--part", "2/2"], "No file or folder matches"),
        ([*names, "--part", "1/2", "--tokenizer", "bpe:300"], "To train bpe:300 takes all the files"),
    ]:
        status, _, message = run(*arguments)
        assert status == 2 and cause in message


def test_parts_of_different_lists_do_not_pass_for_the_whole(corpus, tmp_path, run, out):
    for part, numbers in enumerate([(0, 1), (2, 3)], 1):
        machine_with(corpus, tmp_path / f"machine{part}", numbers)
        run(tmp_path / f"machine{part}", "--part", f"{part}/2", "--out", tmp_path / f"out{part}")
        shutil.copytree(tmp_path / f"out{part}", out, dirs_exist_ok=True)
    with pytest.raises(UserError, match="another list of files"):
        TokenStore([out])


@pytest.mark.slow
def test_a_coordinator_splits_the_files(corpus, run, tmp_path, out):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num-processes", "2", "--process-id"]
    command = [sys.executable, "-m", "llm_jax.cli.main", "prepare", corpus, "--tokenizer=bpe:270", "--out", out]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}}
    both = [subprocess.Popen([*command, *cluster, rank], **options) for rank in "01"]
    printed = [host.communicate()[0] for host in both]
    alone = run(corpus, "--tokenizer=bpe:270", "--out", tmp_path / "alone")[1]
    assert [host.returncode for host in both] == [0, 0]
    assert printed == [alone.replace(str(tmp_path / "alone"), str(out)), ""]
    assert sorted(path.name for path in out.glob("*.tokens")) == ["000000.tokens", "000003.tokens"]
    assert TokenStore([out]).digests == TokenStore([tmp_path / "alone"]).digests


@pytest.mark.parametrize("shard_bytes", [1, 300, 1 << 20])
def test_a_limit_gives_the_first_documents_and_more_can_be_added(corpus, whole, run, out, monkeypatch, shard_bytes):
    monkeypatch.setattr(prepare, "SHARD_BYTES", shard_bytes)
    for limit, count in [(1, 1), (95, 10), (100, 10), (101, 11), (200, 20), (455, 46)]:
        assert (
            run(corpus, "--max-tokens", limit)[1]
            == f"{out}: {10 * count} tokens in {count} documents, 0.00% unknown.\n"
        )
        assert documents(out) == TEXTS[:count]
    for limit in (455, 460, 5):  # Nothing is made again, and nothing is taken away.
        assert run(corpus, "--max-tokens", limit)[::2] == (0, "") and documents(out) == TEXTS[:46]
    status, _, message = run(corpus, "--max-tokens", "1K")
    assert status == 0 and "short of --max-tokens" in message
    assert shard_bytes > 400 or "0.jsonl" not in message
    assert documents(out) == TEXTS and TokenStore([out]).digests == whole.digests


def test_files_past_the_limit_are_not_read_and_a_failure_to_add_them_loses_nothing(corpus, run, out, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH", 1)
    (corpus / "2.jsonl").write_text("{ faulty")
    assert run(corpus, "--max-tokens", 150)[0] == 0
    status, _, message = run(corpus)
    assert status == 2 and "2.jsonl, line 1" in message and documents(out) == TEXTS[:15]
    (corpus / "1.jsonl").write_text((corpus / "1.jsonl").read_text().replace("0", "9"))
    assert "other files: the text of" in run(corpus, "--max-tokens", 150)[2]


def test_a_long_document_is_cut_soon_after_the_limit(tmp_path, run, out, monkeypatch):
    monkeypatch.setattr(store_documents, "MOST_EXTRA_TOKENS", 7)
    (tmp_path / "a.txt").write_text(text := "and so on " * 10_000)
    assert run(tmp_path / "a.txt", "--max-tokens", "20,000")[0] == 0 and documents(out) == [text[:20_007]]
    assert run(tmp_path / "a.txt")[0] == 0 and documents(out) == [text]


def test_parts_share_a_limit(corpus, whole, run, out):
    for part in ("2/2", "1/2"):
        assert run(corpus, "--max-tokens", 240, "--part", part)[0] == 0
    assert documents(out) == TEXTS[:12] + TEXTS[30:42]
    assert run(corpus)[0] == 0 and TokenStore([out]).digests == whole.digests


@pytest.mark.parametrize("typed", ["1200", "1,200", "1_200", "1.2e3", "1.2k", " 0.0012 M"])
def test_a_limit_as_people_type_it(tmp_path, run, out, typed):
    (tmp_path / "a.csv").write_text("text\n" + "a\n" * 2000)
    assert run(tmp_path / "a.csv", "--max-tokens", typed)[0] == 0 and TokenStore([out]).size == 1200


@pytest.mark.parametrize("typed", ["0", "-5", "1.5", "1,5M", "many", "1e99", ""])
def test_a_wrong_limit(corpus, run, out, typed):
    status, _, message = run(corpus, f"--max-tokens={typed}")
    assert status == 2 and "--max-tokens should be" in message and not out.exists()


def test_a_file_that_was_only_touched_or_moved_is_not_tokenised_again(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def tokens_of(folder):
        files = sorted(folder.iterdir())
        return cache.cached_tokens(files, cache.cached_tokenizer("bpe:270", files, Documents()), Documents())

    first = tokens_of(corpus)
    assert "Tokenising" in capsys.readouterr().err
    os.utime(corpus / "3.jsonl", (0, 0))
    assert tokens_of(corpus) == tokens_of(shutil.copytree(corpus, tmp_path / "copy")) == first
    assert not capsys.readouterr().err
    monkeypatch.setattr(cache, "checksums", None)  # Files that have not changed are not even read.
    assert tokens_of(corpus) == first


def test_a_file_that_changes_while_it_is_read_leaves_nothing_in_the_cache(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = corpus / "0.jsonl"

    def edit_first(**arguments):
        file.write_text('{"text": "other"}')
        prepare.prepare(**arguments)

    monkeypatch.setattr(cache, "prepare", edit_first)
    with pytest.raises(UserError, match="changed while it was read"):
        cache.cached_tokens([file], train_tokenizer("bytes", []), Documents())
    assert not list(tmp_path.glob("cache/llm_jax/prepared/*"))


@pytest.mark.parametrize(
    ("before", "after"), [((1024, 4096), 4096), ((256, resource.RLIM_INFINITY), 10_240), ((20_000, 30_000), 20_000)]
)
def test_the_commands_make_room_for_open_shards(monkeypatch, before, after):
    limits = [before]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limit: limits.append(limit))
    process.allow_open_files()
    assert limits[-1] == (after, before[1])


def test_more_shards_than_files_may_be_open(corpus, run, out, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 1)
    run(corpus)
    spare = threading.Semaphore(3)
    monkeypatch.setattr(random_access, "_spare_descriptors", lambda: spare)
    store = TokenStore([out])
    assert store.tokens(0, store.size).tolist() == [byte + 3 for byte in "".join(TEXTS).encode()]
    assert not spare.acquire(blocking=False)
    (out / "000000.tokens").write_bytes(b"")
    (out / "000005.tokens").unlink()
    for start, fault in [(0, "was cut while in use"), (500, "is missing")]:
        with pytest.raises(UserError, match=fault):
            store.tokens(start, start + 1)
