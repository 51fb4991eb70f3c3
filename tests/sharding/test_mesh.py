import re

import numpy as np
import pytest

from llm_jax import UserError, load_recipe, preset
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import mesh_axes, partition_spec
from llm_jax.sharding.mesh import ALL_NAMES, MeshConfig, make_mesh


@pytest.mark.parametrize(
    ("given", "sizes"),
    [({}, (1, 8, 1)), ({"tensor": 2}, (1, 4, 2)), ({"data": -1}, (8, 1, 1)), ({"data": -1, "fsdp": 2}, (4, 2, 1))],
)
def test_minus_one_takes_the_remaining_devices(given, sizes):
    assert MeshConfig(**given).resolve(8, {}).sizes == sizes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tensor": 8}, "model.num_heads = 12; it would divide 16. The nearest valid mesh is mesh.data=1 mesh.fsdp=2"),
        ({"fsdp": 16}, "needs 16 devices, but 8 can be used. The nearest valid mesh is mesh.data=1 mesh.fsdp=8"),
        ({"data": -1, "tensor": -1}, "Only one"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest(given, message):
    with pytest.raises(UserError, match=re.escape(message)):
        MeshConfig(**given).resolve(8, preset("t5-base").sharded_dimensions)


def test_a_misspelt_axis_is_an_error():
    with pytest.raises(UserError, match="logical axis"):
        partition_spec(["embed", "mpl"])


def test_a_mesh_has_and_stores_expert_and_sequence_only_where_they_are_used():
    assert MeshConfig(expert=1, sequence=1).model_dump() == {"data": 1, "fsdp": -1, "tensor": 1}
    assert make_mesh(MeshConfig(sequence=1)).axis_names == ("data", "fsdp", "tensor")
    config = MeshConfig(expert=2, sequence=-1, tensor=2).resolve(8, {})
    assert MeshConfig.parse(config.model_dump()) == config
    mesh = make_mesh(config)
    assert mesh.axis_names == ("data", "fsdp", "expert", "sequence", "tensor") and mesh.devices.shape == (1, 1, 2, 2, 2)


@pytest.mark.parametrize(
    ("axes", "cuts"),
    [
        (["batch", "length", "residual"], [("data", "fsdp", "expert"), ("sequence",), ("tensor",)]),
        (["embed", "mlp"], [("fsdp", "expert", "sequence"), ("tensor",)]),
        (["experts", "embed", "mlp"], [("expert",), ("fsdp", "sequence"), ("tensor",)]),
        (["batch", "experts"], [("data", "fsdp"), ("expert",)]),
        (["length", "embed"], [(), ("fsdp", "expert", "sequence")]),
    ],
)
def test_no_two_devices_along_expert_or_sequence_hold_the_same_tokens_or_weights(axes, cuts):
    assert mesh_axes(axes, ALL_NAMES) == cuts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mesh.sequence=8 length=510", "mesh.sequence = 8 does not divide length = 510; it would divide 512."),
        ("mesh.sequence=8 length=510", "mesh.sequence=2"),
        ("mesh.sequence=3", "needs 6 devices, but 8 can be used"),
        ("mesh.expert=2", "no experts to spread. Set model.num_experts."),
        ("mesh.expert=2", "mesh.expert=1"),
    ],
)
def test_an_expert_or_sequence_that_does_not_fit_is_refused(words, message):
    recipe = load_recipe("t5/base", *words.split())
    with pytest.raises(UserError, match=re.escape(message)):
        recipe.mesh.resolve(8, recipe.sharded_dimensions)


def test_a_batch_goes_in_cut_along_its_length_where_that_divides():
    local = {"inputs": np.arange(32).reshape(2, 16), "targets": np.arange(14).reshape(2, 7)}
    batch = hosts.global_batch(local, make_mesh(MeshConfig(sequence=4)), 2)
    assert [batch[name].addressable_shards[0].data.shape for name in local] == [(1, 4), (1, 7)]
    assert all((batch[name] == local[name]).all() for name in local)
