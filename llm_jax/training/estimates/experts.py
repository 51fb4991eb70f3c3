"""What sparse layers take beyond their own stated costs: tiles, their buffers and their travels, at an even load."""

import math
from typing import NamedTuple

from llm_jax.training.estimates.stacks import StackCost
from llm_jax.training.estimates.workload import Share

_TRIPS = (2, 3)  # Forward a token goes and comes back. Backward it goes with a gradient, and its own comes back.


class Tiling(NamedTuple):
    """Of one sparse layer on one device."""

    experts: int  # its own
    tiles: int  # for each
    rows: int  # of a tile
    choices: int  # that its own tokens make

    @property
    def padded_rows(self) -> int:
        return self.experts * self.tiles * self.rows


def tiling(share: Share, stack: StackCost) -> Tiling:
    """No load is quite even, so each expert starts one more tile than it can fill."""
    from llm_jax.ops.experts.tiles import tile_rows

    config, devices, tokens = share.config, share.choice.expert, max(share.tokens(stack), 1)
    assert config.num_experts
    rows = tile_rows(tokens, config.experts_per_token, config.num_experts, devices, share.work.platform)
    choices = tokens * config.experts_per_token
    load = devices * choices // config.num_experts
    return Tiling(
        config.num_experts // devices, min(load // rows + 1, math.ceil(devices * tokens / rows)), rows, choices
    )


def _expert_elements(share: Share) -> int:
    config = share.config
    return (3 if config.gated else 2) * config.d_model * config.d_ff // share.choice.tensor


def padding_multiply_adds(share: Share, stack: StackCost) -> float:
    """On the rows that fill up tiles, in all the passes of a microbatch."""
    if not stack.sparse_layers:
        return 0
    each = tiling(share, stack)
    remade = 2 / 3 if share.config.gated else 1 / 2  # all but the last product
    passes = 1 + stack.backward * (1 + remade + stack.trained_experts)
    return stack.sparse_layers * passes * (each.padded_rows - each.choices) * _expert_elements(share)


def routed_bytes(share: Share, stack: StackCost) -> float:
    """Of the tiles that a device trades in a microbatch. Each device along `tensor` trades whole tokens."""
    if not stack.sparse_layers:
        return 0
    forward, backward = _TRIPS
    rows = stack.sparse_layers * (forward + stack.backward * backward) * tiling(share, stack).padded_rows
    return rows * share.config.d_model * share.work.itemsize


def tile_count(share: Share, stack: StackCost) -> int:
    """In one pass of a microbatch."""
    if not stack.sparse_layers:
        return 0
    each = tiling(share, stack)
    return stack.sparse_layers * each.experts * each.tiles


def all_to_all_count(share: Share, stack: StackCost) -> int:
    return sum(_TRIPS) * tile_count(share, stack)


def loop_bytes(share: Share, stack: StackCost) -> int:
    """What the backward loops of one sparse layer hold, beside its gathered matrices."""
    if not stack.sparse_layers:
        return 0
    config, itemsize, each, expert = share.config, share.work.itemsize, tiling(share, stack), _expert_elements(share)
    # All its experts' gradients; and the matrices of the one at work, if it has several, with theirs in float32.
    gradients = stack.trained_experts * expert * (each.experts * itemsize + 4)
    matrices = expert * itemsize if each.experts > 1 else 0
    hidden_arrays = 6 if config.gated else 4  # the projections, the activation, and the gradient of each
    tile = each.rows * (hidden_arrays * config.d_ff // share.choice.tensor + 3 * config.d_model) * itemsize
    return round(gradients) + matrices + tile


def moved_in_loops(share: Share, stack: StackCost) -> float:
    """The bytes of a microbatch that a layer's own cost leaves out: those for the matrices, and for the padding."""
    if not stack.sparse_layers:
        return 0
    config, itemsize, each = share.config, share.work.itemsize, tiling(share, stack)
    expert, matrix = _expert_elements(share), config.d_model * config.d_ff // share.choice.tensor
    copied_out = (1 + stack.backward) * 2 * itemsize * expert if each.experts > 1 else 0
    # Its gradient is zeroed, cast and copied in. cuBLAS sums it over the tiles, but for the last matrix.
    gradient = 2 * (4 + itemsize) * expert + each.tiles * 3 * 4 * matrix
    for_an_expert = copied_out + stack.backward * stack.trained_experts * gradient
    stated = stack.total(lambda cost: cost.moved_bytes["none"] if cost.routed else 0)
    for_padding = share.for_rows(stated) / share.choice.tensor * (each.padded_rows / each.choices - 1)
    return stack.sparse_layers * each.experts * for_an_expert + for_padding
