"""The peak memory of a training step on one device: the arrays that are alive at each of its stages, from shapes."""

from collections.abc import Iterator

from llm_jax.sharding.chips import Chip
from llm_jax.training.estimates.cut_rows import surplus_bytes
from llm_jax.training.estimates.dense_bias import kept_bias_bytes, working_bias_bytes
from llm_jax.training.estimates.experts import loop_bytes
from llm_jax.training.estimates.holdings import REST
from llm_jax.training.estimates.stacks import StackCost
from llm_jax.training.estimates.workload import Share

PARTS = ("weights", "optimizer", "gradients", "weight_copies", "activations", "working")
# Of a device's memory. A step still fits if its estimate is short by the rest. A CPU leaves room for other programs.
_USABLE = {"tpu": 0.85, "gpu": 0.9, "cpu": 0.6}
_SCHEDULERS_SHARE = 0.78  # of a GPU's whole memory, up to which XLA's scheduler trades memory for overlap
_OVERSHOOT = 0.1  # of a step's least memory, which the scheduler may add even beyond that
_EARLY_SHARE = 2 / 3  # of what remat makes again


def usable_bytes(chip: Chip) -> float:
    """What an estimate may come to."""
    return _USABLE[chip.platform] * chip.memory


def peak_bytes(share: Share) -> int:
    return sum(peak_memory(share).values())


def peak_memory(share: Share) -> dict[str, int]:
    """Bytes by part, at the fullest stage."""
    choice = share.choice
    always = {"weights": share.weight_bytes, "optimizer": share.optimizer_bytes}
    if choice.microbatches > 1:  # Their sum. What does not change between them is made once, ahead of their loop.
        copies = _copied_bytes(share) + _embedding_copy(share) + share.output_copy
        always |= {"gradients": share.trained_bytes, "weight_copies": copies}
    fullest = max(_stages(share), key=lambda stage: sum(stage.values()))
    parts = {part: always.get(part, 0) + fullest.get(part, 0) for part in PARTS}
    layers_have_collectives = share.weight_shards * choice.tensor > 1
    if share.work.platform == "gpu" and layers_have_collectives and not share.scanned:
        least = sum(parts.values())
        room = int(max(_SCHEDULERS_SHARE * share.work.chip_bytes - least, _OVERSHOOT * least))
        parts["working"] += max(0, min(_made_early(share) - parts["working"], room))
    return parts


def _made_early(share: Share) -> int:
    """To hide the collectives of unrolled layers, XLA may do remat's work long before it is needed. At most this."""
    return int(_EARLY_SHARE * sum(map(share.remade_bytes, share.stacks)))


def _copied_bytes(share: Share) -> int:
    return share.copied_matrices * share.work.itemsize


def _embedding_copy(share: Share) -> int:
    embedding = share.work.embedding
    return share.table * embedding.itemsize if embedding.trained or share.weight_shards > 1 else 0


def _stages(share: Share) -> Iterator[dict[str, int]]:
    """The loss, the backward pass of each stack, and the embedding's gradient."""
    work, choice, stacks = share.work, share.choice, list(share.stacks)
    alone = choice.microbatches == 1
    is_embedding_apart = work.embedding.trained and not share.config.tie_embeddings
    gradients = 4 * share.trained.stored(REST) // (2 if is_embedding_apart else 1)  # the output table's

    by_layer = _goes_layer_by_layer(share)

    def stage(working: int) -> dict[str, int]:
        keeps_casts = alone and stacks and not (by_layer and share.weight_shards > 1)
        copies = _copied_bytes(share) if keeps_casts else 0
        if choice.remat == "none" and share.weight_shards > 1:  # It keeps the gathered matrices too.
            copies += sum(round(stack.backward * share.state.gathered(stack.name)) for stack in stacks) * work.itemsize
        kept = sum(share.kept_bytes(stack) + kept_bias_bytes(share, stack) for stack in stacks)
        if choice.remat == "none":
            kept += sum(round(stack.backward * surplus_bytes(share, stack)) for stack in stacks)
        return {"gradients": gradients, "weight_copies": copies, "activations": kept, "working": working}

    yield stage(_loss_bytes(share) + (share.output_copy if alone else 0))
    while stacks:
        own_gradients = share.differentiated.stored(stacks[-1].name) * work.itemsize
        in_first_turn = own_gradients // stacks[-1].layers if by_layer else own_gradients
        gradients += in_first_turn
        yield stage(_backward_bytes(share, stacks[-1]))
        gradients += own_gradients - in_first_turn
        stacks.pop()
    if by_layer and alone:  # The layers' gradients are stacked in float32.
        yield stage(4 * share.differentiated.stored(*share.stack_names))
    if work.embedding.trained:
        yield stage(4 * (share.table + share.tokens(share.stacks[0]) * share.config.d_model))


def _goes_layer_by_layer(share: Share) -> bool:
    """Whether each layer's gradients take the place of its activations, and its cast shards go once they are gathered.

    Unrolled layers on a GPU do so. It is counted where experts make those arrays large; elsewhere it is a margin.
    """
    is_sparse = any(stack.sparse_layers for stack in share.stacks)
    return is_sparse and share.work.platform == "gpu" and not share.scanned and share.choice.remat == "none"


def _loss_bytes(share: Share) -> int:
    """A chunk's logits and its part of the table's gradient; the hidden states, in float32 too, and their gradient."""
    itemsize, tokens = share.work.itemsize, share.tokens(share.stacks[-1])
    logits = tokens * share.vocab // share.loss_chunks
    part = share.table * itemsize if share.weight_shards > 1 and share.work.output.trained else 0
    return 4 * logits + part + tokens * share.config.d_model * (4 + 2 * itemsize)


def _backward_bytes(share: Share, stack: StackCost) -> int:
    """One turn of the loop over layers: their matrices and activations whole, and the gradients that pass through."""
    itemsize, choice = share.work.itemsize, share.choice
    layers = [layer for layer, _ in stack.kinds]
    sublayers = [cost for layer in layers for cost in layer]
    matrices = len(layers) * (share.state.gathered(stack.name) // stack.layers * itemsize)
    made_again = sum(
        share.layer_bytes(stack, layer, "none") - share.layer_bytes(stack, layer, choice.remat) for layer in layers
    )
    gradients = max((cost.gradient_bytes for cost in sublayers), default=0)
    scratch = max((cost.scratch_bytes for cost in sublayers), default=0)
    stream = stack.length * share.config.d_model * (4 + itemsize)
    passing = share.for_rows(stream + (gradients + scratch) // choice.tensor)
    return matrices + made_again + passing + loop_bytes(share, stack) + working_bias_bytes(share, stack)
