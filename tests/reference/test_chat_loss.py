"""The loss on packed conversations, against the figures that transformers 5.27 gives in float32."""

import os
from pathlib import Path

import pytest

import llm_jax
from tests.tiny_models import mesh_of

pytestmark = pytest.mark.reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_assistants_tokens_and_their_loss(tmp_path):
    if not (folder := os.environ.get("LLM_JAX_TEST_DATA")):
        pytest.skip("LLM_JAX_TEST_DATA is not set")
    path = tmp_path / "ten.jsonl"
    path.write_bytes(b"\n".join(Path(folder, "chat_messages.jsonl").read_bytes().split(b"\n")[:10]))
    lm = llm_jax.load(MODEL, mesh=mesh_of(), precision="float32")
    files = (f"data.train={path}", f"data.eval={path}")
    data = llm_jax.open_data("finetune/chat", f"init_from={MODEL}", *files, "length=1792", "batch_size=1")
    batches = data.held_out_batches()
    counts = [batch["weights"].sum() for batch in batches]
    assert sum(counts) == 4328
    nats = sum(lm.loss(batch) * count for batch, count in zip(batches, counts, strict=True))
    assert nats / 4328 == pytest.approx(2.2688, abs=1e-4)
