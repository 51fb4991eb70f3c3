"""A kernel against plain attention on the current mesh: its result and all its gradients, on a few random rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llm_jax.ops.attention import Kernel, attend
from llm_jax.ops.attention.mask import Mask
from llm_jax.ops.attention.problem import Problem
from llm_jax.ops.matmul import exact_in_float32
from llm_jax.ops.tuning import tuning
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import constrain, shards

FLOAT32_TOLERANCE = 1e-4
# In bfloat16, as a multiple of plain attention's own error, or of one rounding if that is more: plain attention keeps
# the bias's gradient in float32, and cuDNN does not. The tests are stricter, but rounding must not stop a kernel.
ROUNDING_TOLERANCE = 4
BFLOAT16_ROUNDING = 2**-8
LONGEST = 4096  # Plain attention has to fit, and at this length takes about 3 GiB.
_ROWS_PER_DEVICE = 2
_KV_HEADS_PER_DEVICE = 2
_HEADS_PER_GROUP = 2


class Comparison(NamedTuple):
    """Errors are shares of the largest value of plain attention in float32, by the array that they are in."""

    errors: dict[str, float]
    tolerances: dict[str, float]
    plain_errors: dict[str, float]  # of plain attention in the kernel's type
    failure: str = ""  # why it did not run

    @property
    def worst(self) -> str:
        return max(self.errors, key=lambda name: self.errors[name] / self.tolerances[name])

    @property
    def fault(self) -> str:
        """Empty if the kernel is right."""
        if self.failure:
            return f"could not be compiled or run ({self.failure})"
        error = self.errors[self.worst]
        tolerance = self.tolerances[self.worst]
        if math.isinf(error):
            return f"gives a {self.worst} that is not finite"
        if error > tolerance:
            return f"differs from plain attention by {error:.2g} in its {self.worst}, where {tolerance:.2g} is allowed"
        return ""


def compare(kernel: Kernel, problem: Problem) -> Comparison:
    """With several processes, all of them make this call, and all get the same verdict."""
    failure = ""
    error_pairs = {}
    try:
        with tuning(), exact_in_float32(problem.dtype):
            measure_errors = functools.partial(_errors, kernel, _cut_down(problem))
            compiled = jax.jit(measure_errors).lower().compile()
    except Exception as error:  # Each compiler and kernel library has errors of its own.
        failure = _first_line(error)
    if hosts.all_agree(not failure):  # Or those that compiled it would wait in it for the others.
        try:
            error_pairs = jax.device_get(compiled())
        except jax.errors.JaxRuntimeError as error:
            failure = _first_line(error)
    if not hosts.all_agree(not failure):
        return Comparison({}, {}, {}, failure or "in another process")
    errors = {name: float(error) for name, (error, _) in error_pairs.items()}
    plain_errors = {name: float(plain_error) for name, (_, plain_error) in error_pairs.items()}
    tolerances = {name: _tolerance(problem, plain_error) for name, plain_error in plain_errors.items()}
    return Comparison(errors, tolerances, plain_errors)


def _tolerance(problem: Problem, plain_error: float) -> float:
    if problem.dtype == jnp.float32:
        return FLOAT32_TOLERANCE
    return ROUNDING_TOLERANCE * max(plain_error, BFLOAT16_ROUNDING)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _cut_down(problem: Problem) -> Problem:
    """The same problem with a few heads, at lengths for which plain attention fits."""
    devices = shards("kv_heads") * shards("length")  # that share out the heads of a row
    kv_heads = min(problem.kv_heads, _KV_HEADS_PER_DEVICE * devices)
    group_size = min(problem.heads // problem.kv_heads, _HEADS_PER_GROUP * math.ceil(devices / kv_heads))
    return problem._replace(
        heads=kv_heads * group_size,
        kv_heads=kv_heads,
        queries=min(problem.queries, LONGEST),
        keys=min(problem.keys, LONGEST),
    )


def _errors(kernel: Kernel, problem: Problem) -> dict[str, jax.Array]:
    """For each array, the kernel's error and that of plain attention in the same type."""
    arrays, mask = _example(problem)
    float32_arrays = jax.tree.map(lambda array: array.astype(jnp.float32), arrays)
    exact = _result_and_grads("plain", float32_arrays, mask)
    by_kernel = _result_and_grads(kernel, arrays, mask)
    by_plain = _result_and_grads("plain", arrays, mask)
    error_pairs = {}
    for name in exact:
        kernel_error = _relative_error(by_kernel[name], exact[name])
        plain_error = _relative_error(by_plain[name], exact[name])
        error_pairs[name] = constrain(jnp.stack([kernel_error, plain_error]), None)
    return error_pairs


