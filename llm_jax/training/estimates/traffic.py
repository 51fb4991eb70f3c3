"""What a training step sends along each mesh axis."""

import math
from typing import NamedTuple

from llm_jax.sharding.axes import mesh_axes
from llm_jax.training.estimates.cut_rows import traded_bytes
from llm_jax.training.estimates.experts import all_to_all_count, routed_bytes
from llm_jax.training.estimates.workload import Share


class Traffic(NamedTuple):
    """Along one mesh axis in a step."""

    array_bytes: float = 0  # of the arrays that are gathered or scattered, whole. An all-reduce does both.
    collectives: int = 0
    exchanged_bytes: float = 0  # of a device's own arrays that go through an all-to-all


def traffic_bytes(share: Share) -> dict[str, int]:
    """What one device sends along each mesh axis in a step."""
    return {
        axis: int((each.array_bytes + each.exchanged_bytes) * (1 - 1 / share.shape[axis]))
        for axis, each in traffic(share).items()
    }


def traffic(share: Share) -> dict[str, Traffic]:
    """Matrices and their gradients cross the mesh once for each microbatch, however few rows it has."""
    found, microbatches = {}, share.choice.microbatches
    for axis in share.shape:
        weights = _for_weights(share, axis)
        tokens = _FOR_TOKENS[axis](share) if axis in _FOR_TOKENS else Traffic()
        found[axis] = Traffic(
            array_bytes=microbatches * (weights.array_bytes + tokens.array_bytes),
            collectives=microbatches * (weights.collectives + tokens.collectives),
            exchanged_bytes=microbatches * tokens.exchanged_bytes,
        )
    return found


def _for_weights(share: Share, axis: str) -> Traffic:
    (cutters,) = mesh_axes(["embed"], share.shape)
    if axis in cutters:
        inner = math.prod(share.shape[name] for name in cutters[cutters.index(axis) + 1 :])
        return _gathering_weights(share, axis, inner)
    return _summing_gradients(share) if axis == "data" else Traffic()


def _matrix_count(share: Share) -> int:
    return sum(stack.total(lambda cost: cost.matrices) for stack in share.stacks)


def _table_gradient_bytes(share: Share) -> int:
    """The output table's gradient crosses for each chunk of the loss, and the embedding's once."""
    work = share.work
    output_table = share.loss_chunks * (work.itemsize if share.weight_shards > 1 else 4)
    return share.table * (output_table * work.output.trained + 4 * work.embedding.trained)


def _summing_gradients(share: Share) -> Traffic:
    work, tables = share.work, float(_table_gradient_bytes(share))
    if work.platform == "gpu":  # Its compiler sums the tables' gradients over all the loops first.
        tables = (work.output.trained + work.embedding.trained) * 4 * share.table / share.choice.microbatches
    matrices = share.differentiated.stored(*share.stack_names) * work.itemsize
    return Traffic(2 * (matrices + tables / share.weight_shards), 2 * _matrix_count(share))


def _gathering_weights(share: Share, axis: str, inner: int) -> Traffic:
    """And scattering their gradients. Only a part of a table crosses an axis that has `inner` places within it."""
    work, choice, itemsize = share.work, share.choice, share.work.itemsize
    tables: float = 2 * share.table * itemsize
    if work.platform == "gpu":  # The embedding is gathered as it is held, ahead of the loop over microbatches.
        embedding = work.embedding.itemsize / choice.microbatches
        tables = share.table * (embedding + (0 if share.config.tie_embeddings else itemsize))
    tables += _table_gradient_bytes(share)
    is_remade = choice.remat != "none"
    matrices = sum(
        (1 + is_remade * stack.backward) * share.state.gathered_along(axis, stack.name) for stack in share.stacks
    )
    gradients = share.differentiated.gathered_along(axis, *share.stack_names)
    return Traffic((matrices + gradients) * itemsize + tables / inner, (3 if is_remade else 2) * _matrix_count(share))


def _along_tensor(share: Share) -> Traffic:
    """The residual stream is gathered before each sublayer and scattered after it, in both passes and by remat."""
    itemsize, stacks = share.work.itemsize, share.stacks
    is_remade = share.choice.remat != "none"
    crossings = 6 if is_remade else 5
    for_a_sublayer, for_a_stack = float(crossings * itemsize), 0
    if share.work.platform == "gpu":  # There a norm's result is gathered in float32, as the embeddings are summed.
        for_a_sublayer = 4 * share.norm_gathers + (4 if is_remade else 3.5) * itemsize
        for_a_stack = 2 * 4 + 2 * itemsize
    forward_only = (4 if share.work.platform == "gpu" else itemsize) + itemsize
    values = 0.0
    for stack in stacks:
        for_each = forward_only + stack.backward * (for_a_sublayer - forward_only)
        values += share.tokens(stack) * (stack.sublayers * for_each + for_a_stack)
    return Traffic(values * share.config.d_model, crossings * sum(stack.sublayers for stack in stacks))


def _along_sequence(share: Share) -> Traffic:
    passes = 2 if share.choice.remat == "none" else 3
    all_to_alls = 4 * passes * sum(stack.attentions for stack in share.stacks)
    return Traffic(0, all_to_alls, sum(traded_bytes(share, stack) for stack in share.stacks))


def _along_expert(share: Share) -> Traffic:
    all_to_alls = sum(all_to_all_count(share, stack) for stack in share.stacks)
    return Traffic(0, all_to_alls, sum(routed_bytes(share, stack) for stack in share.stacks))


_FOR_TOKENS = {"expert": _along_expert, "sequence": _along_sequence, "tensor": _along_tensor}
