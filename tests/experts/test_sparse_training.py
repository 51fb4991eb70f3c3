"""Training a sparse model: its losses, its optimizers, its start from a dense one, and meshes."""

import json
import re
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import llm_jax
from llm_jax.models.upcycling import upcycle
from llm_jax.sharding.axes import sharding
from llm_jax.training import checks
from tests.experts.meshes import mesh_with
from tests.tiny_models import random_params, tiny_config, write_folder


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


class WithoutFeedForward(llm_jax.Block):
    @nn.compact
    def __call__(self, x, context):
        return x + llm_jax.Attention(self.config, name="attention")(x, context)


llm_jax.register_block("without_feed_forward", WithoutFeedForward)


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("model.expert_capacity=8", "room for 16 tokens"),
        ("model.block=without_feed_forward", "no sparse layer's block"),
    ],
)
def test_a_run_warns_of_experts_that_cannot_take_its_tokens(override, warning, capsys):
    checks.warn_of_idle_or_crowded_experts(llm_jax.load_recipe("llama/tiny", "model.num_experts=4", override))
    assert warning in capsys.readouterr().err


def test_a_fork_of_a_dense_run_takes_no_experts(tmp_path):
    write_folder(tiny_config("llama"), tmp_path / "dense")
    recipe = llm_jax.load_recipe("llama/tiny", "model.num_experts=4").replace(fork_from="dense@1")
    with pytest.raises(llm_jax.UserError, match="Start them from it with init_from"):
        checks.check_starting_weights(recipe, str(tmp_path / "dense"))


@pytest.mark.slow
def test_a_run_starts_from_a_dense_model_and_resumes_on_another_mesh_in_other_microbatches(tmp_path):
    write_folder(tiny_config("llama", num_layers=1), tmp_path / "dense")
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(3000)))
    words = f"finetune/decoder init_from={tmp_path}/dense data.train={tmp_path}/text.txt objective.name=causal_lm"
    words += " model.num_experts=4 model.capacity_factor=1 model.router_jitter=0.1 model.dropout=0.1"
    words += f" steps=4 batch_size=8 length=16 log.every=1 eval.batches=1 checkpoint.every=2 run_dir={tmp_path}/run"

    def train(layout):
        llm_jax.train(*words.split(), *layout.split())
        return [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    whole = train("mesh.expert=4 mesh.fsdp=2")
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    resumed = train("mesh.expert=2 mesh.sequence=2 mesh.tensor=2 microbatches=2 remat=full")
    assert resumed[:2] == whole[:2]
    assert resumed[3] != whole[3]  # It was taken again, at another speed.
    assert sum(whole[3][f"expert_load/decoder/0/{expert}"] for expert in range(4)) == pytest.approx(1)
    assert whole[3]["dropped_tokens/decoder/0"] > 0
    assert resumed[3]["eval_loss"] == pytest.approx(whole[3]["eval_loss"], abs=1e-4)
    for name in ("loss", "losses/balance", "losses/router_z", "expert_load/decoder/0/3", "dropped_tokens/decoder/0"):
        np.testing.assert_allclose([row[name] for row in resumed], [row[name] for row in whole], atol=1e-4, rtol=0)
