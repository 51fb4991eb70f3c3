"""The planner without a compiler. test_estimates.py holds its estimates against the compilers' figures."""

import contextlib
import importlib.metadata
import importlib.util
import json
import math
import shlex
from pathlib import Path

import jax
import pytest

import llm_jax
from llm_jax.analysis.plan import gpu_compiler
from llm_jax.analysis.plan.compiled import Compiled
from llm_jax.models.build import annotated_params, build
from llm_jax.models.loss import loss_sums
from llm_jax.runs.run import Run
from llm_jax.sharding.axes import place
from llm_jax.sharding.chips import CHIPS, find_machine, machines
from llm_jax.sharding.memory import machine_under
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.estimates.workload import Choice, Share, Workload
from llm_jax.training.execution import execution_of
from tests.faults.runs import losses, set_up
from tests.faults.test_hosts import together
from tests.tiny_models import abstract_mesh, described, mesh_of


def layouts(command, *arguments):
    status, out, err = command("plan", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)["layouts"]


@pytest.mark.parametrize(
    ("name", "hardware"),
    [("t5-base", "v5e-16"), ("gpt3-175b", "v5p-1024"), ("llama3-8b", "h100-32"), ("llama-7b", "2xv6e-256")],
)
def test_every_layout_fits_and_is_one_that_train_accepts(command, name, hardware):
    found, machine = layouts(command, name, "steps=10", "--hardware", hardware), find_machine(hardware)
    times = [layout["step_seconds"] for layout in found]
    usable = 0.9 if machine.chip.platform == "gpu" else 0.85
    assert times == sorted(times) and all(0 < layout["mfu"] < 1 for layout in found)
    assert all(layout["peak_bytes"] <= usable * machine.chip.memory for layout in found)
    for layout in found[:: len(found) // 8 + 1]:
        recipe = llm_jax.load_recipe(name, *layout["overrides"])
        assert recipe.mesh.resolve(machine.devices, recipe.sharded_dimensions).model_dump() == layout["mesh"]
        assert (recipe.remat, recipe.microbatches, recipe.steps) == (layout["remat"], layout["microbatches"], 10)


def test_a_wide_t5_gets_tensor_parallelism_and_a_square_one_of_its_size_does_not():
    wide, square = (llm_jax.plan(name, hardware="v5p-256").layouts[0] for name in ("t5-11b", "t5-1.1-xxl"))
    assert (wide.mesh.tensor, square.mesh.tensor) == (8, 1)


def test_only_data_crosses_slices(command):
    assert {layout["mesh"]["data"] % 4 for layout in layouts(command, "t5-base", "--hardware", "4xv5e-16")} == {0}


def test_given_keys_are_held(command):
    found = layouts(command, "t5-11b", "mesh.tensor=2", "mesh.fsdp=-1", "remat=FULL", "--hardware", "v5p-128")
    assert {(layout["mesh"]["tensor"], layout["remat"]) for layout in found} == {(2, "full")}
    assert len({layout["mesh"]["fsdp"] for layout in found}) > 1 < len({layout["microbatches"] for layout in found})
    found = layouts(command, "t5-11b", "microbatches=4", "--hardware", "v5p-128")
    assert {layout["microbatches"] for layout in found} == {4}


def test_the_text_has_overrides_that_a_shell_reads_back(command):
    status, out, _ = command("plan", "llama-7b", "data.train=my $HOME; files/*.txt", "--hardware", "v5e-64")
    words = shlex.split(next(line for line in out.splitlines() if line.startswith("overrides")))
    assert status == 0 and "estimates" in out and "days" in out
    assert words[1] == "data.train=my $HOME; files/*.txt" and words[-1].startswith("microbatches=")


def test_state_and_traffic_are_those_worked_out_by_hand():
    plan = llm_jax.plan("llama-7b", "mesh.fsdp=16", "remat=full", "microbatches=1", "batch_size=16", hardware="v5e-16")
    (layout,), parameters, table = plan.layouts, 6_738_415_616, 32_000 * 4096
    assert layout.memory["weights"] + layout.memory["optimizer"] == pytest.approx(12 * parameters / 16, rel=1e-3)
    assert layout.memory["activations"] == 32 * 2048 * 4096 * 2
    # The layers are gathered twice and scattered once in 16 bits; the tables once each, one gradient in float32.
    sent = (3 * 2 * (parameters - 2 * table) + (2 + 2 + 2 + 4) * table) * 15 / 16
    assert layout.traffic == {"data": 0, "fsdp": pytest.approx(sent, rel=1e-3), "tensor": 0}


@pytest.mark.parametrize("remat", ["full", "attention", "projections", "none"])
@pytest.mark.parametrize("name", ["t5-base", "llama3.2-1b"])
def test_kept_activations_are_those_that_autodiff_keeps(name, remat):
    rows, layers = 7, 3  # No other side has these sizes.
    recipe = llm_jax.load_recipe(
        name, f"model.num_layers={layers}", f"batch_size={rows}", "length=512", f"remat={remat}"
    )
    shapes = place(annotated_params(recipe.model), abstract_mesh(MeshConfig(fsdp=1)))
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)
    batch = {key: jax.ShapeDtypeStruct(*shape) for key, shape in recipe.batch_shapes.items()}

    def residuals(params, batch):
        module = build(recipe.model, execution_of(recipe))
        return jax.vjp(lambda p: loss_sums(module, p, batch, jax.random.key(0), 0).total, params)[1]

    recipe = recipe.replace(precision="bfloat16", scan_layers=True)
    kept = [x for x in jax.tree.leaves(jax.eval_shape(residuals, params, batch)) if x.shape[:2] == (layers, rows)]
    share = Share(Workload.of(recipe, machine_under(mesh_of()).chip), Choice(1, 1, 1, remat, 1))
    estimate = sum(share.stack_bytes(stack, remat) for stack in share.stacks)
    assert estimate == pytest.approx(sum(x.size * x.dtype.itemsize for x in kept), rel=0.03)