def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    difference = jnp.where(jnp.isfinite(actual), jnp.abs(actual - expected), jnp.inf)
    return difference.max() / jnp.maximum(jnp.abs(expected).max(), 1)  # With one key, some gradients are 0.


def _example(problem: Problem) -> tuple[dict[str, jax.Array], Mask]:
    rows = _ROWS_PER_DEVICE * shards("batch")
    rngs = iter(jax.random.split(jax.random.key(0), 5))

    def normal(heads: int, length: int, stddev: float = 1) -> jax.Array:
        array = stddev * jax.random.normal(next(rngs), (rows, heads, length, problem.head_dim))
        return constrain(array.astype(problem.dtype), "batch", "heads", "length")

    arrays = {
        "query": normal(problem.heads, problem.queries, stddev=2),  # Sharp weights, so that one key too many shows.
        "key": normal(problem.kv_heads, problem.keys),
        "value": normal(problem.kv_heads, problem.keys),
        "result_grad": normal(problem.heads, problem.queries),
    }
    if problem.biased:
        bias = jax.random.normal(next(rngs), (problem.heads, problem.queries + problem.keys - 1))
        arrays["bias"] = bias.astype(problem.dtype).astype(jnp.float32)
    mask = Mask(problem.causal, problem.window, padded=problem.rows == "padded")
    if problem.rows != "whole":
        mask = mask.replace(
            query_segments=jnp.asarray(_segments(problem, rows, problem.queries)),
            key_segments=jnp.asarray(_segments(problem, rows, problem.keys)),
        )
    if problem.has_prefix:
        in_prefix = _in_prefix(problem, rows)
        mask = mask.replace(query_in_prefix=in_prefix, key_in_prefix=in_prefix)
    return jax.lax.optimization_barrier(arrays), mask  # Or XLA might skip the rounding for one side alone.


def _segments(problem: Problem, rows: int, length: int) -> np.ndarray:
    """Full rows, and rows that are mostly padding, in turn. If packed, they have three examples and seven."""
    real_tokens = np.array([[length], [math.ceil(0.2 * length)]])
    positions = np.arange(length)
    segment_ids = np.ones((2, length), int)
    if problem.rows == "packed":
        fewest_real_tokens = math.ceil(0.2 * min(problem.queries, problem.keys))
        examples = np.minimum([[3], [7]], fewest_real_tokens)
        segment_ids = 1 + positions * examples // real_tokens
    two_rows = np.where(positions < real_tokens, segment_ids, 0).astype(np.int32)
    return np.tile(two_rows, (rows // 2, 1))


def _in_prefix(problem: Problem, rows: int) -> jax.Array:
    """The first nine tenths of each example, so that a prefix spans several tiles."""
    segments = _segments(problem, rows, problem.keys)
    in_prefix = np.zeros_like(segments)
    for row, row_segments in enumerate(segments):
        for segment in range(1, row_segments.max() + 1):
            places = np.flatnonzero(row_segments == segment)
            in_prefix[row, places[: len(places) * 9 // 10]] = 1
    return jnp.asarray(in_prefix)


def _result_and_grads(kernel: Kernel, arrays: dict[str, jax.Array], mask: Mask) -> dict[str, jax.Array]:
    def forward(inputs: dict[str, Any]) -> jax.Array:
        scale = inputs["query"].shape[-1] ** -0.5
        result = attend(inputs["query"], inputs["key"], inputs["value"], mask, inputs.get("bias"), kernel, scale)
        if mask.query_segments is None:
            return result
        # Nothing reads the result for padding, but a NaN in it would spread. Unlike `where`, a product keeps the NaN.
        is_real = (mask.query_segments > 0)[:, None, :, None]
        return result * is_real.astype(result.dtype)

    inputs = {name: array for name, array in arrays.items() if name != "result_grad"}
    result, backward = jax.vjp(forward, inputs)
    (grads,) = backward(arrays["result_grad"])
    outputs = {"result": result}
    for name, grad in grads.items():
        outputs[f"{name} gradient"] = grad
    return jax.lax.optimization_barrier(outputs)
