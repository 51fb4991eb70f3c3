"""The time of a training step: its products, attention, other kernels and collectives, none of which overlaps."""

import math
from typing import NamedTuple

from llm_jax.sharding.chips import Chip, Machine
from llm_jax.sharding.target import ADA
from llm_jax.training.estimates.cut_rows import attended_rows
from llm_jax.training.estimates.experts import padding_multiply_adds
from llm_jax.training.estimates.other_kernels import kernel_count, moved_bytes
from llm_jax.training.estimates.traffic import Traffic, traffic
from llm_jax.training.estimates.workload import Share


class Sustained(NamedTuple):
    """The shares of a chip's published rates that its kernels reach."""

    products: float = 1
    attention: float = 1
    memory: float = 1
    links: float = 1


# docs/plan.md has the sources. Nothing is known of the others', so they run at their peak.
_SUSTAINED = {"gpu": Sustained(products=2 / 3, attention=0.4, memory=0.8, links=0.8)}
_HOP_SECONDS = 1e-6
_LAUNCH_SECONDS = 2e-6  # of a kernel on a GPU
_FLOAT32_SLOWDOWN = {"tpu": 6, "gpu": 15, "cpu": 1}  # A TPU takes six passes; a GPU does without its tensor cores.


def step_seconds(share: Share, machine: Machine) -> dict[str, float]:
    """By what they are spent on: products ("compute"), attention, other kernels ("memory"), and each mesh axis."""
    chip = machine.chip
    sustained = _SUSTAINED.get(chip.platform, Sustained())
    flops = chip.flops / (_FLOAT32_SLOWDOWN[chip.platform] if share.work.itemsize == 4 else 1)
    in_products, in_attention = _flops(share, chip)
    memory_rate = sustained.memory * chip.memory_rate
    seconds = {
        "compute": in_products / (sustained.products * flops) + _adapter_bytes(share) / memory_rate,
        "attention": in_attention / (sustained.attention * flops),
        "memory": moved_bytes(share) / memory_rate,
    }
    if chip.platform == "gpu":
        seconds["memory"] += kernel_count(share) * _LAUNCH_SECONDS
    inner = math.prod(share.shape.values())
    for axis, sent in traffic(share).items():
        size = share.shape[axis]
        inner //= size
        sending = _sending_seconds(sent, machine, size, inner) / sustained.links
        seconds[axis] = sending + sent.collectives * (size - 1) * _HOP_SECONDS
    return seconds


def _flops(share: Share, chip: Chip) -> tuple[float, float]:
    """In products and in attention, with what remat computes again. Those in float8 count half."""
    choice, stacks = share.choice, share.stacks
    in_layers = in_attention = 0.0
    for stack in stacks:
        in_layers += stack.multiply_adds + stack.backward * stack.total(lambda cost: cost.recomputed[choice.remat])
        passes = 1 + stack.backward * (3 if choice.remat == "full" else 2)
        in_attention += passes * stack.total(lambda cost: cost.in_attention)
    has_float8 = share.work.recipe.precision == "float8" and chip.cuda_capability >= ADA
    speedup = 2 if has_float8 else 1
    in_output = (3 if share.work.output.trained else 2) * stacks[-1].length * share.table
    for_a_row = (in_layers - in_attention) / speedup / choice.tensor + in_output
    on_padding = sum(padding_multiply_adds(share, stack) for stack in stacks) / speedup
    in_products = share.rows / choice.sequence * for_a_row + on_padding
    return 2 * choice.microbatches * in_products, 2 * choice.microbatches * attended_rows(share) * in_attention


def _adapter_bytes(share: Share) -> float:
    """An adapter's products are so thin that they take as long as they read and write."""
    choice = share.choice
    passes = 3 if choice.remat == "none" else 4
    values = sum(share.tokens(stack) * stack.adapted_widths for stack in share.stacks)
    return choice.microbatches * passes * values * share.work.itemsize / choice.tensor


def _sending_seconds(sent: Traffic, machine: Machine, size: int, inner: int) -> float:
    """Along a mesh axis of `size`, each of whose places holds `inner` neighbouring devices."""
    chip = machine.chip
    linked = min(size, max(1, machine.chips // inner))  # the part of the axis within one slice or node
    rate = chip.link_rate
    if chip.torus_axes and linked > 1:  # An axis has the links of as many of the torus's sides as it spans.
        side = machine.chips ** (1 / chip.torus_axes)
        sides = math.log(linked) / math.log(side)
        rate *= max(1, sides) * (2 if machine.wraps and linked >= round(side) else 1)
    # A gather brings each part over the network once for a whole node. In an all-to-all no two devices want the same.
    gathering = (1 - 1 / linked) / rate + (1 / linked - 1 / size) / chip.network_rate
    hops = max(1, linked / 4) if chip.torus_axes else 1  # On a torus a part passes the devices in between.
    exchanging = hops * (linked - 1) / size / rate + (1 - linked / size) / chip.network_rate
    return sent.array_bytes * gathering + sent.exchanged_bytes * exchanging
