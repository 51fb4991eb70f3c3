"""A sparse step compiled for H100s that are not here: `pytest -m gpu_compiler`, with the `cuda` extra."""

import pytest

from benchmarks.described_gpus import h100_mesh, without_cudnn
from llm_jax import load_recipe
from llm_jax.analysis.plan.collectives import read_collectives
from llm_jax.training.step import trace_train_step

pytestmark = pytest.mark.gpu_compiler
D_FF = 1280  # No other array has a side of this size.


def test_tokens_travel_to_the_experts_and_no_matrix_of_theirs_moves():
    shape = f"model.num_layers=2 model.d_model=256 model.num_heads=8 model.d_ff={D_FF} model.num_experts=16"
    step = "model.router_jitter=0.01 batch_size=8 length=512 mesh.expert=8 mesh.fsdp=1 microbatches=1 remat=full"
    recipe = load_recipe("mixtral/8x7b", *shape.split(), *step.split())
    with without_cudnn():
        hlo = trace_train_step(recipe, h100_mesh(recipe, 8)).lower().compile().as_text()
    collectives = read_collectives(hlo, recipe.mesh.shape)
    assert f"[256,{D_FF}]" in hlo
    assert [each for each in collectives if D_FF in each.shape] == []
    tiles = [each for each in collectives if each.kind == "all-to-all" and each.shape == (512, 256)]
    assert [each.axes for each in tiles] == [("expert",)] * 5  # two in the forward pass, and three in the backward
