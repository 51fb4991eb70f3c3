"""Values that the backward pass works out again, so that they need not be stored."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from llm_jax.ops.attention import is_kernel_result
from llm_jax.ops.tuning import is_tuned
from llm_jax.sharding.target import platform

Function = Callable[..., Any]
Remat = Literal["none", "projections", "attention", "full"]

_named = jax.checkpoint_policies.save_only_these_names
_either = jax.checkpoint_policies.save_from_both_policies
# What the backward pass keeps of a layer beside its input. Each sublayer's `cost` follows this.
_KEPT = {
    "projections": _either(_named("routing", "attention", "feed_forward"), is_kernel_result),
    "attention": _either(_named("routing", "attention"), is_kernel_result),
    "full": _named("routing"),
}


def rematerialized(layer: Function, remat: Remat, in_scan: bool) -> Function:
    if remat == "none":
        return layer
    return jax.checkpoint(layer, policy=_KEPT[remat], prevent_cse=not in_scan)


def recomputed(function: Function) -> Function:
    """A cheap `function` of arrays, keeping only its inputs and none of its float32 values."""
    if is_tuned() and platform() == "gpu":
        return behind_barriers(function)
    return jax.checkpoint(function, prevent_cse=False)


def behind_barriers(function: Function) -> Function:
    """Without the barriers, XLA on a GPU shares the float32 values between the two passes, and so stores them."""

    def backward(inputs: tuple[jax.Array, ...], gradient: jax.Array) -> Any:
        inputs = jax.lax.optimization_barrier(inputs)  # Not the gradient, so that dropout's own fuses with this.
        gradients = jax.vjp(function, *inputs)[1](gradient)
        # A barrier cannot take the gradient of integers, such as seeds.
        of_floats = jax.tree.map(lambda each: None if each.dtype == jax.dtypes.float0 else each, gradients)
        return jax.lax.optimization_barrier(of_floats)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *inputs: (function(*inputs), inputs), backward)
    return wrapped
