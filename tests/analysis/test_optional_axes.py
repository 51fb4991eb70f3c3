"""`inspect` and `plan` with `mesh.expert` and `mesh.sequence`. test_estimates.py has the compiler's figures."""

import json

import jax
import numpy as np
import pytest

import llm_jax
from llm_jax.analysis.plan.collectives import read_collectives, sent_bytes
from llm_jax.sharding.mesh import make_mesh
from llm_jax.training.state import abstract_state

MIXTRAL = ("mixtral/8x7b", "batch_size=64", "length=4096")


@pytest.fixture(autouse=True)
def as_the_commands_set_it(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")


@pytest.mark.parametrize("sizes", ["fsdp: 2, expert: 2, sequence: 2", "fsdp: 1, expert: 4, tensor: 2"])
def test_shards_are_those_of_live_arrays(sizes):
    words = ("switch/tiny", "model.vocab_size=300", f"mesh={{{sizes}}}")
    recipe, report = llm_jax.load_recipe(*words), llm_jax.inspect(*words)
    shapes = abstract_state(recipe, make_mesh(recipe.mesh))["params"]
    live = llm_jax.inspect(jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape), leaf.sharding), shapes))
    assert [(leaf.shard_shape, leaf.cuts) for leaf in report.leaves] == [
        (leaf.shard_shape, leaf.cuts) for leaf in live.leaves
    ]
    assert list(report.mesh.items()) == list(live.mesh.items())


def test_active_parameters_are_those_of_a_dense_model_as_wide_as_a_tokens_experts():
    report = llm_jax.inspect("mixtral-8x7b").to_dict()
    routers = 32 * 8 * 4096
    dense = llm_jax.inspect("mistral-7b", f"model.d_ff={2 * 14336}")
    assert report["active_parameters"] == dense.parameters + routers
    assert (round(report["parameters"] / 1e8), round(report["active_parameters"] / 1e8)) == (467, 129)
    assert report["costs"]["flops_6nd"] == 6 * report["active_parameters"] * report["costs"]["tokens"]


def test_a_plan_has_the_active_parameters_beside_the_total():
    plan = llm_jax.plan("switch/base-8", hardware="h100-1")
    sparse, dense = plan.to_dict(), llm_jax.plan("t5-base", hardware="h100-1").to_dict()
    routers = 12 * 8 * 768
    assert sparse["active_parameters"] == dense["parameters"] + routers and "active_parameters" not in dense
    assert round(sparse["parameters"] / 1e6) == 619
    assert f"{sparse['parameters']:,} ({sparse['active_parameters']:,} active)" in str(plan)


@pytest.mark.parametrize(
    ("words", "gpus", "axis"),
    [(MIXTRAL, 32, "expert"), (("llama3.1/8b", "batch_size=2", "length=131072"), 16, "sequence")],
)
def test_the_best_layout_has_the_axis_and_every_layouts_overrides_give_it(words, gpus, axis):
    plan = llm_jax.plan(*words, hardware=f"h100-{gpus}")
    assert plan.layouts[0].mesh.shape[axis] == 8 and axis in str(plan).splitlines()[3]
    by_mesh = {layout.mesh: layout for layout in plan.layouts}
    assert any(axis not in mesh.names for mesh in by_mesh)
    for mesh, layout in by_mesh.items():
        recipe = llm_jax.load_recipe(words[0], *layout.overrides)
        assert recipe.mesh.resolve(gpus, recipe.sharded_dimensions) == mesh


def test_an_axis_that_the_machine_cannot_take_is_switched_off_in_the_overrides():
    plan = llm_jax.plan("mixtral/8x7b", "model.num_layers=2", "batch_size=8", hardware="h100-2")
    assert "mesh.expert=1" in plan.notes[0]
    for layout in plan.layouts[::8]:
        assert llm_jax.load_recipe("mixtral/8x7b", *layout.overrides).mesh == layout.mesh


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("batch_size=8", {1}),
        ("batch_size=8 mesh.sequence=-1", {1, 2, 4, 8}),
        ("batch_size=8 mesh.sequence=2", {2}),
        ("batch_size=8 length=16384", {1, 2, 4, 8}),
        ("batch_size=1 model.num_kv_heads=2", {4, 8}),  # Nothing else can use eight devices.
    ],
)
def test_rows_are_cut_if_they_are_long_if_it_is_asked_for_or_if_nothing_else_fits(words, sizes):
    plan = llm_jax.plan("llama3.2/1b", *words.split(), hardware="h100-8")
    assert {layout.mesh.sequence for layout in plan.layouts} == sizes


