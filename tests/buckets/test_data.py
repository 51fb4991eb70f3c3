"""Corpora, tables and prepared data in a bucket, with a disk as the reference."""

import contextlib
import gzip
import io
import itertools
import json
import random
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from llm_jax import storage
from llm_jax.data.config import DataConfig
from llm_jax.data.readers.corpus import find_files
from llm_jax.data.store import prepare
from llm_jax.data.store.documents import Documents
from llm_jax.data.store.token_store import TokenStore
from llm_jax.errors import RunError, UserError
from llm_jax.evaluation.documents import PlainText
from llm_jax.evaluation.unknown_tokens import UnknownTokens
from llm_jax.objectives.base import Objective
from llm_jax.objectives.batches import open_batches
from llm_jax.storage import random_access
from llm_jax.tokenizers.vocabulary import train_tokenizer

pytestmark = pytest.mark.bucket


def texts(seed, count=100, longest=100):
    draw = random.Random(seed)
    return [draw.randbytes(draw.randrange(1, longest)).hex() for _ in range(count)]


def jsonl(documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


def parquet(documents):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": documents}), out)
    return out.getvalue()


RAW = {
    "a.jsonl.gz": gzip.compress(jsonl(texts(0))),
    "a/b.parquet": parquet(texts(1)),
    "a/c é.txt": b"Plain text.\r\n",
    "a-b/d.jsonl.zst": pyarrow.compress(jsonl(texts(2)), "zstd", asbytes=True),
    "a-b/README.md": b"About the data.",
    "a-b/.hidden": b"\xff",
    "run/config.yaml": b"steps: 1",
    "run/checkpoints/1/weights": b"\xff",
}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def stored(folder):
    store = TokenStore([folder])
    return store.digests, store.tokens(0, store.size).tobytes(), store.ends(0, store.documents).tobytes()


def opened(objective="span_corruption", length=64, batch_size=8, **data):
    settings = Objective.parse({"name": objective})
    data = DataConfig.parse({key: value if isinstance(value, list) else str(value) for key, value in data.items()})
    spans = objective != "causal_lm"
    return open_batches(data, settings, length=length, batch_size=batch_size, seed=0, encoder_decoder=spans)


def first_batches(data, count, start=0, rows=slice(None)):
    with contextlib.closing(data.batches(start, rows)) as batches:
        return list(itertools.islice(batches, count))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """4 MiB, in shards whose documents differ widely in length."""
    folder = tmp_path_factory.mktemp("prepared")
    shapes = [(20_000, 8), (40, 20_000), (2500, 300), (10_000, 30)]
    fill(folder / "raw", {f"{seed}.jsonl": jsonl(texts(seed, *shape)) for seed, shape in enumerate(shapes)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "SHARD_BYTES", 1)
        prepare.prepare(sorted((folder / "raw").iterdir()), "bytes", folder / "out", Documents())
    return folder / "out"


def uploaded(prepared, bucket):
    storage.copy(prepared, bucket.path / "prepared")
    bucket.proxy.reset()
    return bucket.path / "prepared"


def test_the_same_files_are_found_in_the_same_order(bucket, tmp_path):
    def found(folder):
        for pattern in ("", "*", "a*", "**/*", "*/*.txt", "**/*.jsonl.*", "a/c é.txt", "a-b/README.md"):
            yield [str(file.relative_to(folder)) for file in find_files([f"{folder}/{pattern}"])]

    assert list(found(fill(bucket.path / "raw", RAW))) == list(found(fill(tmp_path, RAW)))
    with pytest.raises(UserError, match=f"Did you mean {bucket.path}/raw/a.jsonl.gz"):
        find_files([f"{bucket.path}/raw/a.json.gz"])


def test_finding_files_costs_no_request_for_each(s3):
    fill(s3.path / "raw", {f"{number}.txt": b"text" for number in range(40)})
    for pattern in ("", "*.txt"):
        s3.proxy.reset()
        assert [file.stat().st_size for file in find_files([f"{s3.path}/raw/{pattern}"])] == [4] * 40
        assert len(s3.proxy.requests) < 15


def test_prepare_from_and_to_a_bucket(bucket, command, tmp_path):
    raw, out = fill(bucket.path / "raw", RAW), bucket.path / "out"
    command("prepare", fill(tmp_path / "raw", RAW), "--tokenizer=bpe:270", "--out", tmp_path / "out")

    def run(*options):
        status, _, message = command("prepare", raw, "--tokenizer=bpe:270", "--out", out, *options)
        assert status == 0, message
        return message

    run("--max-tokens", 500)
    assert 500 <= TokenStore([out]).size < 700
    for part in ("2/2", "1/2"):
        run("--part", part)
    assert stored(out) == stored(tmp_path / "out")
    assert "Tokenising" not in run()

    tokens = out / "000000.tokens"
    tokens.write_bytes(b"?" + tokens.read_bytes()[1:])
    assert "fails its checksum" in run() and stored(out) == stored(tmp_path / "out")
    status, _, message = command("prepare", raw, "--out", raw)
    assert status == 2 and "is not prepared data" in message


def test_two_hosts_prepare_into_one_place(s3, tmp_path):
    files = find_files([str(fill(s3.path / "raw", RAW))])
    hosts = [
        threading.Thread(target=prepare.prepare, args=(files, "bytes", s3.path / "out", Documents(), (part, 2)))
        for part in (1, 2)
    ]
    for host in hosts:
        host.start()
    for host in hosts:
        host.join()
    prepare.prepare(files, "bytes", tmp_path / "out", Documents())
    assert stored(s3.path / "out") == stored(tmp_path / "out")


def test_a_missing_bucket_is_found_before_any_file_is_read(s3, command, tmp_path):
    status, _, message = command("prepare", fill(tmp_path, RAW), "--out", f"{s3.path}-missing/out")
    assert status == 2 and "no such bucket" in message and "Training" not in message


def test_raw_corpora_and_tasks_give_the_batches_of_a_disk(s3, tmp_path, monkeypatch):
    table = "input,target\n" + "".join(f"{number},{number**2}\n" for number in range(50))
    files = RAW | {"../tasks/train.csv": table.encode(), "../tasks/dev.csv": table[:60].rpartition("\n")[0].encode()}
    results = []
    for place in (s3.path, tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{len(results)}"))
        fill(place, {f"raw/{name}".replace("raw/../", ""): content for name, content in files.items()})
        corpus = opened(train=place / "raw", eval=place / "raw/a.jsonl.gz", tokenizer="bpe:270")
        task = opened("text_to_text", train=place / "tasks/train.csv", eval=place / "tasks/d*", tokenizer="bytes")
        results.append([(data.fingerprint, data.batch(3), data.eval_batches(2)) for data in (corpus, task)])
    np.testing.assert_equal(*results)


def test_a_suites_folder_gives_the_batches_of_a_disk(s3, tmp_path):
    rows = [f"Sentence {number}\t{number % 2}\n" for number in range(30)]
    splits = {"SST-2/train.tsv": rows[:25], "SST-2/dev.tsv": rows[25:]}
    files = {name: "".join(["sentence\tlabel\n", *lines]).encode() for name, lines in splits.items()}
    results = []
    for place in (s3.path, tmp_path):
        data = opened("text_to_text", train=fill(place / "glue", files), task="glue", tokenizer="bytes")
        assert ("held out", "5 examples") in data.describe(1)
        results.append((data.fingerprint, data.batch(3), data.eval_batches(2)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("objective", ["span_corruption", "causal_lm"])
def test_prepared_data_gives_the_batches_of_a_disk_through_a_small_cache(bucket, prepared, monkeypatch, objective):
    monkeypatch.setenv("LLM_JAX_DATA_CACHE_MIB", "1")
    results = []
    for folder in (uploaded(prepared, bucket), prepared):
        data = opened(objective, train=folder, batch_size=64)
        later = first_batches(data, 3, start=10_000, rows=np.arange(16, 32))
        results.append([data.fingerprint, first_batches(data, 6), later, data.eval_batches(1)])
    np.testing.assert_equal(*results)
    assert 0 < len(random_access._shared_cache(1 << 20)._blocks) * 4096 <= 1 << 20


@pytest.mark.parametrize("objective", ["span_corruption", "causal_lm"])
def test_rows_are_fetched_ahead_and_together(s3, prepared, monkeypatch, objective):
    folder = uploaded(prepared, s3)
    data = opened(objective, train=folder, batch_size=64)
    assert s3.proxy.bytes_down < 200_000  # Opening reads no tokens.

    readers = set()
    request = random_access.BucketFile.request

    def noting_the_thread(file, blocks):
        readers.add(threading.current_thread().name.partition("_")[0])
        return request(file, blocks)

    monkeypatch.setattr(random_access.BucketFile, "request", noting_the_thread)
    s3.proxy.reset()
    with contextlib.closing(data.batches(0)) as batches:
        for _ in range(40):
            next(batches)
    assert readers == {"fetch"} and len(s3.proxy.requests) < 40 * 64 / 8


def test_prepared_examples_give_the_batches_of_a_disk_and_are_fetched_ahead(s3, command, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_BYTES", 1)
    for seed in range(2):
        rows = (json.dumps({"input": text, "target": text[:5]}) + "\n" for text in texts(seed, 3000, 40))
        fill(tmp_path / "raw", {f"{seed}.jsonl": "".join(rows).encode()})
    out = s3.path / "out"
    options = ["--task=null", "--tokenizer=bytes", "--model-kind=encoder-decoder", "--out", out]
    assert command("prepare", tmp_path / "raw", *options)[0] == 0
    opened("text_to_text", train=out)
    s3.proxy.reset()
    data = opened("text_to_text", train=out)
    asked_for = str(s3.proxy.requests)  # by a second start
    assert "000001.json" in asked_for and ".ends" not in asked_for and ".tokens" not in asked_for

    s3.proxy.reset()
    batches = first_batches(data, 20)
    assert len(s3.proxy.requests) < 20
    on_a_disk = opened("text_to_text", train=tmp_path / "raw", tokenizer="bytes")
    assert data.fingerprint == on_a_disk.fingerprint
    np.testing.assert_equal([batches, data.eval_batches(2)], [first_batches(on_a_disk, 20), on_a_disk.eval_batches(2)])


def test_a_few_rows_cost_a_few_pages(s3, prepared):
    data = opened(train=uploaded(prepared, s3), batch_size=4)
    s3.proxy.reset()
    data.batch(7)
    assert len(s3.proxy.requests) <= 4 and s3.proxy.bytes_down < 200_000


def test_a_mixture_of_a_bucket_and_a_disk(s3, prepared):
    def mixed(first):
        sources = [{"path": str(first), "weight": 1}, {"path": str(prepared), "weight": 3}]
        return first_batches(opened(train=sources), 3)

    np.testing.assert_equal(mixed(uploaded(prepared, s3)), mixed(prepared))


def test_a_damaged_page_stops_the_batches(s3, prepared):
    folder = uploaded(prepared, s3)
    content = (folder / "000001.tokens").read_bytes()
    (folder / "000001.tokens").write_bytes(content[4096:] + content[:4096])
    with pytest.raises(UserError, match=f"{folder}/000001.tokens fails its checksum"):
        first_batches(opened(train=folder), 10)
    (folder / "000001.tokens").write_bytes(content[4096:])
    with pytest.raises(UserError, match=r"000001\.tokens has .* bytes"):
        opened(train=folder)


def test_an_outage_delays_the_batches_or_ends_them_with_the_address(s3, prepared, monkeypatch):
    folder = uploaded(prepared, s3)
    data = opened(train=folder)
    s3.proxy.down = True
    threading.Timer(0.7, setattr, (s3.proxy, "down", False)).start()
    np.testing.assert_equal(first_batches(data, 2), first_batches(opened(train=prepared), 2))

    monkeypatch.setenv("LLM_JAX_STORAGE_TIMEOUT", "1")
    data = opened(train=folder)
    s3.proxy.down = True
    with pytest.raises(RunError, match=rf"Could not read {folder}/\d+\.tokens"):
        first_batches(data, 1)


def test_evaluation_reads_prepared_documents_in_few_requests(s3, prepared):
    def documents(folder):
        text = PlainText([folder], "text", train_tokenizer("bytes", []), UnknownTokens(train_tokenizer("bytes", [])))
        return [read(None) for read in itertools.islice(text.documents(), 20_010)]

    assert documents(uploaded(prepared, s3)) == documents(prepared)
    assert len(s3.proxy.requests) < 50
