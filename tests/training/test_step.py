"""Eight devices equal one, and microbatches, remat, scanning and kernels change nothing."""

import functools
import math

import jax
import numpy as np
import optax
import pytest

from llm_jax import build, init_params, load_recipe
from llm_jax.sharding.axes import shardings_of
from llm_jax.sharding.mesh import make_mesh
from llm_jax.training.recipes.files import shipped_recipes
from llm_jax.training.state import abstract_state, initial_state
from llm_jax.training.step import Controls, trace_train_step
from tests.tiny_models import abstract_mesh, mesh_of, tiny_config, write_folder

FAMILIES = {
    "t5": ("t5/tiny", "model.head_dim=8", "model.num_layers=1"),
    "gpt3": ("gpt3/tiny", "model.window=5", "model.num_layers=3", "model.num_heads=4"),
    "llama": ("llama/tiny",),
}
# d_model and d_ff are just wide enough for Adafactor to factor.
SIZE = ("model.d_ff=128", "model.vocab_size=200", "model.dropout=0.1", "batch_size=16", "length=16", "z_loss=1e-4")
SHORT_RUN = ("optimizer.warmup_steps=0", "optimizer.learning_rate=1e-3")


def recipe_for(family, *overrides):
    return load_recipe(*FAMILIES[family], *SIZE, *SHORT_RUN, *overrides)


def mesh_for(recipe):
    return make_mesh(recipe.mesh, jax.devices()[: abs(math.prod(recipe.mesh.sizes))])


def batch_for(recipe, step):
    random = np.random.default_rng(step)
    batch = {
        name: random.integers(200, size=shape).astype(dtype) for name, (shape, dtype) in recipe.batch_shapes.items()
    }
    # Rows weigh very differently, and every other one is all padding: of two microbatches, one is empty.
    lengths = random.integers(1, 16, (16, 1)) * (np.arange(16) % 2)[:, None]
    return batch | {"weights": (np.arange(batch["weights"].shape[1]) < lengths).astype(np.float32)}


@functools.cache
def starting_state(family):
    recipe = recipe_for(family)
    return jax.device_get(initial_state(recipe, mesh_for(recipe)))


@functools.cache
def three_steps(family, *overrides):
    recipe = recipe_for(family, *overrides)
    mesh = mesh_for(recipe)
    step = trace_train_step(recipe, mesh).lower().compile()
    state = jax.device_put(jax.tree.map(np.copy, starting_state(family)), shardings_of(abstract_state(recipe, mesh)))
    history = []
    for index in range(3):
        before = jax.tree.leaves(state)
        state, metrics = step(state, batch_for(recipe, index), Controls.at(index, recipe))
        assert not index or all(leaf.is_deleted() for leaf in before)  # The state is donated.
        history.append([float(metrics["loss"]), float(metrics["gradient_norm"])])
    return np.array(history), state


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("overrides", "shard"),
    [
        ("mesh.data=8 mesh.fsdp=1 remat=attention", (128, 128)),
        pytest.param(
            "mesh.fsdp=8 microbatches=2 remat=projections scan_layers=false", (16, 128), marks=pytest.mark.slow
        ),
        ("mesh.data=2 mesh.fsdp=2 mesh.tensor=2 microbatches=4 remat=full attention=blocked", (64, 64)),
    ],
)
def test_every_layout_gives_one_devices_losses(family, overrides, shard):
    history, state = three_steps(family, *overrides.split())
    np.testing.assert_allclose(history, three_steps(family)[0], atol=1e-4, rtol=0)
    kernels, moments = (state[part]["decoder"]["layers"]["feed_forward"] for part in ("params", "optimizer"))
    assert {each.data.shape[1:] for each in kernels["up"]["kernel"].addressable_shards} == {shard}
    assert {each.data.shape[1:] for each in kernels["down"]["kernel"].addressable_shards} == {shard[::-1]}
    held = {name: array.addressable_shards[0].data.shape[1:] for name, array in moments["up"]["kernel"].items()}
    assert held == ({"rows": shard[:1], "columns": shard[1:]} if family == "t5" else {"mean": shard, "variance": shard})


@pytest.mark.parametrize("family", ["gpt3", "llama"])
def test_the_first_loss_is_near_a_uniform_guess(family):
    assert three_steps(family)[0][0, 0] == pytest.approx(math.log(200), abs=1)


def test_microbatches_give_the_mean_over_all_targets_and_z_loss_moves_only_the_gradient():
    settings = ("model.dropout=0", "microbatches=4", "mesh.fsdp=1")
    recipe, history = recipe_for("t5", *settings), three_steps("t5", *settings)[0]
    batch, variables = batch_for(recipe, 0), {"params": starting_state("t5")["params"]}

    def losses(variables):
        logits = build(recipe.model).apply(variables, method=lambda m: m.logits(m(batch["inputs"], batch["tokens"])))
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        z_loss = 1e-4 * jax.nn.logsumexp(logits, -1) ** 2
        return tuple((each * batch["weights"]).sum() / batch["weights"].sum() for each in (nats + z_loss, nats))

    gradients, loss = jax.jit(jax.grad(losses, has_aux=True))(variables)
    np.testing.assert_allclose(history[0], [loss, optax.tree.norm(gradients)], rtol=1e-5)
    assert abs(three_steps("t5")[0][0, 0] - loss) > 1e-3  # With dropout.


def test_bfloat16_follows_float32_and_keeps_float32_weights():
    history, state = three_steps("llama", "precision=bfloat16")
    np.testing.assert_allclose(history, three_steps("llama")[0], rtol=0.01)
    assert (history != three_steps("llama")[0]).all()
    assert {leaf.dtype for leaf in jax.tree.leaves(state)} == {np.dtype(np.float32)}


def test_the_state_is_created_sharded_with_one_devices_values():
    recipe = recipe_for("llama", "mesh.fsdp=4", "mesh.tensor=2")
    params = initial_state(recipe, mesh_for(recipe))["params"]
    assert params["embedding"]["table"].addressable_shards[0].data.shape == (128, 32)
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(params), starting_state("llama")["params"])


@pytest.mark.parametrize("tied", [False, True])
def test_t5_starts_near_a_uniform_guess(tied):
    # A tied output favours the token just read, until enough layers have written over its embedding.
    config = recipe_for("t5").model.replace(tie_embeddings=tied, num_layers=6, vocab_size=2048)
    tokens = np.arange(32).reshape(2, 16)
    forward = functools.partial(build(config).apply, method=lambda module: module.logits(module(tokens, tokens)))
    logits = jax.jit(lambda: forward({"params": init_params(config, jax.random.key(0))}))()
    assert -jax.nn.log_softmax(logits).mean() == pytest.approx(math.log(2048), abs=1)


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if not name.startswith("finetune/")])
def test_every_shipped_recipe_traces(name):
    recipe = load_recipe(name)
    devices = 4 if recipe.batch_size < 128 else 128
    mesh = abstract_mesh(recipe.mesh.resolve(devices, recipe.sharded_dimensions))
    state, metrics = trace_train_step(recipe, mesh).out_info
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, abstract_state(recipe, mesh))
    assert metrics["loss"].shape == ()


@pytest.mark.parametrize(("name", "family"), [("finetune/t5", "t5"), ("finetune/decoder", "llama")])
def test_the_fine_tuning_recipes_trace(name, family, tmp_path):
    write_folder(tiny_config(family, max_length=512), tmp_path / "model")
    recipe = load_recipe(name, f"init_from={tmp_path / 'model'}")
    assert "segments" in recipe.batch_shapes
    assert trace_train_step(recipe, mesh_of()).out_info[1]["loss"].shape == ()
