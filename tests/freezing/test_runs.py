"""Runs that leave their frozen weights to a base."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import llm_jax
from llm_jax.errors import UserError
from llm_jax.runs.run import Run
from llm_jax.training import state
from llm_jax.training.evaluate_run import evaluate_run
from tests.faults.runs import PATIENCE, assert_refused, checkpoints, files, losses, rows, saved
from tests.freezing.tuning import BASE, assert_same, flat, weights
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("project")
QUERY = "decoder/layers/attention/query"


def test_a_checkpoint_holds_the_adapters_alone_and_loads_as_their_sum_with_the_base():
    arrays = saved("run", 4)
    assert len(arrays) == 7 * 2 * 3 and all("lora_" in name for name in arrays)  # with AdamW's two moments
    a, b = (
        np.frombuffer(arrays[f"params['decoder']['layers']['attention']['query']['{name}']['kernel']"], np.float32)
        for name in ("lora_a", "lora_b")
    )
    base, merged = weights("base"), weights("run")
    update = 3 * a.reshape(32, 2) @ b.reshape(2, 32)
    assert np.abs(update).max() > 1e-2
    np.testing.assert_allclose(merged[f"{QUERY}/kernel"], base[f"{QUERY}/kernel"] + update, atol=1e-6)
    assert {path.split("/")[-1] for path in base if np.any(base[path] != merged[path])} == {"kernel"}
    assert np.any(weights("run@2")[f"{QUERY}/kernel"] != merged[f"{QUERY}/kernel"])


def test_a_resumed_run_and_a_fork_equal_the_uninterrupted_one():
    expected, expected_losses, loaded = saved("run", 4), losses(), weights("run")
    shutil.rmtree("run/checkpoints/4")
    seen = {}
    lm = llm_jax.train("recipe.yaml", on_step=lambda step, metrics, params: seen.update({step: params}))
    assert saved("run", 4) == expected and losses() == expected_losses
    assert_same(flat(lm.params), loaded, atol=1e-6)
    given = flat(seen[3])  # Still there, although later steps have run.
    assert given[f"{QUERY}/lora_b/kernel"].any()
    np.testing.assert_array_equal(given[f"{QUERY}/kernel"], weights("base")[f"{QUERY}/kernel"])
    llm_jax.train("run@2", "run_dir=fork")
    assert saved("fork", 4) == expected
    assert_same(weights("fork"), loaded)


KILLED_AT_STEP_3 = """
import os, signal, time, llm_jax
def on_step(step, metrics, params):
    if step == 3:
        while not os.path.exists("killed/checkpoints/2"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
llm_jax.train("recipe.yaml", "run_dir=killed", on_step=on_step)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit():
    variables = {
        "JAX_NUM_CPU_DEVICES": str(jax.device_count()),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
    }
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_3], env=os.environ | variables, timeout=PATIENCE)
    assert killed.returncode == -signal.SIGKILL and checkpoints("killed") == {"2"}
    llm_jax.train("recipe.yaml", "run_dir=killed")
    assert saved("killed", 4) == saved("run", 4) and losses("killed") == losses("run")


def test_the_returned_model_keeps_updates_that_bfloat16_would_lose(monkeypatch, capsys):
    lm = llm_jax.train("recipe.yaml", "frozen_precision=bfloat16")
    path = f"{QUERY}/kernel"
    base = weights("base")[path]
    expected = base.astype("bfloat16").astype(np.float32) + (weights("run")[path] - base)
    np.testing.assert_allclose(flat(lm.params)[path], expected, atol=1e-6)
    assert "no room" not in capsys.readouterr().err
    monkeypatch.setattr(state, "device_capacity", lambda mesh: 0)
    assert flat(llm_jax.train("recipe.yaml", "frozen_precision=bfloat16").params)[path].dtype == "bfloat16"
    assert "no room" in capsys.readouterr().err


