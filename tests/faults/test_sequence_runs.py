"""A run whose rows are cut along their length: on two hosts, resumed on another mesh, and then used."""

import numpy as np
import pytest

import llm_jax
from tests.faults.runs import losses, rows
from tests.faults.test_hosts import together


@pytest.mark.slow
def test_a_row_spans_two_processes_and_the_run_resumes_and_generates_on_another_mesh(whole):
    leader, other = together("train", "recipe.yaml", "mesh.sequence=4", "steps=4", devices=2)
    assert leader[0] == other[0] == 0 and "sequence=4" in leader[2], (leader, other)
    resumed = llm_jax.train("recipe.yaml", "mesh.sequence=2", "mesh.tensor=2")
    np.testing.assert_allclose(losses(), losses(whole), atol=1e-5, rtol=0)
    assert rows()[-1]["eval_loss"] == pytest.approx(rows(whole)[-1]["eval_loss"], abs=1e-5)

    assert resumed.mesh.shape["sequence"] == 2
    prompts = ["1 4 9 16 25", "36"]
    assert resumed.generate(prompts, max_new_tokens=5) == llm_jax.load(whole).generate(prompts, max_new_tokens=5)
