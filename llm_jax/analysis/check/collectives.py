"""The collectives that a training step uses, over all devices: their results and their speed."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llm_jax.sharding.axes import TABLE, partition_spec
from llm_jax.sharding.target import platform

_VALUES = {"cpu": 2**18, "gpu": 2**24, "tpu": 2**24}  # of the whole array
_REPEATS = 5


def check_collectives() -> Iterator[dict[str, Any]]:
    """Call it in a mesh whose batch spans all devices. Each contributes its own number, so the results are known."""
    count = jax.device_count()
    axes = TABLE["batch"]
    if count == 1:
        return
    width = math.ceil(_VALUES[platform()] / count)
    total = count * (count + 1) // 2

    def own(rows: int) -> jax.Array:
        return jnp.full((rows, width), jax.lax.axis_index(axes) + 1, jnp.int32)

    numbers = np.arange(1, count + 1)[:, None]
    trials: dict[str, Callable[[], jax.Array]] = {
        "all-reduce": lambda: jax.lax.psum(own(count), axes) == total,
        "all-gather": lambda: jax.lax.all_gather(own(1), axes, tiled=True) == numbers,
        "reduce-scatter": lambda: jax.lax.psum_scatter(own(count), axes, tiled=True) == total,
        "all-to-all": lambda: jax.lax.all_to_all(own(count), axes, 0, 0, tiled=True) == numbers,
    }
    for name, trial in trials.items():
        run = _on_every_device(trial)
        is_right = bool(run())
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run().block_until_ready()
        seconds = (time.perf_counter() - start) / _REPEATS
        yield {"name": name, "ok": is_right, "bytes_per_second": 4 * count * width / seconds}


def _on_every_device(trial: Callable[[], jax.Array]) -> Callable[[], jax.Array]:
    verdicts = jax.shard_map(lambda: trial().all()[None], in_specs=(), out_specs=partition_spec(["batch"]))
    return jax.jit(lambda: verdicts().all())
