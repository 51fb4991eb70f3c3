"""The vocabulary projection and its loss, taken in chunks of the length so that the logits never exist whole."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from llm_jax.ops.attention.mask import HIDDEN
from llm_jax.ops.matmul import product
from llm_jax.sharding.axes import constrain, shards
from llm_jax.sharding.target import platform

CHUNK_LOGITS = 2**26  # on one device
CHUNK_BFLOAT16_LOGITS = 2**30  # Each chunk reads and writes the table's whole gradient, so few are faster.
_ROUNDING = 1e-3  # nats

Sums = tuple[jax.Array, jax.Array, jax.Array]


def has_bfloat16_logits(dtype: Any) -> bool:
    """Whether training writes its logits in bfloat16. On a GPU, reading them costs as much as making them."""
    return platform() == "gpu" and dtype == jnp.bfloat16


def logits(hidden: jax.Array, table: jax.Array, vocab_size: int) -> jax.Array:
    """[B, T, V] in float32, with the table's padding masked."""
    table = table.astype(hidden.dtype)
    batch, length, _ = hidden.shape
    if length < shards("length"):  # A prompt's last token is still on the device that had its piece.
        hidden = constrain(hidden, "batch", None, "features")
    decodes_several_rows = length == 1 and batch > 1
    if decodes_several_rows and platform() == "cpu":
        # XLA repacks a product's right operand at each call, so the table has to be the left one.
        columns = jax.lax.optimization_barrier(hidden[:, 0].T)
        transposed = jax.lax.optimization_barrier(product("vd,db->vb", table, columns, jnp.float32))
        scores = transposed.T[:, None]
    else:
        scores = product("btd,vd->btv", hidden, table, jnp.float32)
    if vocab_size < len(table):
        real = jnp.arange(len(table)) < vocab_size
        # On a CPU a choice among the scores would copy them.
        scores = scores + jnp.where(real, 0, HIDDEN) if platform() == "cpu" else jnp.where(real, scores, HIDDEN)
    return constrain(scores, "batch", "length", "vocab")


def chunk_count(batch: int, length: int, rows: int, in_bfloat16: bool = False) -> int:
    """The fewest chunks that keep a device's logits within their limit."""
    limit = CHUNK_BFLOAT16_LOGITS if in_bfloat16 else CHUNK_LOGITS
    own_length = math.ceil(length / shards("length"))
    on_device = batch * own_length * rows / (shards("batch") * shards("vocab"))
    return min(own_length, 2 ** max(0, math.ceil(math.log2(on_device / limit))))


def _split(array: jax.Array, chunks: int) -> jax.Array:
    """[B, T, ...] to [chunks, B, T / chunks, ...]. A chunk takes some of each device's piece, so no token moves."""
    pieces, batch, rest = shards("length"), len(array), array.shape[2:]
    if pieces == 1:
        return _to_a_multiple(array, 1, chunks).reshape(batch, chunks, -1, *rest).swapaxes(0, 1)
    by_piece = _to_a_multiple(array, 1, pieces).reshape(batch, pieces, -1, *rest)
    by_chunk = _to_a_multiple(by_piece, 2, chunks).reshape(batch, pieces, chunks, -1, *rest)
    return constrain(jnp.moveaxis(by_chunk, 2, 0).reshape(chunks, batch, -1, *rest), None, "batch", "length")


def _join(array: jax.Array, length: int) -> jax.Array:
    """The inverse of `_split`."""
    pieces, (chunks, batch), rest = shards("length"), array.shape[:2], array.shape[3:]
    if pieces == 1:
        return array.swapaxes(0, 1).reshape(batch, -1, *rest)[:, :length]
    by_chunk = jnp.moveaxis(array.reshape(chunks, batch, pieces, -1, *rest), 0, 2)
    by_piece = by_chunk.reshape(batch, pieces, -1, *rest)[:, :, : math.ceil(length / pieces)]
    return constrain(by_piece.reshape(batch, -1, *rest)[:, :length], "batch", "length")


def _to_a_multiple(array: jax.Array, axis: int, count: int) -> jax.Array:
    padding = [(0, -size % count if each == axis else 0) for each, size in enumerate(array.shape)]
    return jnp.pad(array, padding)


def _is_target(targets: jax.Array, scores: jax.Array) -> jax.Array:
    """A comparison, since a gather would collect a sharded vocabulary on every device."""
    return targets[..., None] == jnp.arange(scores.shape[-1])


def _of_targets(targets: jax.Array, scores: jax.Array) -> jax.Array:
    if platform() != "tpu" and shards("vocab") == 1:  # The comparison would cost a pass over the logits.
        return jnp.take_along_axis(scores, targets[..., None], -1, mode="clip")[..., 0]
    return jnp.where(_is_target(targets, scores), scores, 0).sum(-1)


def _bfloat16_logits(hidden: jax.Array, table: jax.Array, vocab_size: int) -> jax.Array:
    """`logits`, written in the compute type and cast to float32 as they are read."""
    written = constrain(product("btd,vd->btv", hidden, table, hidden.dtype), "batch", "length", "vocab")
    scores = jax.lax.optimization_barrier(written).astype(jnp.float32)
    return jnp.where(jnp.arange(len(table)) < vocab_size, scores, HIDDEN) if vocab_size < len(table) else scores


