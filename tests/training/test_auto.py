"""`remat=auto` and `microbatches=auto`, for chips that are only described."""

import pytest

import llm_jax
from llm_jax import load_recipe
from llm_jax.sharding.chips import chip_of
from llm_jax.training.auto.step_settings import settings_to_try
from llm_jax.training.estimates.peak_memory import peak_bytes, usable_bytes
from llm_jax.training.estimates.workload import Choice, Share, Workload
from llm_jax.training.execution import scans_layers
from llm_jax.training.recipes.files import shipped_recipes
from llm_jax.training.recipes.recipe import Recipe
from tests.tiny_models import abstract_mesh, described, mesh_of

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture(autouse=True)
def as_the_commands_set_it(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")


def test_a_plan_counts_on_the_memory_that_this_process_would_get(monkeypatch):
    assert chip_of(H100).memory == 72 * 2**30
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION")
    assert chip_of(H100).memory == 60 * 2**30


def choices(kind, devices, *words):
    recipe = load_recipe(*words)
    mesh = recipe.mesh.resolve(devices, recipe.sharded_dimensions)
    tried = settings_to_try(recipe, abstract_mesh(mesh, described(kind)))
    work = Workload.of(recipe, chip_of(kind))
    return [Share(work, Choice.on(mesh, each.remat, each.microbatches)) for each in tried]


def test_programs_read_a_number_and_a_word_and_copies_stay_auto():
    recipe = load_recipe("t5/small", "remat=AUTO")
    assert (recipe.remat, recipe.microbatches) == ("none", 1)
    for copy in (recipe.replace(steps=5), Recipe.parse(recipe.model_dump(mode="json"))):
        assert copy.left_to_auto == ("remat", "microbatches")
    assert recipe == load_recipe("t5/small") != recipe.replace(remat="none", microbatches=1)
    assert recipe.replace(remat="none").left_to_auto == ("microbatches",)
    assert recipe.replace(microbatches=2).replace(microbatches="auto").microbatches == 1
    with pytest.raises(llm_jax.UserError, match="Did you mean 'auto'"):
        load_recipe("t5/small", "remat=atuo")


def test_every_shipped_recipe_leaves_both_to_auto():
    names = [name for name in shipped_recipes() if not name.startswith("finetune/")]
    assert {load_recipe(name).left_to_auto for name in names} == {("remat", "microbatches")}


@pytest.mark.parametrize("words", ["t5/glu", "llama3.2/1b batch_size=8 length=2048", "gpt3/small batch_size=32"])
def test_nothing_is_recomputed_or_split_where_it_all_fits(words):
    assert choices(H100, 1, *words.split())[0].choice[3:5] == ("none", 1)


def test_a_cpu_with_the_memory_gets_no_remat():
    first = settings_to_try(load_recipe("t5/small", "batch_size=4", "precision=bfloat16"), mesh_of())[0]
    assert (first.remat, first.microbatches) == ("none", 1)


@pytest.mark.parametrize(
    ("kind", "devices", "name"), [(H100, 8, "t5/base"), (H100, 64, "llama3/70b"), ("TPU v5 lite", 64, "llama/7b")]
)
def test_the_first_setting_fits_and_each_next_is_leaner(kind, devices, name):
    sizes = [peak_bytes(share) for share in choices(kind, devices, name)]
    assert sizes[0] <= usable_bytes(chip_of(kind)) and sizes == sorted(sizes, reverse=True)
    assert sizes[-1] < sizes[0]


def test_a_key_that_is_given_is_held():
    assert {share.choice.remat for share in choices(H100, 1, "t5/base", "remat=attention")} == {"attention"}
    tried = [share.choice for share in choices(H100, 1, "t5/base", "microbatches=4")]
    assert {choice.microbatches for choice in tried} == {4} and tried[0].remat != "none"


def test_auto_is_the_planners_first_choice_for_the_same_mesh():
    best = llm_jax.plan("llama2/7b", "mesh.fsdp=16", hardware="h100-16").layouts[0]
    assert choices(H100, 16, "llama2/7b")[0].choice[3:5] == (best.remat, best.microbatches)


def test_a_gpu_unrolls_all_but_the_deepest_models():
    scanned = [scans_layers(load_recipe(name), "none", "gpu") for name in ("t5/large", "llama/7b", "gpt3/175b")]
    assert scanned == [False, False, True]
    assert scans_layers(load_recipe("t5/base", "scan_layers=true"), "none", "gpu")
    assert scans_layers(load_recipe("llama/13b"), "full", "gpu")


def test_unrolled_layers_that_do_not_fit_give_way_to_a_scan_unless_they_were_asked_for():
    def scans(*words):
        recipe = load_recipe("t5/base", "remat=attention", "microbatches=4", *words)
        mesh = abstract_mesh(recipe.mesh.resolve(1, {}), described(H100))
        return [scans_layers(each, each.remat, "gpu") for each in settings_to_try(recipe, mesh)]

    assert scans() == [False, True] and scans("scan_layers=false") == [False]