@pytest.mark.slow
def test_a_runs_own_evaluation_is_repeated_with_its_merged_weights():
    assert evaluate_run("run")["eval_loss"] == pytest.approx(rows()[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("change", ["lora.rank=4", "lora.alpha=1", "lora=null", "freeze=[query]"])
def test_what_is_trained_cannot_change_in_a_run_or_its_fork(change, command):
    key = change.partition("=")[0]
    assert_refused(command("train", "recipe.yaml", "steps=6", change), "other settings", key)
    assert_refused(command("train", "run@2", change), "trains the same weights", key)


@pytest.mark.slow
def test_a_base_is_found_from_any_directory_and_can_be_pointed_to_once_it_has_moved(project, command):
    expected = weights("run")
    llm_jax.train("recipe.yaml")  # It records where the base now lies.
    Path("elsewhere").mkdir()
    Path("run").rename("elsewhere/run")
    with contextlib.chdir("elsewhere"):
        assert_same(weights("run"), expected)
    Path("elsewhere/run").rename("run")

    Path("base").rename("moved")
    assert_refused(command("generate", "run", "1 4"), str(project / "base"), "BASE+run", "init_from=BASE")
    assert_refused(command("train", "recipe.yaml", "steps=6"), str(project / "base"))
    assert_same(weights("moved+run@4"), expected)
    llm_jax.train("run/config.yaml", "init_from=moved")
    assert_same(weights("run"), expected)


@pytest.mark.slow
def test_a_base_is_known_by_its_content_in_any_form_type_and_mesh():
    llm_jax.load("base").save("saved")
    shutil.rmtree("base")
    narrow = llm_jax.load("saved+run", {"fsdp": 4, "tensor": 2}, precision="bfloat16")
    assert narrow.params["decoder"]["layers"]["attention"]["query"]["kernel"].dtype == "bfloat16"


@pytest.mark.parametrize("tensor", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight"])
def test_a_changed_base_is_refused_by_name(tensor, project, command):
    tensors = safetensors.numpy.load_file("base/model.safetensors")
    tensors[tensor].flat[5] *= 1.02
    safetensors.numpy.save_file(tensors, "base/model.safetensors")
    for arguments in (
        ["train", "recipe.yaml", "steps=6"],
        ["export", "run", "out"],
        ["export", "run", "out", "--adapter"],
    ):
        assert_refused(command(*arguments), f"weights of {project / 'base'} are not the ones")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_run_as_a_base_keeps_that_checkpoint_when_it_trains_on():
    run = Run("run")
    run.checkpoint_folder(4).rename("later")
    run.keep(2, "The loss has risen.")
    llm_jax.train("recipe.yaml", "init_from=run", "run_dir=second", "steps=1")
    expected = weights("second")
    Path("later").rename(run.checkpoint_folder(4))
    run.stop_keeping(2)
    run.prune(1, good_before=5)
    assert_same(weights("second"), expected)
    assert_same(weights("run+second"), expected)
    run.keep_file(2).unlink()
    run.prune(1, good_before=5)
    with pytest.raises(UserError, match=r"needs its base .*run@2 .* no checkpoint of step 2"):
        llm_jax.load("second")
    with pytest.raises(UserError, match="trained on step 2, but run is step 4"):
        llm_jax.load("run+second")


@pytest.mark.slow
def test_a_base_in_memory_is_saved_in_the_run():
    lm = tiny_model(BASE)
    tuned = llm_jax.train("recipe.yaml", "run_dir=own", init_from=lm)
    assert saved("own", 4) == saved("run", 4)
    Path("own").rename("moved")
    assert_same(weights("moved"), flat(tuned.params), atol=1e-6)
    assert_same(weights("moved/frozen_base"), flat(lm.params))
    other = tiny_model(BASE, seed=1)
    with pytest.raises(UserError, match=r"other settings:\s+init_from"):
        llm_jax.train("recipe.yaml", "run_dir=moved", "steps=6", init_from=other)
    with pytest.raises(UserError, match="A fork has the base of moved@2"):
        llm_jax.train("moved@2", init_from=other)


def test_a_run_cannot_lie_in_the_place_of_its_base(command):
    before = files("base")
    assert_refused(command("train", "recipe.yaml", "run_dir=base"), "this run's base")
    assert files("base") == before


def test_a_run_that_trains_everything_stores_no_word_of_freezing():
    recipe = llm_jax.load_recipe("recipe.yaml")
    for plain in (llm_jax.load_recipe("llama/tiny"), llm_jax.load_recipe(recipe.replace(lora=None), "steps=9")):
        assert not {"lora", "freeze", "frozen_precision"} & plain.model_dump(mode="json").keys()


def test_an_exported_adapter_is_a_model(command):
    assert command("export", "run", "adapter", "--adapter")[0] == 0
    assert_same(weights("adapter"), weights("run"), atol=1e-6)
    assert_refused(command("export", "base", "out", "--adapter"), "not a run that was trained with lora")
    assert_refused(command("export", "run", "adapter", "--adapter"), "not an empty folder")
    Path("base").rename("moved")
    assert_refused(command("generate", "adapter", "1"), "BASE+adapter")
    assert_same(weights("moved+adapter"), weights("moved+run"), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"some_later_variant": {"on": 1}}, "some_later_variant"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "has the shape"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"target_modules": ["q_proj"]}, "peft would leave out"),
        ({"target_modules": "q_proj"}, "peft would leave out"),
        ({"exclude_modules": ["v_proj"]}, "v_proj, which peft would leave out"),
        ({"layers_to_transform": 1}, "peft would leave out"),
        ({"target_modules": "*"}, "regular expression"),
        ({"rank_pattern": {"(": 2}}, "regular expression"),
        ({"base_model_name_or_path": None}, "BASE\\+adapter"),
        ({"base_model_name_or_path": "adapter"}, "its own base"),
    ],
)
def test_an_adapter_that_would_load_wrongly_is_refused(change, words):
    llm_jax.export("run", "adapter", adapter=True)
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=words) as refusal:
        llm_jax.load("adapter")
    assert len(str(refusal.value)) < 900


@pytest.mark.slow
def test_a_run_that_freezes_some_new_weights_keeps_its_best():
    keys = ("lora=null", "freeze=[embedding, attention, feed_forward]", "checkpoint.best=eval_loss", "steps=1")
    recipe = llm_jax.load_recipe("recipe.yaml", *keys, "run_dir=own", "data.tokenizer=bytes")
    lm = llm_jax.train(recipe.replace(init_from=None))
    before, after = weights("own/frozen_base"), weights("own@best")
    assert_same(after, flat(lm.params))
    changed = {path for path in before if np.any(before[path] != after[path])}
    assert changed == {path for path in before if "norm" in path or path.startswith("output")}