def test_when_nothing_fits_the_smallest_machine_that_does_is_named(command):
    status, out, err = command("plan", "llama-33b", "--hardware", "v5e-8")
    assert (status, out) == (2, "") and "Nothing fits on v5e-8" in err
    smallest = find_machine(err.split()[-1].rstrip("."))
    assert layouts(command, "llama-33b", "--hardware", smallest.name)
    assert command("plan", "llama-33b", "--hardware", f"v5e-{smallest.devices // 2}")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama-7b", "mesh.data=64", "--hardware", "v5e-64"], "Leave those keys to the planner"),
        (["t5-base", "mesh.tensor=8", "--hardware", "v5e-16"], "model.num_kv_heads = 12"),
        (["t5-base", "batch_size=3", "--hardware", "v5e-16"], "batch_size = 3"),
        (["t5-base", "--hardware", "v5-16"], "Unknown chip"),
        (["t5-base", "--hardware", "9999xv5e-256"], "more than the limit"),
        (["t5-base", "--hardware", "v5e"], "such as v5e-16"),
        (["t5-base", "--hardware", "h100-8", "--hlo", "."], "is a folder"),
        (["t5-base", "--hardware", "h100-8", "--hlo", __file__], "which is no compiled program"),
        (["t5-base", "--hardware", "h100-8", "--hlo", f"{__file__}/step.hlo"], "Cannot write"),
    ],
)
def test_mistakes_get_one_message(command, arguments, message):
    status, out, err = command("plan", *arguments)
    assert (status, out) == (2, "") and message in err


def test_verify_names_the_package_that_it_lacks(command, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "libtpu" else find(name, *rest)
    )
    status, _, err = command("plan", "t5-base", "--hardware", "v5e-16", "--verify")
    assert status == 2 and "jax[tpu]" in err


def test_verify_names_the_command_that_installs_the_gpu_compiler(command, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: iter(()))
    status, _, err = command("plan", "t5-base", "--hardware", "h100-8", "--verify")
    assert status == 2 and "pip install 'jax[cuda13]'" in err


def test_a_compiled_step_that_a_gpu_cannot_hold_is_an_error_and_its_program_is_kept(command, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_compiler, "require_compiler", lambda: None)
    monkeypatch.setattr(gpu_compiler, "compile_step", lambda *_: Compiled(79 * 2**30, [], False, 0, {}, "HloModule a"))
    status, _, err = command("plan", "gpt3-small", "--hardware", "h100-1", "--hlo", tmp_path / "new/step.hlo")
    assert status == 1 and "needs 79 GiB a GPU" in err
    assert (tmp_path / "new/step.hlo").read_text() == "HloModule a"


def test_the_first_row_is_the_recipe_as_written_and_says_whether_it_fits(command):
    status, out, _ = command("plan", "llama/7b", "--hardware", "v5e-64", "mesh.data=-1", "mesh.fsdp=-1")
    first, second = (line.split() for line in out.splitlines()[4:6])
    assert status == 0 and first[:5] == ["as", "written", "64", "1", "1"] and "no" in first
    assert second[0] == "fastest" and "yes" in second and "! As written: Does not fit" in out
    report = llm_jax.plan("llama/7b", hardware="v5e-64").to_dict()
    assert report["as_written"]["mesh"] == {"data": 1, "fsdp": 64, "tensor": 1}
    assert report["as_written"] in report["layouts"] and report["verdict"]["fits"]


def test_a_recipe_that_the_machine_cannot_take_still_gets_its_layouts():
    plan = llm_jax.plan("llama/7b", "batch_size=48", hardware="h100-24")
    assert plan.as_written is None and "does not run here" in str(plan)
    assert {layout.mesh.data % 3 for layout in plan.layouts} == {0}


@pytest.mark.parametrize(
    ("preset", "words", "hardware", "mesh"),
    [
        ("t5-base", [], "h100-8", (8, 1, 1)),
        ("t5-11b", [], "h100-32", (1, 4, 8)),
        ("t5-11b", [], "h100-4", (1, 4, 1)),
        ("llama3-70b", ["mesh.fsdp=256"], "v5p-512", (1, 256, 1)),
    ],
)
def test_a_preset_and_its_recipe_get_one_mesh_from_inspect_and_plan(preset, words, hardware, mesh):
    for name in (preset, preset.replace("-", "/", 1)):
        assert llm_jax.plan(name, *words, hardware=hardware).as_written.mesh.sizes == mesh
        assert tuple(llm_jax.inspect(name, *words, hardware=hardware).mesh.values()) == mesh


