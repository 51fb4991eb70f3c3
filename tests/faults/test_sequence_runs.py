"""A run that goes on with its rows cut along their length, and is then used on that mesh."""

import numpy as np
import pytest

import llm_jax
from tests.faults.runs import losses, rows


@pytest.mark.slow
def test_a_run_resumes_evaluates_and_generates_with_cut_rows(unfinished, whole):
    resumed = llm_jax.train("recipe.yaml", "mesh.sequence=4")
    assert dict(resumed.mesh.shape) == {"data": 1, "fsdp": 2, "sequence": 4, "tensor": 1}
    np.testing.assert_allclose(losses(), losses(whole), atol=1e-5, rtol=0)
    assert rows()[-1]["eval_loss"] == pytest.approx(rows(whole)[-1]["eval_loss"], abs=1e-5)
    prompts = ["1 4 9 16 25", "36"]
    assert resumed.generate(prompts, max_new_tokens=5) == llm_jax.load(whole).generate(prompts, max_new_tokens=5)
