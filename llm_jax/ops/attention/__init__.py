"""The one entry point to attention.

Each kernel is a file here with two functions: `obstacle(problem)` says why it cannot take a problem, if it cannot, and
`attention(query, key, value, mask, bias, scale)` works on one device's shard.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import jax

from llm_jax.errors import UserError
from llm_jax.ops.attention import blocked, cudnn, plain, sequence
from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.attention.per_device import on_each_device
from llm_jax.ops.attention.problem import Problem
from llm_jax.ops.tuning import is_tuned
from llm_jax.sharding.axes import shards
from llm_jax.sharding.target import platform

Kernel = Literal["auto", "plain", "blocked", "cudnn", "splash", "pallas"]

FUSED: dict[str, tuple[Kernel, ...]] = {"cpu": (), "gpu": ("cudnn",), "tpu": ("splash", "pallas")}  # the best first
# Plain attention is as fast as blocked, and about as small, while the scores are a narrow strip or a few tiles.
NARROW, SHORT = 128, 512


def _file_of(kernel: Kernel) -> ModuleType:
    return importlib.import_module(f"{__name__}.{kernel}")  # Late, since Pallas is slow to import.


def obstacle(kernel: Kernel, problem: Problem) -> str | None:
    return _file_of(kernel).obstacle(problem)


def candidates(asked: Kernel, problem: Problem) -> list[Kernel]:
    """The kernels to try, the best first. One that is asked for and cannot apply is an error."""
    if asked != "auto":
        if reason := obstacle(asked, problem):
            raise UserError(f"attention={asked} {reason}. Set attention=auto.")
        return [asked]
    fused = [kernel for kernel in FUSED[platform()] if not obstacle(kernel, problem)]
    return [*fused, "plain"] if _has_few_scores(problem) else [*fused, "blocked", "plain"]


def _has_few_scores(problem: Problem) -> bool:
    skips_tiles = problem.causal and not problem.has_prefix
    longest = blocked.BLOCK[platform()] if skips_tiles else SHORT
    return max(problem.queries, problem.keys) <= longest or _is_narrow(problem)


def _is_narrow(problem: Problem) -> bool:
    return min(problem.queries, problem.keys) <= NARROW


def _needs_comparing(kernel: Kernel, problem: Problem) -> bool:
    """Our own kernel, and cuDNN beyond its common use: its bias gradient has been wrong before."""
    return kernel == "pallas" or (kernel == "cudnn" and (problem.biased or problem.rows != "whole"))


def _choose(asked: Kernel, problem: Problem) -> Callable[..., jax.Array]:
    """A training run compares and names its kernels, so `auto` here means scoring, decoding or a user's code."""
    kernels = candidates(asked, problem)
    if asked != "auto":
        return _file_of(asked).attention
    if not is_tuned():
        return plain.attention if _has_few_scores(problem) else blocked.with_automatic_gradients
    if _is_narrow(problem):
        return plain.attention
    trusted = next(kernel for kernel in kernels if not _needs_comparing(kernel, problem))
    return _file_of(trusted).attention


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    bias: jax.Array | None,
    kernel: Kernel = "auto",
    scale: float = 1.0,
) -> jax.Array:
    """Queries [B, H, T, E] over keys and values [B, K, S, E]. `bias` is [H, T + S - 1], one a diagonal.

    The result means nothing for a query of segment 0, which is padding, or for one that sees no key.
    """
    attention = _choose(kernel, Problem.of(query, key, mask, bias))
    on_shard = functools.partial(attention, scale=scale)
    # In decoding, the few queries go to the cache, which stays cut along its length.
    decodes = attention is plain.attention and (mask.offset is not None or query.shape[2] < shards("length"))
    if shards("length") > 1 and not decodes:
        return sequence.on_whole_rows(on_shard, query, key, value, mask, bias)
    if attention is plain.attention or jax.sharding.get_abstract_mesh().empty:
        return on_shard(query, key, value, mask, bias)
    return on_each_device(on_shard, query, key, value, mask, bias)


def is_kernel_result(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy for the results that a kernel cannot mark with the name "attention" itself."""
    return primitive.name == cudnn.FORWARD_PRIMITIVE
