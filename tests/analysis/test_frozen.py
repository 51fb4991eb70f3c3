"""`inspect`, `plan` and `auto` on recipes that train only some weights."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import llm_jax
from llm_jax.runs.run import Run
from llm_jax.sharding.memory import bytes_per_device
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.state import abstract_state
from llm_jax.training.step import trace_train_step
from tests.tiny_models import abstract_mesh, described, mesh_of, tiny_config, write_folder

H100 = described("NVIDIA H100 80GB HBM3")
LORA = ("llama3/8b", "lora.rank=8", "batch_size=4", "length=4096")


def test_the_bytes_are_those_of_the_state_that_a_run_would_hold():
    report = llm_jax.inspect(*LORA, "mesh.tensor=2", hardware="h100-8")
    state = abstract_state(llm_jax.load_recipe(*LORA), abstract_mesh(MeshConfig(fsdp=4, tensor=2), H100))
    assert report.bytes_per_device == {
        "weights": bytes_per_device([state["params"], state["frozen"]]),
        "gradients": bytes_per_device(state["params"]),
        "optimizer": bytes_per_device(state["optimizer"]),
    }
    assert report.verdict.memory["weights"] == report.bytes_per_device["weights"]
    widths = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    figures = report.to_dict()
    assert (figures["parameters"], figures["trained_parameters"]) == (8_030_261_248, 32 * 8 * widths)
    assert all(leaf["frozen"] != ("lora" in leaf["path"]) for leaf in figures["leaves"])
    assert "(20,971,520 trained)" in str(report) and re.search(r"\nembedding/table .* bfloat16 .* frozen", str(report))


def test_a_recipe_that_freezes_nothing_says_nothing_of_it():
    report = llm_jax.inspect("llama3/8b", hardware="h100-8")
    assert not re.search("frozen|trained|active_", str(report) + json.dumps(report.to_dict()))


def test_a_stack_that_is_partly_frozen_is_shown_in_its_two_parts():
    report = llm_jax.inspect("t5/base", "freeze=decoder/layers/0-3,decoder/layers/7", hardware="h100-8")
    down = [(leaf.path, leaf.shape[0], leaf.dtype, leaf.frozen) for leaf in report.leaves if "/down/" in leaf.path]
    assert down == [
        ("encoder/layers/feed_forward/down/kernel", 12, "float32", False),
        ("decoder/layers/feed_forward/down/kernel[0-3,7]", 5, "bfloat16", True),
        ("decoder/layers/feed_forward/down/kernel[4-6,8-11]", 7, "float32", False),
    ]
    a_layer = 8 * 768 * 768 + 2 * 768 * 3072 + 3 * 768
    assert report.parameters - report.trained_parameters == 5 * a_layer


@pytest.mark.parametrize(
    ("name", "words"),
    [("llama3.2-1b", "lora.rank=64"), ("t5-1.1-base", "freeze=encoder"), ("t5-1.1-base", "freeze=encoder,embedding")],
)
def test_flops_are_what_xla_counts(name, words):
    """Below its lowest trained weights XLA spares a few more products, which so shallow a model shows."""
    overrides = ("model.num_layers=2", "model.vocab_size=1024", "length=128", "batch_size=64", "remat=none", words)
    counted = trace_train_step(llm_jax.load_recipe(name, *overrides), mesh_of()).lower().cost_analysis()["flops"]
    stated = 64 * 128 * llm_jax.inspect(name, *overrides).costs["training_flops_per_token"]
    assert stated == pytest.approx(counted, rel=0.05)


def test_plan_and_auto_fit_on_one_gpu_with_lora_what_does_not_fit_without(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    best = llm_jax.plan(*LORA, hardware="h100-1").layouts[0]
    auto = settings_to_try(llm_jax.load_recipe(*LORA), abstract_mesh(MeshConfig(fsdp=1), H100))[0]
    assert (auto.remat, auto.microbatches) == (best.remat, best.microbatches) and best.remat != "full"
    assert not llm_jax.inspect(*LORA, "lora=null", hardware="h100-1").verdict.fits


def test_only_the_adapters_gradients_cross_the_mesh():
    layout = llm_jax.plan(*LORA, "mesh.data=4", "microbatches=1", hardware="h100-4").layouts[0]
    assert layout.traffic["data"] == 2 * 20_971_520 * 2 * 3 // 4  # an all-reduce, in 16 bits


def test_a_lora_run_has_its_checkpoints_weights_as_the_trained_ones():
    run = Path(__file__).parents[1] / "stored/lora-1/run"
    report, saved = llm_jax.inspect(run), Run(run).read_summary(max(Run(run).saved_steps()))["specs"]
    trained = {f"params/{leaf.path.partition('[')[0]}" for leaf in report.trained_leaves}
    assert trained == {path for path in saved if path.startswith("params/")} and len(trained) < len(report.leaves)
    assert llm_jax.plan(run, hardware="h100-1").layouts[0].memory["optimizer"] == 2 * 4 * report.trained_parameters


def test_pefts_adapter_is_shown_on_its_base(tmp_path):
    config = tiny_config("llama", num_layers=2)
    write_folder(config, tmp_path / "base")
    module = "base_model.model.model.layers.1.mlp.up_proj"
    shapes = {f"{module}.lora_A.weight": (3, config.d_model), f"{module}.lora_B.weight": (config.d_ff, 3)}
    arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    safetensors.numpy.save_file(arrays, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 3, "base_model_name_or_path": str(tmp_path / "base")}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    for name in (adapter, f"{tmp_path / 'base'}+{adapter}"):
        report = llm_jax.inspect(name)
        assert report.trained_parameters == sum(array.size for array in jax.tree.leaves(arrays))
        assert [leaf.path.partition("feed_forward/")[2] for leaf in report.trained_leaves] == [
            *("up/lora_a/kernel[1]", "up/lora_b/kernel[1]")
        ]
    merged, base = llm_jax.inspect(adapter, "lora=null", "freeze=[]"), llm_jax.inspect(tmp_path / "base")
    assert merged.leaves == base.leaves
