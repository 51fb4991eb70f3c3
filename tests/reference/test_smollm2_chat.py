"""SmolLM2-135M-Instruct's loss on packed conversations and its answers, against transformers in float32."""

import os
from pathlib import Path

import pytest

import llm_jax
from tests.chat_templates import turns
from tests.tiny_models import mesh_of

pytestmark = pytest.mark.reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def lm():
    return llm_jax.load(MODEL, mesh=mesh_of(), precision="float32")


def test_the_assistants_tokens_and_their_loss(lm, tmp_path):
    """The figures are those of transformers 5.27."""
    if not (folder := os.environ.get("LLM_JAX_TEST_DATA")):
        pytest.skip("LLM_JAX_TEST_DATA is not set")
    path = tmp_path / "ten.jsonl"
    path.write_bytes(b"\n".join(Path(folder, "chat_messages.jsonl").read_bytes().split(b"\n")[:10]))
    files = (f"data.train={path}", f"data.eval={path}")
    data = llm_jax.open_data("finetune/chat", f"init_from={MODEL}", *files, "length=1792", "batch_size=1")
    batches = data.held_out_batches()
    counts = [batch["weights"].sum() for batch in batches]
    assert sum(counts) == 4328
    nats = sum(lm.loss(batch) * count for batch, count in zip(batches, counts, strict=True))
    assert nats / 4328 == pytest.approx(2.2688, abs=1e-4)


def test_greedy_answers(lm):
    transformers = pytest.importorskip("transformers")
    conversations = [
        turns("What is the capital of France?"),
        turns("My name is Ada.", "Hello, Ada!", "What is my name?", system="Answer in one sentence."),
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    expected, stopped = [], False
    for conversation in conversations:
        prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(ids, skip_special_tokens=True))
        stopped |= len(ids) < 16
    del model
    assert stopped
    assert lm.chat(conversations, max_new_tokens=16) == expected
