"""Stored examples give the batches of the release that held them in memory. The digests never change."""

import hashlib
import json
from pathlib import Path

import pytest

from llm_jax.data.config import DataConfig
from llm_jax.objectives.base import Objective
from llm_jax.objectives.batches import open_batches

STORED = Path(__file__).parents[1] / "stored/examples-2"
DIGESTS = {
    ("decoder", True): "46c1a70c23b8aa32",
    ("decoder", False): "2cc3f0528fb74cc8",
    ("prefix-lm", True): "8500c4e27c2a952e",
    ("encoder-decoder", True): "2e087a1eddc6e33e",
    ("encoder-decoder", False): "b2f7b96db9d2c92e",
}


def write_tables(folder):
    """A large task in three files, and a small one."""
    for name, count in {"a0": 90, "a1": 1, "a2": 60, "b": 20}.items():
        rows = ({"input": f"{name} {n**5} " * (n % 7), "target": "é" * (n % 23) + str(n)} for n in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [{"path": str(folder / "a*.jsonl")}, {"path": str(folder / "b.jsonl")}]


def opened(data, model, pack=True, length=48):
    return open_batches(
        DataConfig.parse(data),
        Objective.parse({"name": "text_to_text", "pack": pack}),
        length=length,
        batch_size=8,
        seed=3,
        encoder_decoder=model == "encoder-decoder",
        prefix_lm=model == "prefix-lm",
    )


def digest(sources, model, pack):
    data = opened({"train": sources, "tokenizer": "chars"}, model, pack)
    batches = [data.batch(0), data.batch(1000), *data.eval_batches(2)]
    arrays = [(name, str(batch[name].dtype), batch[name].tolist()) for batch in batches for name in sorted(batch)]
    return hashlib.sha256(str([data.fingerprint, arrays]).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("model", "pack"), DIGESTS)
def test_examples_in_memory_and_in_shards_give_the_released_batches(model, pack, tmp_path, monkeypatch):
    sources = write_tables(tmp_path)
    assert digest(sources, model, pack) == DIGESTS[model, pack]
    monkeypatch.setattr("llm_jax.data.store.task_cache.WORTH_STORING", 0)
    monkeypatch.setattr("llm_jax.data.store.prepare.SHARD_BYTES", 1)
    monkeypatch.setattr("llm_jax.data.store.task_examples.CHUNK", 1000)
    monkeypatch.setattr("llm_jax.data.store.example_store._READ_AT_ONCE", 11)
    monkeypatch.setattr("llm_jax.data.batches.packing._AT_ONCE", 7)
    assert digest(sources, model, pack) == DIGESTS[model, pack]


def test_the_stored_sample_of_examples_still_opens():
    data = opened({"train": str(STORED), "task": "chat"}, "decoder", pack=False, length=96)
    batches = [data.batch(0), *data.eval_batches(1)]
    rows = [row for batch in batches for row in zip(batch["targets"], batch["weights"], strict=True) if row[1].any()]
    learned = {data.tokenizer.decode(targets[weights > 0], specials=True) for targets, weights in rows}
    assert learned == {"At six.</s>At seven.</s>", "Café.</s>", "No.</s>"}
    assert data.fingerprint == "180795fac10d4a6cc8492111631ee0b9"
