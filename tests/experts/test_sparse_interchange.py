"""Mixtral's and Switch's config.json, and what has no class in transformers."""

import jax
import numpy as np
import pytest

import llm_jax
from llm_jax.interchange.hf_config import read_config, write_config
from tests.experts.meshes import mesh_with
from tests.tiny_models import tiny_config, write_folder

SWITCH = {"model_type": "switch_transformers"}


@pytest.mark.parametrize("name", ["mixtral-8x7b", "switch-base-8"])
def test_a_preset_comes_back_from_its_config_json(name):
    assert read_config(write_config(llm_jax.preset(name))).model_dump() == llm_jax.preset(name).model_dump()


def test_the_presets_are_written_with_their_capacity_and_balancing():
    switch, mixtral = (write_config(llm_jax.preset(name)) for name in ("switch-base-8", "mixtral-8x7b"))
    assert (switch["expert_capacity"], switch["num_sparse_encoder_layers"]) == (2 * 512 // 8, 6)
    assert mixtral["router_aux_loss_coef"] == pytest.approx(0.02)


def test_keys_that_their_classes_pass_over_change_nothing(capsys):
    keys = {"router_type": "tokens_masked", "is_gated_act": False, "add_router_probs": False, "router_bias": False}
    assert read_config(SWITCH | keys) == read_config(SWITCH)
    assert read_config({"model_type": "mixtral", "output_router_logits": False}).rope_theta == 1e6
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (SWITCH | {"router_bias": True}, "router_bias = true is not implemented"),
        (SWITCH | {"num_layers": 2}, "num_sparse_encoder_layers = 3 should be a number up to the stack's 2"),
        ({"model_type": "mixtral", "num_local_experts": "many"}, "num_local_experts: should be a valid integer"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(values, message):
    with pytest.raises(llm_jax.UserError, match=message):
        read_config(values)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gpt3", {}, "model.num_experts = null, not 4"),
        ("llama", {"expert_capacity": 9}, "MixtralForCausalLM, needs model.expert_capacity = null"),
        ("t5", {"ffn": "relu"}, "model.experts_per_token = 1, not 2"),
    ],
)
def test_a_model_that_transformers_would_route_otherwise_is_not_exported(family, fields, message):
    with pytest.raises(llm_jax.UserError, match=message):
        write_config(tiny_config(family, num_experts=4, **fields))


def test_an_export_loads_onto_the_experts_devices(tmp_path):
    config = tiny_config("t5", ffn="relu", num_experts=2, experts_per_token=1, experts_every=2)
    params = write_folder(config, tmp_path / "switch")
    jax.tree.map(np.testing.assert_array_equal, llm_jax.load(tmp_path / "switch", mesh_with(expert=2)).params, params)
