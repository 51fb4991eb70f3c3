"""The kernels that are neither products nor attention, which take as long as they read and write."""

from llm_jax.training.estimates.cut_rows import traded_bytes
from llm_jax.training.estimates.dense_bias import moved_bias_bytes
from llm_jax.training.estimates.experts import moved_in_loops, tile_count
from llm_jax.training.estimates.holdings import REST
from llm_jax.training.estimates.stacks import StackCost
from llm_jax.training.estimates.workload import Share

_KERNELS_IN_A_SUBLAYER = 14
_KERNELS_FOR_A_TILE = 24
# How often a GPU reads or writes the residual stream for one sublayer's norm and sum.
_NORM_PASSES = {"rmsnorm": (3, 8), "layernorm": (4, 10)}  # forward and backward
_FORWARD_SHARE = 1 / 3  # of what both passes move


def kernel_count(share: Share) -> int:
    sublayers = sum(stack.sublayers for stack in share.stacks)
    for_each = _KERNELS_IN_A_SUBLAYER * (3 if share.scanned else 1)
    tiles = sum(tile_count(share, stack) for stack in share.stacks)
    return share.choice.microbatches * (sublayers * for_each + tiles * _KERNELS_FOR_A_TILE)


def moved_bytes(share: Share) -> float:
    """In a step, on one device."""
    return _on_a_gpu(share) if share.work.platform == "gpu" else _elsewhere(share)


def _elsewhere(share: Share) -> float:
    """Each pass reads the matrices, and writes and reads the activations that it makes, or their gradients."""
    choice, itemsize = share.choice, share.work.itemsize
    activations = sum(_passes(share, stack) for stack in share.stacks)
    matrices = (share.gathered_matrices + share.table * share.loss_chunks) * itemsize
    logits = 4 * share.tokens(share.stacks[-1]) * share.vocab
    summed_gradients = 2 * share.trained_bytes if choice.microbatches > 1 else 0
    microbatch = 2 * activations + 3 * matrices + 4 * logits + summed_gradients
    return choice.microbatches * microbatch + 3 * share.trained_bytes + 2 * share.optimizer_bytes


def _passes(share: Share, stack: StackCost) -> float:
    """The activations that all the passes make."""
    return (1 + stack.backward) * share.stack_bytes(stack, "none") + share.remade_bytes(stack)


def _on_a_gpu(share: Share) -> float:
    """As XLA fuses the step. A product's own reading hides behind its arithmetic."""
    in_stacks = sum(_in_stack(share, stack) for stack in share.stacks)
    microbatch = in_stacks + _for_weights(share) + _in_loss(share)
    return share.choice.microbatches * microbatch + _in_optimizer(share)


def _in_stack(share: Share, stack: StackCost) -> float:
    choice, itemsize = share.choice, share.work.itemsize
    stream = share.tokens(stack) * share.config.d_model
    forward_passes = 1 if choice.remat == "none" else 2
    forward, backward = _NORM_PASSES[share.config.norm]
    norm = (forward_passes * forward + backward) * stream * itemsize / choice.tensor
    if choice.tensor > 1:  # The norm writes float32, which is gathered and then cast; and gradients are summed whole.
        norm += share.norm_gathers * stream * (4 + itemsize) + stream * itemsize
    if share.config.dropout:
        norm += 2 * stream * itemsize / choice.tensor
    moved = (
        stack.sublayers * norm
        + share.for_rows(stack.total(lambda cost: cost.moved_bytes.get(choice.remat, 0))) / choice.tensor
    )
    if share.work.recipe.precision == "float8":  # Each operand is read for its scale, cast, and transposed.
        moved += 4 * share.stack_bytes(stack, "none")
    moved *= _FORWARD_SHARE + stack.backward * (1 - _FORWARD_SHARE)
    if share.scanned:  # What is kept is filled with zeros, copied in, and copied out.
        moved += 5 * share.kept_bytes(stack)
    moved += 2 * traded_bytes(share, stack)  # Heads are sorted by device on one side of an all-to-all.
    moved += moved_in_loops(share, stack) + moved_bias_bytes(share, stack)
    return moved + (3 if stack.backward else 1) * 4 * stream  # its embeddings


def _for_weights(share: Share) -> float:
    """Their casts, and the sum of their gradients."""
    choice, itemsize = share.choice, share.work.itemsize
    with_gradients = share.differentiated.stored(*share.stack_names)
    moved = max(with_gradients, share.copied_matrices) * (4 + itemsize)
    if choice.microbatches > 1:
        moved += with_gradients * (2 * 4 + itemsize) + 3 * 4 * share.trained.stored(REST)
    if share.scanned:  # Each pass copies a layer's matrices out of their stacks, and the gradients go into theirs.
        # cuBLAS reads frozen ones in place, unless they are gathered.
        copied_out = share.state.stored(*share.stack_names) if share.weight_shards > 1 else with_gradients
        moved += (4 * copied_out + 2 * with_gradients) * itemsize
        if choice.remat == "none" and share.weight_shards > 1:  # It keeps the gathered matrices too.
            moved += 5 * share.gathered_matrices * itemsize
    return moved


def _in_loss(share: Share) -> float:
    logit_size = 2 if share.work.bfloat16_logits else 4
    passes = 3 if share.work.bfloat16_logits and share.choice.tensor == 1 else 4
    logits = passes * logit_size * share.tokens(share.stacks[-1]) * share.vocab
    if not share.work.output.trained:
        return logits
    summing = share.loss_chunks * 10 * share.table / share.weight_shards if share.weight_shards > 1 else 0
    return logits + summing + share.table * (2 * 4 + share.work.itemsize)


def _in_optimizer(share: Share) -> float:
    return 4 * share.trained_bytes + 2 * share.optimizer_bytes
