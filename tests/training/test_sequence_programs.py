"""Steps with `mesh.sequence`, as they are lowered for a TPU and compiled for H100s."""

import re

import pytest

from llm_jax import load_recipe
from llm_jax.analysis.plan.gpu_compiler import compile_step
from llm_jax.sharding.chips import CHIPS
from llm_jax.training.step import trace_train_step
from tests.tiny_models import abstract_mesh, described


def test_t5_on_a_tpu_calls_the_fused_kernels_on_a_few_heads_of_whole_rows():
    mesh = ("mesh.data=1", "mesh.fsdp=2", "mesh.sequence=4", "mesh.tensor=2")
    recipe = load_recipe("t5-base", "model.num_layers=1", "batch_size=4", "microbatches=1", "remat=none", *mesh)
    traced = trace_train_step(recipe, abstract_mesh(recipe.mesh, described("TPU v5p")))
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "relative_attention_bias_grad" in program and "splash_mha" in program
    assert re.search(r"all_to_all.*\(tensor<4x3x128x64xbf16>\) -> tensor<1x3x512x64xbf16>", program)


@pytest.mark.gpu_compiler
def test_llama_at_its_full_length_fits_16_h100s_and_only_attention_sees_whole_rows():
    settings = ("batch_size=2", "length=131072", "mesh.fsdp=2", "mesh.sequence=8", "remat=full", "microbatches=1")
    compiled = compile_step(load_recipe("llama3.1/8b", *settings), "h100-16")
    assert compiled.peak_bytes < CHIPS["h100"].memory / 3
    assert compiled.involuntary_rematerializations == 0
    whole_in_length = set(re.findall(r"\w+\[(?:\d+,)*131072(?:,\d+)*\]", compiled.hlo))
    assert whole_in_length == {"bf16[1,131072,4,128]", "bf16[1,131072,1,128]"}  # a device's query and key heads
