"""Every family gives one device's loss and gradients with its experts spread and its rows cut."""

import functools

import jax
import numpy as np
import pytest

import llm_jax
from tests.experts.meshes import mesh_with
from tests.tiny_models import random_params, tiny_config

SEGMENTS = np.array([[1] * 5 + [2] * 7, [1] * 12, [1] * 3 + [0] * 9, [1] * 7 + [2] * 4 + [0]])
INPUTS, TOKENS, TARGETS = np.random.default_rng(0).integers(300, size=(3, *SEGMENTS.shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "third_axis"),
    [
        ("t5", {"num_layers": 1, "experts_per_token": 1, "expert_capacity": 2}, "fsdp"),
        ("gpt3", {"experts_every": 2, "capacity_factor": 1}, "tensor"),  # Its first layer is dense.
        ("llama", {"num_layers": 1}, "fsdp"),
    ],
)
def test_expert_and_sequence_beside_a_third_axis(family, fields, third_axis):
    config = tiny_config(family, num_experts=4, **fields)
    module = llm_jax.build(config, llm_jax.Execution(tuned=True))
    batch = {"tokens": TOKENS, "targets": TARGETS, "segments": SEGMENTS, "weights": (SEGMENTS > 0).astype(np.float32)}
    if config.encoder_decoder:
        batch |= {"inputs": INPUTS, "input_segments": SEGMENTS}

    def loss_and_gradients(mesh):
        with jax.set_mesh(mesh):
            step = jax.jit(jax.value_and_grad(functools.partial(llm_jax.loss, module)))
            return jax.device_get(step(random_params(config, mesh), batch))

    expected = loss_and_gradients(mesh_with())
    found = loss_and_gradients(mesh_with(expert=2, sequence=2, **{third_axis: 2}))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), found, expected)