def _max_and_logsumexp(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The compiler takes the maximum once, since `logsumexp` has the same one inside."""
    return scores.max(-1), jax.nn.logsumexp(scores, -1)


def _max_and_logsumexp_in_one_pass(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The maximum and the sum together (Milakov and Gimelshein 2018), so that the logits are read once for both."""

    def merge(one: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (one_max, one_sum), (other_max, other_sum) = one, other
        shrink = jnp.exp(-jnp.abs(one_max - other_max))
        total = jnp.where(one_max > other_max, one_sum + other_sum * shrink, one_sum * shrink + other_sum)
        return jnp.maximum(one_max, other_max), total

    empty = (jnp.float32(HIDDEN), jnp.float32(0))
    row_max, total = jax.lax.reduce((scores, jnp.ones_like(scores)), empty, merge, (scores.ndim - 1,))
    return row_max, row_max + jnp.log(total)


def is_predicted(target_score: jax.Array, row_max: jax.Array, log_z: jax.Array, vocab_size: int) -> jax.Array:
    """Whether no token is likelier than the target. A model that finds all tokens alike predicts none."""
    return (target_score >= row_max) & (log_z - row_max < math.log(vocab_size) - _ROUNDING)


def target_log_probs(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """Each target's log-probability, and whether it is the likeliest token; both [B, T]."""
    table = constrain(table.astype(hidden.dtype), "vocab", "features")
    chunks = chunk_count(len(targets), targets.shape[1], len(table))

    def score(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores = logits(chunk[0], table, vocab_size)
        chosen = _of_targets(chunk[1], scores)
        return chosen - jax.nn.logsumexp(scores, -1), chosen >= scores.max(-1)

    log_probs, likeliest = jax.lax.map(score, (_split(hidden, chunks), _split(targets, chunks)))
    return _join(log_probs, targets.shape[1]), _join(likeliest, targets.shape[1])


def cross_entropy(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, vocab_size: int, z_loss: float = 0.0
) -> Sums:
    """Weighted sums: the loss with z-loss, to differentiate; the cross-entropy and the predicted targets, to report."""
    objective, nats, predicted = _cross_entropy(hidden, table, targets, weights, vocab_size, z_loss)
    return objective, jax.lax.stop_gradient(nats), jax.lax.stop_gradient(predicted)


def _with_gradients(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, vocab_size: int, z_loss: float
) -> tuple[Sums, tuple[jax.Array, jax.Array]]:
    """The loss is a scalar, so its gradients can be taken while a chunk's logits are at hand: none is made twice."""
    cast_table = constrain(table.astype(hidden.dtype), "vocab", "features")
    in_bfloat16 = has_bfloat16_logits(hidden.dtype)
    chunks = chunk_count(len(targets), targets.shape[1], len(table), in_bfloat16)
    one_pass = in_bfloat16 and shards("vocab") == 1  # The mesh has no collective for its pairs.

    def add_chunk(table_gradient: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        hidden, targets, weights = chunk
        scores = (_bfloat16_logits if in_bfloat16 else logits)(hidden, cast_table, vocab_size)
        row_max, log_z = _max_and_logsumexp_in_one_pass(scores) if one_pass else _max_and_logsumexp(scores)
        target_score = _of_targets(targets, scores)
        nats = (weights * (log_z - target_score)).sum()
        predicted = (weights * is_predicted(target_score, row_max, log_z, vocab_size)).sum()
        probabilities = jnp.exp(scores - log_z[..., None])
        score_grad = probabilities * (1 + 2 * z_loss * log_z)[..., None] - _is_target(targets, scores)
        score_grad = (weights[..., None] * score_grad).astype(hidden.dtype)
        # Under fsdp each chunk's part is whole on every device and then crosses the mesh, so it keeps the small type.
        part = product("btv,btd->vd", score_grad, hidden, hidden.dtype if shards("embed") > 1 else table.dtype)
        table_gradient += constrain(part, "vocab", "embed")
        hidden_gradient = product("btv,vd->btd", score_grad, cast_table, hidden.dtype)
        objective = nats + z_loss * (weights * log_z**2).sum()
        return constrain(table_gradient, "vocab", "embed"), ((objective, nats, predicted), hidden_gradient)

    parts = tuple(_split(array, chunks) for array in (hidden, targets, weights))
    table_gradient, (sums, hidden_gradient) = jax.lax.scan(add_chunk, jnp.zeros_like(table), parts)
    return jax.tree.map(jnp.sum, sums), (_join(hidden_gradient, targets.shape[1]), table_gradient)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _cross_entropy(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, vocab_size: int, z_loss: float
) -> Sums:
    return _with_gradients(hidden, table, targets, weights, vocab_size, z_loss)[0]


def _scale_gradients(
    vocab_size: int, z_loss: float, gradients: tuple[jax.Array, jax.Array], scale: Sums
) -> tuple[jax.Array | None, ...]:
    return *((gradient * scale[0]).astype(gradient.dtype) for gradient in gradients), None, None


_cross_entropy.defvjp(_with_gradients, _scale_gradients)