def test_a_config_and_a_loaded_model_are_planned_as_the_stored_model_is():
    stored = Path(__file__).parents[1] / "stored/model-1"
    loaded = llm_jax.load(stored)
    plans = [llm_jax.plan(source, "batch_size=8", hardware="h100-2") for source in (stored, loaded, loaded.config)]
    assert plans[0].layouts == plans[1].layouts == plans[2].layouts and plans[2].recipe.model == loaded.config


@pytest.mark.parametrize(
    ("words", "hardware", "kernels"),
    [
        ("t5-base", "h100-8", {"encoder": "cudnn", "decoder": "cudnn", "cross": "cudnn"}),
        ("t5-base", "v5e-16", {"encoder": "pallas", "decoder": "pallas", "cross": "splash"}),
        ("gpt3-small precision=float32", "h100-8", {"decoder": "blocked"}),
    ],
)
def test_each_layout_names_its_attention_kernels(command, words, hardware, kernels):
    assert all(layout["attention"] == kernels for layout in layouts(command, *words.split(), "--hardware", hardware))


def test_tokens_a_second_and_chip_hours_follow_from_the_step(command):
    best = layouts(command, "gpt3-small", "steps=7200", "--hardware", "h100-8")[0]
    assert best["tokens_per_second"] * best["step_seconds"] == pytest.approx(256 * 2048)
    assert best["chip_hours"] == pytest.approx(16 * best["step_seconds"])


def test_tensor_across_nodes_is_slower_and_gets_a_warning():
    within, across = (llm_jax.plan("t5-11b", f"mesh.tensor={size}", hardware="h100-32") for size in (8, 16))
    assert "crosses nodes" in str(across) and "crosses nodes" not in str(within)

    def rate(layout):
        return layout.traffic["tensor"] / layout.seconds["tensor"]

    assert rate(across.layouts[0]) < 0.7 * rate(within.layouts[0])


@pytest.mark.parametrize(("fraction", "gib"), [("0.5", 36), ("0.95", 68.4)])
def test_plan_and_auto_fill_the_same_share_of_the_memory_fraction(monkeypatch, fraction, gib):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction)
    plan = llm_jax.plan("gpt3-medium", hardware="h100-1")
    assert plan.verdict.usable_bytes == pytest.approx(gib * 2**30)
    assert 0.8 * gib * 2**30 < max(layout.peak_bytes for layout in plan.layouts) <= gib * 2**30
    auto = settings_to_try(plan.recipe, abstract_mesh(MeshConfig(fsdp=1), described(plan.machine.chip.device_kind)))[0]
    assert (auto.remat, auto.microbatches) == (plan.layouts[0].remat, plan.layouts[0].microbatches)


def test_machines_go_by_their_vendors_names():
    sizes = {name: find_machine(name).devices for name in ("v4-8", "v5p-128", "v5litepod-16", "H100-64", "4xv6e-256")}
    assert list(sizes.values()) == [4, 64, 16, 64, 1024]
    assert [find_machine(name).torus for name in ("v5e-32", "v4-32", "v5p-512")] == [(4, 8), (2, 2, 4), (4, 8, 8)]
    for chip in CHIPS.values():
        for machine in list(machines(chip))[:12]:
            assert find_machine(machine.name) == machine
            assert chip.platform != "tpu" or math.prod(machine.torus) == machine.chips


@pytest.fixture
def folder(tmp_path):
    set_up(tmp_path)
    with contextlib.chdir(tmp_path):
        yield tmp_path


@pytest.mark.slow
def test_train_takes_mesh_auto_and_resumes_with_it(command, folder):
    with (folder / "recipe.yaml").open("a") as recipe:
        recipe.write("mesh: auto\n")
    # The default mesh, fsdp over all 8 devices, would be refused for this batch.
    status, _, err = command("train", "recipe.yaml", "batch_size=4", "steps=2")
    assert status == 0 and "mesh=auto chose" in err and Run(folder / "run").read_config()["mesh"]["tensor"] == 2
    status, _, err = command("train", "run/config.yaml", "mesh=auto", "mesh.data=4", "remat=full", "steps=3")
    assert status == 0 and "Resuming from step 2" in err
    assert "chose mesh.data=4 mesh.fsdp=1 mesh.tensor=2 remat=full" in err
    assert [step for step, _ in losses()] == [1, 2, 3]
    assert llm_jax.load_recipe("recipe.yaml", "batch_size=4").mesh.tensor == 2


@pytest.mark.slow
def test_two_processes_agree_on_mesh_auto(folder):
    leader, other = together("train", "recipe.yaml", "mesh=auto", "steps=2", devices=2)
    assert leader[0] == other[0] == 0, (leader, other)
    assert "mesh=auto chose" in leader[2] and math.prod(Run(folder / "run").read_config()["mesh"].values()) == 4
