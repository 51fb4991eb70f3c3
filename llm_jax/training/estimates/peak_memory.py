"""The peak memory of a training step on one device: the arrays that are alive at each of its stages, from shapes."""

from collections.abc import Iterator

from llm_jax.sharding.chips import Chip
from llm_jax.training.estimates.holdings import REST
from llm_jax.training.estimates.workload import Share, StackCost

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
    choice, itemsize = share.choice, share.work.itemsize
    weights = share.weight_bytes
    always = {"weights": weights, "optimizer": share.optimizer_bytes}
    if choice.microbatches > 1:  # Their sum. What does not change between them is made once, ahead of their loop.
        always |= {"gradients": weights, "weight_copies": _narrow_bytes(share) + share.table * (4 + itemsize)}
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
    remat, stacks = share.choice.remat, share.work.stacks
    made_again = sum(share.stack_bytes(stack, "none") - share.stack_bytes(stack, remat) for stack in stacks)
    return int(_EARLY_SHARE * made_again)


def _narrow_bytes(share: Share) -> int:
    return share.matrices * share.work.itemsize if share.work.itemsize < 4 else 0


def _stages(share: Share) -> Iterator[dict[str, int]]:
    """The loss, the backward pass of each stack, and the embedding's gradient."""
    choice, itemsize, stacks = share.choice, share.work.itemsize, list(share.work.stacks)
    alone = choice.microbatches == 1
    gradients = 4 * share.trained.stored(REST) // (1 if share.config.tie_embeddings else 2)  # the output table's

    def stage(working: int) -> dict[str, int]:
        kept = sum(share.stack_bytes(stack, choice.remat) for stack in stacks)
        copies = _narrow_bytes(share) if alone and stacks else 0
        if choice.remat == "none" and share.weight_shards > 1:  # It keeps the gathered matrices too.
            copies += share.state.gathered(*(stack.name for stack in stacks)) * itemsize
        return {"gradients": gradients, "weight_copies": copies, "activations": kept, "working": working}

    table_copy = share.table * itemsize if alone else 0
    yield stage(_loss_bytes(share) + table_copy)
    while stacks:
        gradients += share.trained.stored(stacks[-1].name) * itemsize
        yield stage(_backward_bytes(share, stacks[-1]))
        stacks.pop()
    yield stage(4 * (share.table + share.tokens(share.work.stacks[0]) * share.config.d_model))


def _loss_bytes(share: Share) -> int:
    """A chunk's logits and its part of the table's gradient; the hidden states, in float32 too, and their gradient."""
    itemsize, tokens = share.work.itemsize, share.tokens(share.work.stacks[-1])
    logits = tokens * share.vocab // share.loss_chunks
    part = share.table * itemsize if share.weight_shards > 1 else 0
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
    return matrices + made_again + share.for_rows(stream + (gradients + scratch) // choice.tensor)
