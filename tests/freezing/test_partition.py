"""What names select, and what the state then holds."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util

import llm_jax
from llm_jax import load_recipe
from llm_jax.errors import UserError
from llm_jax.training.frozen_base import describe_freezing
from llm_jax.training.state import abstract_state
from tests.tiny_models import abstract_mesh, described, mesh_of

T5 = ("t5/tiny", "model.num_layers=4", "model.tie_embeddings=false")


def named(chosen):
    return {"/".join(path): places for path, places in chosen.items()}


@pytest.mark.parametrize(
    ("freeze", "is_frozen"),
    [
        ("[encoder]", lambda path: path[0] == "encoder"),
        ("Encoder, embedding", lambda path: path[0] in ("encoder", "embedding")),
        ("output", lambda path: path[0] == "output"),
        ("decoder/attention", lambda path: path[:3] == ("decoder", "layers", "attention")),
        ("decoder.layers.*attention.query/", lambda path: path[0] == "decoder" and "query" in path),
        ("norms", lambda path: path[-1] == "scale"),
    ],
)
def test_a_name_selects_its_part(freeze, is_frozen):
    partition = load_recipe(*T5, f"freeze={freeze}").partition
    assert partition.frozen == {path: None for path in partition.leaves if is_frozen(path)}
    assert partition.trained == {path: None for path in partition.leaves if not is_frozen(path)}


def test_single_layers_leave_a_stack_and_come_back_in_their_places():
    partition = load_recipe(*T5, "freeze=[decoder/layers/0-1/up, decoder/3/up]").partition
    assert named(partition.frozen) == {"decoder/layers/feed_forward/up/kernel": (0, 1, 3)}
    whole = traverse_util.unflatten_dict({path: np.random.default_rng(0).random((4, 2)) for path in partition.leaves})
    whole = jax.tree.map(np.float32, whole)
    jax.tree.map(np.testing.assert_array_equal, partition.join(*partition.split(whole)), whole)


def test_a_layers_number_is_its_place_in_the_stack_whatever_its_block():
    partition = load_recipe("llama/tiny", "model.block=[llama,gpt3]", "model.num_layers=4", "freeze=3/down").partition
    assert named(partition.frozen) == {"decoder/layers_gpt3/feed_forward/down/kernel": (1,)}


def test_beside_adapters_only_what_is_named_is_trained():
    keys = ("lora.targets=[value]", "lora.also_train=[final_norm]", "freeze=[encoder, layers/0]")
    assert named(load_recipe(*T5, *keys).partition.trained) == {
        "decoder/final_norm/scale": None,
        **{
            f"decoder/layers/{attention}/value/{matrix}/kernel": (1, 2, 3)
            for attention in ("attention", "cross_attention")
            for matrix in ("lora_a", "lora_b")
        },
    }


class Mixer(llm_jax.Block):
    @nn.compact
    def __call__(self, x, context):
        wide = llm_jax.Linear(8, ("embed", "mlp"), name="widen")(x)
        return x + nn.Dense(x.shape[-1], name="narrow")(wide)


def test_in_a_users_block_each_linear_is_adapted_and_other_matrices_are_named(capsys):
    llm_jax.register_block("mixer", Mixer)
    recipe = load_recipe("llama/tiny", "model.block=mixer", "lora.rank=2")
    assert recipe.partition.adapted == (("decoder", "layers", "widen", "kernel"),)
    describe_freezing(recipe)
    assert "stay as they are: narrow." in capsys.readouterr().err


def test_adafactor_moves_a_new_adapter_though_it_is_zero():
    recipe = load_recipe(*T5, "lora.targets=encoder/query")
    params = {"encoder": {"layers": {"query": {"lora_b": {"kernel": np.zeros((1, 2, 4), np.float32)}}}}}
    optimizer = recipe.optimizer.transformation(0.01)
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.ones_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(jax.tree.leaves(updates)[0], -1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("freeze=[encodr]", "Did you mean 'encoder'"),
        ("lora.targets=[atention/qurey]", "Did you mean 'attention/query'"),
        ("lora.targets=[q_proj]", "matches nothing.*query"),
        ("lora.also_train=[norm]", "Did you mean 'norms'"),
        ("lora.targets=[embedding]", "no Linear layer.*lora.also_train"),
        ("lora.targets=[]", "should name a matrix"),
        ("freeze=[layers/2-4]", "layers there are 0 to 3"),
        ("freeze=[3]", "list of names"),
        ("freeze=*", "nothing would be trained"),
        ("freeze=output model.tie_embeddings=true", "is the embedding"),
        ("lora.rank=2 freeze=layers", "none would get an adapter"),
        ("frozen_precision=bfloat16", "no effect without lora or freeze"),
    ],
)
def test_refusals(keys, words):
    with pytest.raises(UserError, match=words):
        load_recipe(*T5, *keys.split())


@pytest.mark.parametrize(
    ("chip", "keys", "held"),
    [
        (None, (), "float32"),
        (None, ("frozen_precision=bfloat16",), "bfloat16"),
        ("TPU v5p", (), "bfloat16"),
        ("TPU v5p", ("frozen_precision=float32",), "float32"),
    ],
)
def test_frozen_matrices_are_held_in_the_steps_type_and_have_no_optimizer_state(chip, keys, held):
    recipe = load_recipe(*T5, "freeze=[encoder]", "mesh.fsdp=1", *keys)
    state = abstract_state(recipe, abstract_mesh(recipe.mesh, described(chip)) if chip else mesh_of())
    assert list(state["frozen"]) == ["encoder"] and "encoder" not in state["params"] | state["optimizer"]
    for path, leaf in traverse_util.flatten_dict(state["frozen"]).items():
        assert leaf.dtype == (held if path[-1] == "kernel" else "float32")
    assert all(leaf.dtype == "float32" for leaf in jax.tree.leaves(state["params"]))
