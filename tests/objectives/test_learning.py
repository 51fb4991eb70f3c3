"""Each objective learns in a shortened run of a tiny recipe, which ends with a sample."""

import re
from pathlib import Path

import pytest

from tests.faults.runs import rows

TEXT = "the quick brown fox jumps over a lazy dog. " * 200
SHORT = ["data={train: text.txt, tokenizer: bytes}", "steps=60", "length=24", "batch_size=8", "eval.batches=4"]
SHORT += ["optimizer.warmup_steps=5", "model.num_layers=1", "run_dir=run"]
NAMES = ["iid_denoising", "bert_style", "mass_style", "deshuffling", "ul2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "overrides"),
    [
        *(("t5/tiny", name, []) for name in NAMES),
        ("t5/tiny", "iid_drop", ["steps=600"]),  # Nothing marks the gaps, so it is the slowest to learn.
        ("llama/tiny", "span_corruption", ["model.prefix_lm=true"]),
    ],
)
def test_it_beats_a_unigram_model(folder, command, recipe, name, overrides):
    Path("text.txt").write_text(TEXT)
    status, sample, err = command("train", recipe, *SHORT, f"objective.name={name}", *overrides)
    assert status == 0 and "Warning" not in err, err
    unigram = float(re.search(r"held-out loss of (\d+\.\d+)", err)[1])
    assert rows()[-1]["eval_loss"] < 0.9 * unigram < rows()[0]["loss"]
    assert re.search(r"\[.+\]", sample)
