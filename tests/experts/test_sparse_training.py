"""Sparse models train alike on every mesh, and start from dense ones."""

import functools
import json
import re

import jax
import numpy as np
import optax
import pytest

import llm_jax
from llm_jax.models.upcycling import upcycle
from llm_jax.sharding.axes import sharding
from llm_jax.training.state import abstract_state, initial_state, shardings_of
from llm_jax.training.step import Controls, trace_train_step
from tests.experts.meshes import mesh_with
from tests.tiny_models import random_params, tiny_config, write_folder
from tests.training.test_step import batch_for, mesh_for

FAMILIES = {
    "t5": "t5/tiny model.head_dim=8 model.experts_every=2 model.experts_per_token=1 model.capacity_factor=1",
    "gpt3": "gpt3/tiny model.window=5 model.num_layers=3 model.experts_every=2 model.capacity_factor=0.8",
    "llama": "llama/tiny model.num_layers=1 model.router_jitter=0.1",
}
SIZE = "model.num_experts=4 model.d_model=32 model.num_heads=4 model.d_ff=32 model.vocab_size=200 model.dropout=0.1"
RUN = "batch_size=16 length=16 optimizer.warmup_steps=0 optimizer.learning_rate=1e-3"
ONE_DEVICE = "mesh.data=1 mesh.fsdp=1"


def recipe_for(family, layout):
    return llm_jax.load_recipe(*f"{FAMILIES[family]} {SIZE} {RUN} {ONE_DEVICE} {layout}".split())


@functools.cache
def starting_state(family):
    recipe = recipe_for(family, "")
    return jax.device_get(initial_state(recipe, mesh_for(recipe)))


@functools.cache
def three_steps(family, layout=""):
    recipe = recipe_for(family, layout)
    mesh = mesh_for(recipe)
    step = trace_train_step(recipe, mesh).lower().compile()
    state = jax.device_put(jax.tree.map(np.copy, starting_state(family)), shardings_of(abstract_state(recipe, mesh)))
    history = []
    for index in range(3):
        state, metrics = step(state, batch_for(recipe, index), Controls.at(index, recipe))
        history.append(jax.device_get(metrics))
    return history


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "mesh.expert=2 mesh.sequence=2 mesh.tensor=2 microbatches=4 remat=full"),
        pytest.param("gpt3", "mesh.expert=4 mesh.fsdp=2 microbatches=2 remat=attention", marks=pytest.mark.slow),
        pytest.param("t5", "mesh.expert=2 mesh.fsdp=2 mesh.sequence=2", marks=pytest.mark.slow),
    ],
)
def test_losses_loads_and_drops_depend_on_neither_mesh_nor_microbatches(family, layout):
    expected = three_steps(family)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), three_steps(family, layout), expected)
    last_layer = "decoder/0" if family == "llama" else "decoder/1"
    assert expected[0][f"expert_load/{last_layer}"].sum() == pytest.approx(1)
    assert (expected[0][f"dropped_tokens/{last_layer}"] > 0) == (family != "llama")


def test_the_routers_losses_are_added_and_each_row_counts_by_its_targets():
    config = tiny_config("llama", num_experts=4, balance_loss=0.5, router_z_loss=0.25)
    module, params = llm_jax.build(config), random_params(config, mesh_with())
    tokens = np.random.default_rng(0).integers(300, size=(2, 8))
    batch = {"tokens": tokens, "targets": tokens, "weights": (np.arange(8) < np.array([[2], [6]])).astype(np.float32)}

    @jax.jit
    def both(params):
        hidden, sown = module.apply({"params": params}, tokens, mutable="losses")
        return llm_jax.loss(module, params, batch), module.apply({"params": params}, hidden, method="logits"), sown

    total, logits, sown = both(params)
    nats = (optax.softmax_cross_entropy_with_integer_labels(logits, tokens) * batch["weights"]).sum() / 8
    by_row = np.sum(jax.tree.leaves(sown), axis=(0, 1))  # over the two losses and the layers
    assert by_row.min() > 1
    np.testing.assert_allclose(total, nats + by_row @ [2 / 8, 6 / 8], atol=1e-5)


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_an_optimizer_treats_each_expert_as_a_matrix_and_leaves_it_on_its_device(name):
    optimizer = llm_jax.load_recipe("llama/tiny", f"optimizer.name={name}", "optimizer.weight_decay=0.1").optimizer
    random = np.random.default_rng(0)
    scales = np.array([1, 30], np.float32)[:, None, None]
    kernel, gradient = (random.normal(size=(2, 2, 128, 130)).astype(np.float32) * scales for _ in range(2))

    def tree(array):
        up = {"up": {"kernel": array, "bias": array[..., 0, :]}}
        return {"decoder": {"layers": {"feed_forward": {"experts": up} if array.ndim == 4 else up}}}

    @jax.jit
    def step(params, gradients):
        return jax.tree.leaves(optimizer.update(params, gradients, optimizer.init(params), np.int32(0), 0.01, 0.0)[0])

    spread = jax.device_put((tree(kernel), tree(gradient)), sharding(["layers", "experts"], mesh_with(expert=2)))
    compiled = step.lower(*spread).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    as_layers = step(tree(kernel[1]), tree(gradient[1]))
    for found, expected in zip(compiled(*spread), as_layers, strict=True):
        np.testing.assert_allclose(np.asarray(found)[1], expected, atol=1e-5)


def test_experts_that_copy_a_dense_layer_compute_what_it_did():
    dense = tiny_config("gpt3", num_layers=4)
    sparse, mesh = dense.replace(num_experts=4, experts_every=2), mesh_with(expert=2)
    params, tokens = random_params(dense, mesh), np.arange(12).reshape(2, 6)
    copied = upcycle(params, dense, sparse, 0, mesh)
    kernel = copied["decoder"]["layers_sparse"]["feed_forward"]["experts"]["up"]["kernel"]
    assert kernel.addressable_shards[0].data.shape == (2, 2, 32, 48)
    expected = jax.jit(llm_jax.build(dense).apply)({"params": params}, tokens)
    np.testing.assert_allclose(jax.jit(llm_jax.build(sparse).apply)({"params": copied}, tokens), expected, atol=2e-5)


@pytest.mark.slow
def test_a_run_starts_from_a_dense_model_and_resumes_on_another_mesh(tmp_path):
    write_folder(tiny_config("llama", num_layers=1), tmp_path / "dense")
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
    words = f"finetune/decoder init_from={tmp_path}/dense model.num_experts=4 data.train={tmp_path}/text.txt"
    words += " objective.name=causal_lm optimizer.schedule=constant batch_size=8 length=16 log.every=1 eval.batches=1"

    def train(name, *changes):
        llm_jax.train(*words.split(), f"run_dir={tmp_path / name}", *changes)
        return [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    whole = train("whole", "steps=4", "mesh.expert=4")
    train("parts", "steps=2", "mesh.expert=4")
    parts = train("parts", "steps=4", "mesh.expert=2", "mesh.sequence=2", "mesh.tensor=2")
    for name in ("loss", "losses/balance", "losses/router_z", "expert_load/decoder/0/3", "dropped_tokens/decoder/0"):
        np.testing.assert_allclose([row[name] for row in parts], [row[name] for row in whole], atol=1e-4)
