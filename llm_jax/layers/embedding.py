"""Tables looked up by token, by position or by distance."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from llm_jax.layers.config import LayerConfig
from llm_jax.layers.parameter import parameter
from llm_jax.ops.positions import relative_buckets
from llm_jax.sharding.axes import constrain


class Embedding(nn.Module):
    rows: int
    d_model: int
    row_axis: str
    table_init: Initializer

    def setup(self) -> None:
        self.table = parameter(self, "table", self.table_init, (self.rows, self.d_model), (self.row_axis, "embed"))

    def __call__(self, ids: jax.Array) -> jax.Array:
        # A lookup in a table cut along both axes would make the partitioner replicate its result.
        row_axis = None if self.row_axis == "length" else self.row_axis  # Any token may have any position.
        table = constrain(self.table, row_axis, "features")
        return constrain(jnp.take(table, ids, axis=0), "batch", "length", "features")


class RelativeBias(nn.Module):
    """T5's learned bias for each head and bucket of distance (Raffel et al., section 2.1)."""

    config: LayerConfig
    bidirectional: bool

    @nn.compact
    def __call__(self, queries: int, keys: int, offset: jax.Array | int) -> jax.Array:
        """[H, T + S - 1]: one bias for each diagonal of the scores."""
        config = self.config
        shape = (config.relative_buckets, config.num_heads)
        table = parameter(self, "table", nn.initializers.glorot_uniform(), shape, ("buckets", "heads"))
        distance = offset + queries - 1 - jnp.arange(queries + keys - 1)
        buckets = relative_buckets(distance, config.relative_buckets, config.relative_max_distance, self.bidirectional)
        return constrain(jnp.take(table, buckets, axis=0).T, "heads", None)
