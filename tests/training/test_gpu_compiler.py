"""Steps lowered and compiled for an H100 that is not here: `pytest -m gpu_compiler`, with the `cuda` extra."""

import json
import re

import jax
import pytest

from benchmarks.described_gpus import h100_mesh, without_cudnn
from benchmarks.kernel_times import kernel_seconds
from llm_jax import load_recipe
from llm_jax.sharding.chips import CHIPS
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training import compilation
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.estimates.peak_memory import peak_bytes
from llm_jax.training.estimates.workload import Choice, Share, Workload
from llm_jax.training.step import trace_train_step

pytestmark = pytest.mark.gpu_compiler
T5 = ("t5/base", "model.num_layers=1", "batch_size=40")


def lowered(gpus, *words):
    recipe = load_recipe(*words)
    return trace_train_step(recipe, h100_mesh(recipe, gpus)).lower()


def cudnn_calls(program):
    return sorted(re.findall(r"__cudnn\$fmha(\w+)", program))


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize(
    "rows", ["", "objective.name=text_to_text", "objective.name=text_to_text objective.pack=false"]
)
def test_all_three_of_t5s_attentions_call_cudnn_and_no_scores_are_held(rows, gpus):
    program = lowered(gpus, *T5, *rows.split()).as_text()
    assert cudnn_calls(program) == [
        *["ScaleBiasSoftmax"] * 2,
        *["ScaleBiasSoftmaxBackward"] * 2,
        "Softmax",
        "SoftmaxBackward",
    ]
    assert "<1x12x512x512xbf16>" in program
    assert not re.search(r"<(40|5)x(12x|1x)?(114|128|512)x(114|512)x", program)
    assert ("PADDING" in program) == ("pack=false" in rows)


def test_the_search_for_scores_finds_those_of_plain_attention():
    assert re.search(r"<40x12x512x512x", lowered(1, *T5, "attention=plain").as_text())


@pytest.mark.parametrize(("remat", "forward_passes"), [("projections", 3), ("attention", 3), ("full", 6)])
def test_remat_keeps_cudnns_results(remat, forward_passes):
    calls = cudnn_calls(lowered(1, *T5, f"remat={remat}", "scan_layers=true").as_text())
    assert sum(not call.endswith("Backward") for call in calls) == forward_passes


def compiled(gpus, *words):
    jax.clear_caches()  # Earlier tests traced the real cuDNN.
    with without_cudnn():
        return lowered(gpus, *words).compile({"xla_gpu_enable_triton_gemm": False})


def test_all_of_a_layers_products_are_cublas_float8_kernels():
    program = compiled(1, "llama3.2/1b", "model.num_layers=1", "batch_size=2", "length=2048", "precision=float8")
    assert program.as_text().count('custom_call_target="__cublas$lt$matmul$f8"') == 7 * 3


@pytest.mark.parametrize(("gpus", "words"), [(1, "gpt3/small"), (8, "llama3/8b model.num_layers=4 mesh.tensor=2")])
def test_what_auto_takes_fits_and_is_within_15_percent_of_its_estimate(gpus, words):
    recipe = load_recipe(*words.split())
    mesh = h100_mesh(recipe, gpus)
    chosen = settings_to_try(recipe, mesh)[0]
    share = Share(
        Workload.of(recipe, CHIPS["h100"]), Choice.on(MeshConfig(**mesh.shape), chosen.remat, chosen.microbatches)
    )
    needed = compilation.peak_bytes(compiled(gpus, *words.split()))
    assert needed <= CHIPS["h100"].memory and peak_bytes(share) == pytest.approx(needed, rel=0.15)


def test_plan_verifies_a_layout_on_two_nodes_and_keeps_its_program(command, tmp_path):
    words = ("llama3/8b", "model.num_layers=4", "mesh.tensor=2", "mesh.fsdp=8", "remat=full", "--hardware", "h100-16")
    status, out, err = command("plan", *words, "--hlo", tmp_path / "step.hlo", "--json")
    assert status == 0, err
    best, seconds = json.loads(out)["layouts"][0], kernel_seconds((tmp_path / "step.hlo").read_text())
    assert best["peak_bytes"] == pytest.approx(best["compiled_peak_bytes"], rel=0.1)
    assert best["traffic_bytes"] == pytest.approx(best["compiled_traffic_bytes"], rel=0.2)
    assert best["seconds"]["compute"] == pytest.approx(seconds["products"], rel=0.2)
    assert best["seconds"]["memory"] == pytest.approx(seconds["other"], rel=0.2)
    assert best["involuntary_rematerializations"] == 0


@pytest.mark.parametrize("hardware", ["a10g-1", "b200-2"])
def test_plan_verifies_on_other_gpus(command, hardware):
    status, out, err = command("plan", "llama/tiny", "model.num_layers=1", "--hardware", hardware, "--verify")
    assert status == 0 and "The GPU compiler accepts it" in out, err
