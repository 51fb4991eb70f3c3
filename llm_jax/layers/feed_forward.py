"""The feed-forward layer and its gated variants (Shazeer 2020)."""

from typing import get_args

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from llm_jax.layers.activations import activate
from llm_jax.layers.context import Context
from llm_jax.layers.experts.names import EXPERTS, ROUTER
from llm_jax.layers.linear import Linear
from llm_jax.layers.sublayer import Cost, RowShape, Sublayer
from llm_jax.ops.dropout import dropout
from llm_jax.ops.recompute import Remat, recomputed


class FeedForward(Sublayer):
    """With the model's activation and its dropout. With `num_experts` it is sparse."""

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        config = self.config
        inner_seeds, output_seeds = context.dropout_seeds(self.name)
        if not config.shared_dropout:  # T5 drops inside the layer too; GPT does not.
            inner_seeds = None
        layer = self._sparse if config.num_experts else self._dense
        return dropout(layer(x, context, inner_seeds), config.dropout, output_seeds, config.dropout_axis)

    @nn.nowrap
    def _sparse(self, x: jax.Array, context: Context, seeds: jax.Array | None) -> jax.Array:
        from llm_jax.layers.experts.experts import Experts
        from llm_jax.layers.experts.router import Router

        routing = Router(self.config, name=ROUTER)(x, context)
        return Experts(self.config, name=EXPERTS)(x, routing, context, seeds)

    @nn.nowrap
    def _dense(self, x: jax.Array, context: Context, seeds: jax.Array | None) -> jax.Array:
        config, init, float8 = self.config, context.initializers, context.execution.float8

        def project(name: str) -> jax.Array:
            projected = Linear(config.d_ff, ("embed", "mlp"), init.ffn_input, config.bias, float8, name=name)(x)
            return checkpoint_name(projected, "feed_forward")

        @recomputed
        def hidden_of(first: jax.Array, second: jax.Array | None) -> jax.Array:
            return activate(config.ffn, first, second).astype(x.dtype)

        hidden = hidden_of(project("gate"), project("up")) if config.gated else hidden_of(project("up"), None)
        self.sow("intermediates", "activations", hidden)
        hidden = dropout(hidden, config.dropout, seeds, config.dropout_axis)
        return Linear(config.d_model, ("mlp", "embed"), init.ffn_output, config.bias, float8, name="down")(hidden)

    @nn.nowrap
    def cost(self, row: RowShape) -> Cost:
        if self.config.num_experts:
            from llm_jax.layers.experts.experts import sparse_cost

            return sparse_cost(self.config, row)
        projections = 2 if self.config.gated else 1
        hidden_values = row.length * self.config.d_ff
        hidden_bytes = hidden_values * row.itemsize
        down = hidden_values * self.config.d_model
        up = projections * down
        projected_bytes = projections * hidden_bytes
        activating = projected_bytes + hidden_bytes
        moved = 2 * activating + projected_bytes + (projected_bytes if self.config.bias else 0)
        return Cost(
            multiply_adds=up + down,
            recomputed={"none": 0, "projections": 0, "attention": up, "full": up},
            kept_bytes={
                "none": projected_bytes + hidden_bytes,
                "projections": projected_bytes,
                "attention": 0,
                "full": 0,
            },
            matrices=projections + 1,
            gradient_bytes=hidden_bytes,
            moved_bytes={remat: moved if remat == "none" else moved + activating for remat in get_args(Remat)},
        )