def test_the_all_to_alls_are_those_worked_out_by_hand():
    def sent(axis, rows, *words):
        keys = (f"mesh.{axis}=8", "remat=none", "microbatches=1", f"batch_size={rows}", "model.num_layers=2")
        return llm_jax.plan(*words, *keys, hardware="h100-8").layouts[0].traffic[axis]

    # Doubling the length adds only to the all-to-alls. Each device keeps an eighth of what it trades.
    more = sent("sequence", 1, "llama3.1/8b", "length=4096") - sent("sequence", 1, "llama3.1/8b", "length=2048")
    assert more == 2 * 2 * (2048 // 8) * (2 * 32 + 2 * 8) * 128 * 2 * 7 // 8  # layers, passes, tokens, heads, bytes
    more = sent("expert", 8, "mixtral/8x7b", "length=4096") - sent("expert", 8, "mixtral/8x7b", "length=2048")
    assert 1 <= more / (2 * 5 * 2048 * 2 * 4096 * 2 * 7 / 8) <= 1.25  # layers, trips, tokens, choices; and padding


def test_an_all_to_all_along_two_axes_sends_all_of_its_array_along_each():
    hlo = "ENTRY %main (x: f32[64]) -> f32[64] {\n  %y = f32[64]{0} all-to-all(%x), replica_groups={{0,1,2,3}}\n}"
    assert sent_bytes(hlo, {"expert": 2, "sequence": 2}) == {"expert": 128, "sequence": 128}


@pytest.mark.parametrize("pairs", ["{0,0},{1,1}", ""])
def test_a_permutation_that_moves_nothing_is_no_collective(pairs):
    hlo = f"  %y = f32[64]{{0}} collective-permute(%x), source_target_pairs={{{pairs}}}"
    assert read_collectives(hlo, {"expert": 2}) == []


@pytest.mark.parametrize(
    ("words", "fault", "nearest"),
    [
        ("mixtral/8x7b mesh.expert=16", "does not divide model.num_experts = 8", "mesh.expert=8"),
        ("mixtral/8x7b mesh.expert=3", "does not divide model.num_experts = 8", "mesh.expert=4"),
        ("llama3/8b mesh.sequence=4 length=8190", "does not divide length = 8190", "mesh.sequence=2"),
        ("llama3/8b mesh.expert=2", "Set model.num_experts", "mesh.expert=1"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_the_nearest_that_does(command, words, fault, nearest):
    status, out, err = command("plan", *words.split(), "--hardware", "h100-32")
    assert (status, out) == (2, "") and fault in err and f"The nearest that suits it is {nearest}." in err


@pytest.mark.gpu_compiler
def test_verify_attributes_the_all_to_alls_and_counts_the_loops_over_tiles(command):
    mesh = "mesh={data: 1, fsdp: 1, expert: 4, sequence: 2, tensor: 1}"
    words = (*MIXTRAL, "model.num_layers=2", "batch_size=8", "remat=full", "microbatches=1", mesh)
    status, out, err = command("plan", *words, "--hardware", "h100-8", "--verify", "--json")
    assert status == 0, err
    best = json.loads(out)["layouts"][0]
    trades = {tuple(each["axes"]) for each in best["collectives"] if each["kind"] == "all-to-all"}
    assert trades == {("expert",), ("sequence",)} and best["involuntary_rematerializations"] == 0
    assert best["traffic_bytes"] == pytest.approx(best["compiled_traffic_bytes"], rel=0.1)
    assert best["peak_bytes"] == pytest.approx(best["compiled_peak_bytes"], rel=0.1)
