"""A kernel on each device's own shard."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from llm_jax.ops.attention.mask import Mask
from llm_jax.sharding.axes import partition_spec, shards

ShardKernel = Callable[[jax.Array, jax.Array, jax.Array, Mask, jax.Array | None], jax.Array]


def on_each_device(
    kernel: ShardKernel, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, bias: jax.Array | None
) -> jax.Array:
    """Rows and heads are independent, so nothing crosses the mesh. The mask and the bias stay whole in length."""
    batch = None if len(query) % shards("batch") else "batch"
    arrays = partition_spec([batch, "heads", "length"])
    masks = jax.tree.map(lambda leaf: partition_spec([batch] if jnp.ndim(leaf) else []), mask)
    specs = (arrays, arrays, arrays, masks, partition_spec(["heads"]))
    return jax.shard_map(kernel, in_specs=specs, out_specs=arrays, check_vma=False)(query, key, value, mask, bias)
