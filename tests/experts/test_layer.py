"""The sparse layer against its definition, worked out token by token."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn.initializers import normal

from llm_jax import Execution, FeedForward, UserError, preset
from llm_jax.layers.config import Initializers, LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.experts.router import Router
from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.tuning import tuning
from tests.experts.meshes import mesh_with

ROWS, LENGTH, WIDTH, EXPERTS = 4, 50, 8, 4
SEGMENTS = (np.arange(LENGTH) >= np.array([[0], [7], [LENGTH], [1]])).astype(np.int32)  # The third row is all padding.
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, WIDTH)).astype(np.float32)


def config_of(**fields):
    return LayerConfig.parse({"d_model": WIDTH, "num_heads": 2, "d_ff": 12, "num_experts": EXPERTS} | fields)


def context_of(seeds=None, float8=False):
    mask = Mask(True, None, SEGMENTS, SEGMENTS)
    execution, positions = Execution(float8=float8), np.zeros((1, LENGTH), np.int32)
    return Context(execution, Initializers.all(normal()), True, positions, mask, seeds=seeds)


def params_of(config):
    shapes = jax.eval_shape(FeedForward(config).init, jax.random.key(0), X, context_of())["params"]
    random = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype(np.float32), nn.meta.unbox(shapes))


def apply(config, params, x=X, seeds=None):
    return FeedForward(config).apply({"params": params}, x, context_of(seeds), mutable=["losses", "metrics"])


def token_by_token(config, params, x=X):
    """The output, each row's two losses, each expert's load, and how many choices are dropped."""
    count = config.experts_per_token
    capacity = math.ceil(config.capacity_factor * LENGTH * count / EXPERTS) if config.capacity_factor else math.inf
    output, balance, z_loss = np.zeros(x.shape), np.zeros(ROWS), np.zeros(ROWS)
    loads, dropped = np.zeros((ROWS, EXPERTS)), 0

    def linear(name, expert, values):
        weights = params["experts"][name]
        return values @ weights["kernel"][expert] + (weights["bias"][expert] if config.bias else 0)

    for row in range(ROWS):
        tokens, all_probs = np.flatnonzero(SEGMENTS[row]), np.zeros(EXPERTS)
        for token in tokens:
            values = x[row, token].astype(np.float64)
            scores = np.exp(params["router"]["table"] @ values)
            probs = scores / scores.sum()
            all_probs += probs
            z_loss[row] += np.log(scores.sum()) ** 2 / len(tokens)
            chosen = np.argsort(-probs)[:count]
            for expert in chosen:
                loads[row, expert] += 1
                if loads[row, expert] > capacity:
                    dropped += 1
                    continue
                up = linear("up", expert, values)
                hidden = np.maximum(linear("gate", expert, values), 0) * up if config.gated else np.maximum(up, 0)
                gate = probs[expert] / (probs[chosen].sum() if config.normalize_gates else 1)
                output[row, token] += gate * linear("down", expert, hidden)
        if len(tokens):
            balance[row] = EXPERTS * (loads[row] / (count * len(tokens))) @ (all_probs / len(tokens))
    return output, balance, z_loss, loads.sum(0), dropped


@pytest.mark.parametrize(
    "fields",
    [
        {"ffn": "reglu", "bias": True},
        {"ffn": "relu", "experts_per_token": 1, "capacity_factor": 0.9},
        {"ffn": "relu", "experts_per_token": 3, "capacity_factor": 0.7, "normalize_gates": False},
    ],
)
def test_the_layer_and_its_losses_equal_their_definitions(fields):
    config = config_of(**fields)
    params = params_of(config)
    output, sown = jax.jit(functools.partial(apply, config))(params)
    expected, balance, z_loss, loads, dropped = token_by_token(config, params)
    losses, metrics = sown["losses"]["router"], sown["metrics"]["router"]
    np.testing.assert_allclose(output, expected, atol=2e-5)
    np.testing.assert_allclose(losses["balance"][0].values, 0.01 * balance, rtol=1e-5)
    np.testing.assert_allclose(losses["router_z"][0].values, 0.001 * z_loss, rtol=1e-5)
    np.testing.assert_array_equal(metrics["expert_load"][0].total, loads)
    assert metrics["dropped_tokens"][0] == (dropped, config.experts_per_token * SEGMENTS.sum())
    assert bool(dropped) == bool(config.capacity_factor)


@pytest.mark.parametrize(
    ("fields", "train", "taken"),
    [
        ({"expert_capacity": 2}, True, [1, 1, 0, 1, 1, 0, 1, 0]),
        ({"capacity_factor": 2, "eval_capacity_factor": 0.5}, False, [1, 1, 0, 1, 1, 0, 1, 0]),
        ({"capacity_factor": 2, "eval_capacity_factor": 0.5}, True, [1, 1, 1, 1, 0, 0, 0, 0]),
    ],
)
def test_packed_examples_share_only_a_capacity_that_follows_the_rows_length(fields, train, taken):
    config, segments = config_of(experts_per_token=1, **fields), np.array([[1, 1, 1, 2, 2, 2, 3, 0]])
    context = context_of().replace(mask=Mask(True, None, segments, segments), train=train, max_length=16)
    route = jax.jit(lambda x: Router(config).apply({"params": {"table": np.eye(EXPERTS, WIDTH)}}, x, context))
    choices = route(np.ones((1, 8, WIDTH), np.float32)).choices  # All choose the first expert.
    assert (choices[0, :, 0] == 0).tolist() == taken


def test_a_capacity_too_small_for_the_row_is_reported():
    imported = config_of(num_experts=8, experts_per_token=1, expert_capacity=64)
    assert "room for 512 tokens of a text, and a row has 2,048" in imported.forced_drops(2048)
    assert imported.forced_drops(512) == imported.replace(capacity_factor=1.25).forced_drops(2048) == ""


@pytest.mark.parametrize("tuned", [False, True])
def test_nothing_is_dropped_when_all_tokens_choose_the_experts_of_one_device(tuned):
    config = config_of(ffn="relu")
    params, x = params_of(config), np.abs(X)
    params["router"]["table"] = np.repeat([[0], [0], [0.2], [0.1]], WIDTH, axis=1).astype(np.float32)
    with jax.set_mesh(mesh_with(expert=2)), tuning(tuned):
        output, _ = jax.jit(functools.partial(apply, config))(params, x)
    expected, _, _, loads, _ = token_by_token(config, params, x)
    assert list(loads) == [0, 0, SEGMENTS.sum(), SEGMENTS.sum()]
    np.testing.assert_allclose(output, expected, atol=2e-5)


def test_the_hand_written_gradient_on_a_mesh_equals_jaxs_own_on_one_device():
    config = config_of(bias=True, dropout=0.2, shared_dropout=True, capacity_factor=1, router_jitter=0.1)
    params, seeds = params_of(config), np.arange(ROWS, dtype=np.uint32)

    def total(params, x):
        return (apply(config, params, x, seeds)[0] * X[::-1]).sum()

    expected = jax.jit(jax.grad(total, (0, 1)))(params, X)
    with jax.set_mesh(mesh_with(fsdp=2, expert=2, tensor=2)), tuning():
        found = jax.jit(jax.grad(total, (0, 1)))(params, X)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), found, expected)


@pytest.mark.parametrize("ffn", ["gelu", "swiglu"])
def test_one_expert_equals_the_dense_layer_with_its_biases_and_dropout(ffn):
    fields = {"ffn": ffn, "bias": True, "dropout": 0.3, "shared_dropout": True}
    dense, sparse = config_of(num_experts=None, **fields), config_of(num_experts=1, **fields)
    params, seeds = params_of(dense), np.arange(ROWS, dtype=np.uint32)
    as_expert = params_of(sparse) | {"experts": jax.tree.map(lambda weight: weight[None], params)}
    expected, _ = jax.jit(functools.partial(apply, dense))(params, X, seeds)
    found, _ = jax.jit(functools.partial(apply, sparse))(as_expert, X, seeds)
    np.testing.assert_allclose(found, expected * SEGMENTS[..., None], atol=1e-5)


def test_the_router_works_in_float32_on_bfloat16_tokens():
    config = config_of(ffn="relu")
    params, x = params_of(config), X.astype(jnp.bfloat16)
    output, sown = jax.jit(functools.partial(apply, config))(params, x)
    assert output.dtype == jnp.bfloat16
    z_loss = token_by_token(config, params, x)[2]
    np.testing.assert_allclose(sown["losses"]["router"]["router_z"][0].values, 0.001 * z_loss, rtol=1e-5)


def test_float8_reaches_the_experts_and_keeps_their_gradients_close():
    config = config_of()

    @functools.partial(jax.jit, static_argnums=1)
    def gradient(params, float8):
        def total(params):
            output = FeedForward(config).apply({"params": params}, X.astype(jnp.bfloat16), context_of(float8=float8))
            return (output * X[::-1]).sum()

        with tuning():
            return jax.grad(total)(params)["experts"]["up"]["kernel"]

    narrow, wide = (np.asarray(gradient(params_of(config), float8)) for float8 in (True, False))
    assert 0.02 < np.linalg.norm(narrow - wide) / np.linalg.norm(wide) < 0.2


def test_a_dense_model_stores_no_key_of_experts():
    assert not [key for key in preset("t5-small").model_dump() if "expert" in key or "router" in key]
    sparse = preset("t5-small", num_experts=4, experts_per_token=1, capacity_factor=1.5)
    assert sparse.parse(sparse.model_dump(mode="json")).model_dump() == sparse.model_dump()
    assert not sparse.normalize_gates


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts": 2, "experts_per_token": 3}, "at most num_experts = 2"),
        ({"experts_per_token": 2}, "no effect without num_experts"),
        ({"num_experts": 0}, "num_experts: should be greater than 0"),
        ({"num_experts": 10**9}, "num_experts: should be less than or equal to 4096"),
        ({"num_experts": 2, "experts_every": 2, "num_layers": 1}, "there is only one"),
    ],
)
def test_impossible_settings_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        preset("llama-7b", **fields)
