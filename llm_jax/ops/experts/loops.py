"""One device's loops over its experts and their tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from llm_jax.ops.experts.tiles import Tiles
from llm_jax.ops.tuning import is_tuned


class Tokens(NamedTuple):
    """What travels to the experts."""

    x: jax.Array  # [N, D]
    gates: jax.Array  # [N * C]
    seeds: jax.Array | None  # [N], for dropout


# From one expert's weights and a tile, to its output times the gates. It casts the weights that it is given.
Expert = Callable[[Any, Tokens], jax.Array]


def through_experts(expert: Expert, weights: Any, tokens: Tokens, tiles: Tiles) -> jax.Array:
    """[N, D]: the sum over each token's experts. `weights` have a leading axis of the device's own experts."""
    return (_needed_tiles if is_tuned() else _all_possible_tiles)(expert, weights, tokens, tiles)


def _all_possible_tiles(expert: Expert, weights: Any, tokens: Tokens, tiles: Tiles) -> jax.Array:
    """A loop of a fixed length, which JAX can differentiate in any way. The tiles that are left over are padding."""
    ends = jnp.cumsum(tiles.counts)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or it would keep a copy of the matrices for each tile.
    def take_tile(outputs: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        index = (ends[:-1] <= number).sum()
        slots = tiles.slots_of(index, number - ends[index] + tiles.counts[index])
        output = expert(_of_expert(weights, index), tiles.send(tokens, slots))
        return tiles.send_back(output, slots, outputs), None

    outputs, _ = jax.lax.scan(take_tile, _zeros_by_slot(tokens), jnp.arange(tiles.most(len(tokens.x))))
    return _sum_by_token(outputs, tokens)


def _forward(expert: Expert, weights: Any, tokens: Tokens, tiles: Tiles) -> jax.Array:
    def take_expert(index: jax.Array, outputs: jax.Array) -> jax.Array:
        own = _of_expert(weights, index)

        def take_tile(slots: jax.Array, outputs: jax.Array) -> jax.Array:
            return tiles.send_back(expert(own, tiles.send(tokens, slots)), slots, outputs)

        return _for_each_tile(tiles, index, take_tile, outputs)

    return _sum_by_token(_for_each_chosen_expert(tiles, take_expert, _zeros_by_slot(tokens)), tokens)


def _backward(expert: Expert, kept: tuple[Any, Tokens, Tiles], y_grad: jax.Array) -> tuple[Any, Tokens, None]:
    """It works each tile's hidden values out again, since their number is not known when the step is compiled."""
    weights, tokens, tiles = kept

    def take_expert(index: jax.Array, grads: Any) -> Any:
        own = _of_expert(weights, index)

        def take_tile(slots: jax.Array, grads: Any) -> Any:
            own_grad, x_grad, gates_grad = grads
            tile, tile_grad = tiles.send((tokens, y_grad), slots)
            # With respect to float32 weights, so that their gradient is summed over the tiles in float32.
            _, pull_back = jax.vjp(expert, _widen(own), tile)
            more_own, more = pull_back(tile_grad)
            own_grad = jax.tree.map(jnp.add, own_grad, more_own)
            return own_grad, tiles.send_back(more.x, slots, x_grad), tiles.send_back(more.gates, slots, gates_grad)

        weights_grad, *token_grads = grads
        zeros = jax.tree.map(jnp.zeros_like, _widen(own))
        own_grad, *token_grads = _for_each_tile(tiles, index, take_tile, (zeros, *token_grads))
        weights_grad = jax.tree.map(lambda all, one: all.at[index].set(one.astype(all.dtype)), weights_grad, own_grad)
        return weights_grad, *token_grads

    zeros = (jax.tree.map(jnp.zeros_like, weights), _zeros_by_slot(tokens), jnp.zeros_like(tokens.gates))
    weights_grad, x_grad, gates_grad = _for_each_chosen_expert(tiles, take_expert, zeros)
    return weights_grad, Tokens(_sum_by_token(x_grad, tokens), gates_grad, None), None


# Its loops end with the last tile that has a token, so JAX cannot reverse them by itself.
_needed_tiles = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_needed_tiles.defvjp(lambda expert, *inputs: (_forward(expert, *inputs), inputs), _backward)


def _for_each_chosen_expert(tiles: Tiles, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    """Decoding so reads only the matrices that its few tokens need."""
    chosen_first = jnp.argsort(tiles.counts == 0)
    with jax.named_scope("each_expert"):
        count = jnp.count_nonzero(tiles.counts)
        return jax.lax.fori_loop(0, count, lambda place, state: step(chosen_first[place], state), state)


def _for_each_tile(tiles: Tiles, index: jax.Array, step: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    with jax.named_scope("each_tile"):
        count = tiles.counts[index]
        return jax.lax.fori_loop(0, count, lambda tile, state: step(tiles.slots_of(index, tile), state), state)


def _of_expert(weights: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda weight: weight[index], weights)


def _widen(weights: Any) -> Any:
    return jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)


def _zeros_by_slot(tokens: Tokens) -> jax.Array:
    return jnp.zeros((len(tokens.gates), tokens.x.shape[1]), tokens.x.dtype)


def _sum_by_token(by_slot: jax.Array, tokens: Tokens) -> jax.Array:
    count, width = tokens.x.shape
    return by_slot.reshape(count, -1, width).sum(1)
