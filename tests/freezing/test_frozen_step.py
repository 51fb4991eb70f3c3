"""The step with frozen weights, against plain differentiation of the merged model."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

import llm_jax
from llm_jax.optimizers.custom import Custom
from llm_jax.sharding.axes import shardings_of
from llm_jax.training.compilation import compile_step
from llm_jax.training.state import abstract_state, initial_state
from llm_jax.training.step import Controls, trace_train_step
from tests.training.test_step import batch_for, mesh_for, recipe_for

ONE_DEVICE = "mesh.fsdp=1"


def with_random_adapters(recipe):
    """On the host. New adapters are zero, which would hide half of their gradients."""
    state = jax.device_get(initial_state(recipe, mesh_for(recipe.replace(mesh={"data": 1, "fsdp": 1, "tensor": 1}))))
    random = np.random.default_rng(0)
    noisy = jax.tree.map(lambda leaf: leaf + random.normal(0, 0.02, leaf.shape).astype(np.float32), state["params"])
    return state | {"params": noisy}


def one_step(recipe, start):
    mesh = mesh_for(recipe)
    with jax.set_mesh(mesh):
        state = jax.device_put(jax.tree.map(np.copy, start), shardings_of(abstract_state(recipe, mesh)))
        state, metrics = compile_step(recipe, mesh).advance(state, batch_for(recipe, 0), Controls.at(0, recipe))
    return jax.device_get(state["params"]), float(metrics["loss"])


def merged_loss(recipe, frozen, trained):
    leaves = traverse_util.flatten_dict(recipe.partition.join(trained, frozen), sep="/")
    plain = {path: leaf for path, leaf in leaves.items() if "lora_" not in path}
    for module in [path.removesuffix("/lora_scale") for path in leaves if path.endswith("/lora_scale")]:
        update = leaves[f"{module}/lora_a/kernel"] @ leaves[f"{module}/lora_b/kernel"]
        plain[f"{module}/kernel"] += recipe.lora.alpha / recipe.lora.rank * update
    params = traverse_util.unflatten_dict(plain, sep="/")
    return llm_jax.loss(llm_jax.build(recipe.model), params, batch_for(recipe, 0))


def assert_follows_the_merged_models_gradient(family, keys):
    recipe = recipe_for(family, "model.dropout=0", "z_loss=0", *keys.split())
    recipe = recipe.replace(optimizer=Custom.of(optax.sgd(1.0)))
    start = with_random_adapters(recipe)
    differentiated = jax.jit(jax.value_and_grad(functools.partial(merged_loss, recipe), 1))
    expected_loss, expected = differentiated(start["frozen"], start["params"])
    params, loss = one_step(recipe, start)
    assert loss == pytest.approx(float(expected_loss), abs=1e-5)
    assert all(np.abs(leaf).max() > 1e-5 for leaf in jax.tree.leaves(expected))
    gradients = jax.tree.map(np.subtract, start["params"], params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6, rtol=1e-4), gradients, expected)


@pytest.mark.slow
def test_eight_devices_follow_the_gradient_of_the_merged_model_on_one():
    keys = "lora.rank=3 lora.also_train=norms freeze=layers/1 mesh.data=2 mesh.fsdp=2 mesh.tensor=2"
    assert_follows_the_merged_models_gradient("llama", f"{keys} microbatches=2 remat=full")


def test_no_product_has_the_size_of_a_frozen_matrix():
    sizes = ("model.d_model=48", "model.d_ff=80", "model.vocab_size=384")

    def matrix_results(*more):
        recipe = recipe_for("llama", ONE_DEVICE, *sizes, "remat=full", *more)
        program = trace_train_step(recipe, mesh_for(recipe)).lower().as_text()
        return set(re.findall(r"dot_general.*-> tensor<(48x48|48x80|80x48|384x48|48x384)x\w+>", program))

    assert matrix_results("freeze=norms") >= {"48x48", "48x80", "80x48", "384x48"}
    assert not matrix_results("lora.rank=2")
