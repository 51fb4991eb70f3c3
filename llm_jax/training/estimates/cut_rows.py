"""What attention takes where `mesh.sequence` cuts the rows: each device trades its pieces for a few whole heads."""

import functools

from llm_jax.ops.attention.sequence import Deal, deal
from llm_jax.training.estimates.stacks import StackCost
from llm_jax.training.estimates.workload import Share

_deal = functools.cache(deal)


def deal_of(share: Share) -> Deal:
    config, choice = share.config, share.choice
    return _deal(share.rows, config.num_heads // choice.tensor, config.num_kv_heads // choice.tensor, choice.sequence)


def attended_rows(share: Share) -> float:
    """A device's attention, in rows with all their heads. Heads that do not divide are filled up with zeros."""
    dealt = deal_of(share)
    return dealt.rows * dealt.heads / share.config.num_heads


def dealt_bytes(share: Share, stack: StackCost) -> int:
    """Of the queries, keys, values and results that a device trades in one pass through a stack."""
    if share.choice.sequence == 1:
        return 0
    dealt = deal_of(share)
    heads = dealt.heads * stack.attentions * stack.length + dealt.kv_heads * stack.keys
    return 2 * dealt.rows * heads * share.config.head_dim * share.work.itemsize


def surplus_bytes(share: Share, stack: StackCost) -> int:
    """What those have beyond an even share: copies of key-value heads, and the zeros."""
    config = share.config
    heads = config.num_heads * stack.attentions * stack.length + config.num_kv_heads * stack.keys
    even_share = share.for_rows(2 * heads * config.head_dim * share.work.itemsize) // share.choice.tensor
    return max(0, dealt_bytes(share, stack) - even_share)


def traded_bytes(share: Share, stack: StackCost) -> float:
    """In all the passes of a microbatch. Any remat trades them again."""
    again = 1 if share.choice.remat == "none" else 2
    return (1 + again * stack.backward) * dealt_bytes(share, stack)
