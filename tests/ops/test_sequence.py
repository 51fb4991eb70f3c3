"""Rows that `mesh.sequence` cuts along their length give what whole rows give."""

import functools
import itertools
import math
import re

import jax
import numpy as np
import optax
import pytest

from llm_jax.ops import cross_entropy
from llm_jax.ops.attention import attend, blocked, plain
from llm_jax.ops.attention.sequence import deal, uneven_deal
from llm_jax.ops.tokens import flatten_tokens, unflatten_tokens
from llm_jax.sharding.axes import constrain
from llm_jax.sharding.mesh import MeshConfig, make_mesh
from tests.ops.test_attention import problem, with_gradients
from tests.tiny_models import abstract_mesh


def on_mesh(**sizes):
    return jax.set_mesh(make_mesh(MeshConfig(**sizes)))


def with_a_prefix(query, key, value, mask, bias):
    in_prefix = (np.arange(37) < np.array([[9], [30]])).astype(np.int32)
    return query, key, value, mask.replace(query_in_prefix=in_prefix, key_in_prefix=in_prefix), bias


def with_three_heads(query, key, value, mask, bias):
    return query[:, :3], key, value, mask, bias[:3]


# Two rows of 37 tokens and four heads, unless said.
CASES = {
    "copied keys": ({"sequence": 2, "tensor": 2}, problem(causal=True, window=11, kv_heads=2, biased=True)),
    "rows dealt out": ({"sequence": 8}, with_a_prefix(*problem(causal=True, kv_heads=2, packed=True, biased=True))),
    "zeros for heads": ({"sequence": 4}, with_three_heads(*problem(keys=29, kv_heads=1, packed=True, biased=True))),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_and_its_gradients_equal_one_devices(case, monkeypatch):
    monkeypatch.setitem(blocked.BLOCK, "cpu", 8)
    sizes, arguments = CASES[case]
    expected = with_gradients(plain.attention, *arguments)
    with on_mesh(**sizes):
        found = with_gradients(functools.partial(attend, kernel="blocked"), *arguments)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-5)


def test_a_deal_wastes_nothing_where_the_devices_divide_rows_times_heads_and_keeps_heads_with_their_keys():
    for rows, kv_heads, group_size, devices in itertools.product(range(1, 5), range(1, 9), range(1, 8), (2, 3, 8, 16)):
        heads = kv_heads * group_size
        dealt = deal(rows, heads, kv_heads, devices)
        assert dealt.row_parts * dealt.head_parts == devices
        assert dealt.row_parts * dealt.rows >= rows and dealt.head_parts * dealt.heads >= heads
        assert (devices * dealt.rows * dealt.heads == rows * heads) == (rows * heads % devices == 0)
        copies = np.repeat(np.arange(kv_heads), dealt.kv_copies)
        assert np.repeat(copies, dealt.heads // dealt.kv_heads).tolist() == [h // group_size for h in range(heads)]


def test_a_deal_with_zeros_is_reported_with_its_cost_and_the_sizes_that_avoid_it():
    with jax.sharding.use_abstract_mesh(abstract_mesh(MeshConfig(fsdp=2, sequence=8))):
        assert re.search(r"1 x 28, .* 1\.14 times .*sequence=4, .* of 2 rows", uneven_deal(batch_size=2, num_heads=28))
        assert uneven_deal(batch_size=4, num_heads=28) == ""


def test_the_loss_in_uneven_chunks_of_uneven_pieces_equals_optax(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 400)
    random = np.random.default_rng(0)
    hidden, table = (random.normal(size=shape).astype(np.float32) for shape in ((4, 19, 16), (64, 16)))
    targets, weights = random.integers(64, size=(4, 19)), random.integers(2, size=(4, 19)).astype(np.float32)

    def theirs(hidden, table):
        nats = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets)
        return (weights * nats).sum(), -nats

    def ours(hidden, table):
        log_probs, _ = cross_entropy.target_log_probs(hidden, table, targets, 64)
        return cross_entropy.cross_entropy(hidden, table, targets, weights, 64)[0], log_probs

    with on_mesh(fsdp=2, sequence=4):
        assert cross_entropy.chunk_count(4, 19, 64) == 2  # of a device's five tokens
        results = [jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(hidden, table) for loss in (ours, theirs)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5), *results)


@pytest.mark.parametrize("length", [20, 19])
def test_flattened_tokens_stay_on_their_devices(length):
    shape = (4, length, 3)
    tokens = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)

    def product(tokens):
        matrix = flatten_tokens(constrain(tokens, "batch", "length", "features"))
        return matrix.T @ matrix

    with on_mesh(fsdp=2, sequence=4):
        compiled = jax.jit(product).lower(tokens).compile()
        assert "all-reduce" in compiled.as_text()
        assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
        np.testing.assert_array_equal(compiled(tokens), np.einsum("btd,bte->de", tokens, tokens))
        there_and_back = jax.jit(lambda tokens: unflatten_tokens(flatten_tokens(tokens), 4, length))
        np.testing.assert_array_equal(there_and_back(tokens), tokens)
