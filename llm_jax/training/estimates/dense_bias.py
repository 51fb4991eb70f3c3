"""T5's bias as cuDNN takes it: for every pair of a whole row, so that long rows make it the largest array."""

from llm_jax.training.estimates.cut_rows import deal_of
from llm_jax.training.estimates.stacks import StackCost
from llm_jax.training.estimates.workload import Share

_SHORT_ROW = 1024  # Up to this length it takes too little to matter, and is left out.


def _pairs(share: Share, stack: StackCost) -> int:
    is_dense = share.config.positions == "relative" and share.work.kernels[stack.name] == "cudnn"
    return deal_of(share).heads * stack.length**2 if is_dense and stack.length > _SHORT_ROW else 0


def working_bias_bytes(share: Share, stack: StackCost) -> int:
    """The bias, and its gradient, which is then summed in float32."""
    return _pairs(share, stack) * (2 * share.work.itemsize + 4)


def kept_bias_bytes(share: Share, stack: StackCost) -> int:
    """Unrolled layers share one. A scan without remat keeps each layer's own."""
    is_kept = share.scanned and share.choice.remat == "none"
    return round(stack.backward * stack.layers) * _pairs(share, stack) * share.work.itemsize if is_kept else 0


def moved_bias_bytes(share: Share, stack: StackCost) -> int:
    """Each layer writes it and reads its gradient. What a scan keeps is zeroed, copied in, and copied out."""
    return 2 * stack.layers * _pairs(share, stack) * share.work.itemsize + 5 * kept_bias_bytes(share, stack)
