"""The experts of one layer. Each is a feed-forward layer as the dense model has it."""

import functools
from typing import Any, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from llm_jax.layers.activations import activate
from llm_jax.layers.config import LayerConfig
from llm_jax.layers.context import Context
from llm_jax.layers.experts.names import EXPERT_AXES
from llm_jax.layers.experts.router import Routing
from llm_jax.layers.parameter import parameter
from llm_jax.layers.sublayer import Cost, RowShape
from llm_jax.ops.dropout import dropout
from llm_jax.ops.experts.dispatch import cutting, dispatch
from llm_jax.ops.experts.loops import Tokens
from llm_jax.ops.experts.projection import project
from llm_jax.ops.matmul import add_bias
from llm_jax.ops.recompute import Remat, recomputed


class Experts(nn.Module):
    config: LayerConfig

    @nn.compact
    def __call__(self, x: jax.Array, routing: Routing, context: Context, seeds: jax.Array | None) -> jax.Array:
        config, init = self.config, context.initializers
        weights: dict[str, jax.Array] = {}
        for name in _inputs(config):
            weights |= _Projections(config, (x.shape[-1], config.d_ff), init.ffn_input, name=name)(x.dtype)
        weights |= _Projections(config, (config.d_ff, config.d_model), init.ffn_output, name="down")(x.dtype)
        if self.is_initializing():  # Only the shape is needed, and the loops are slow to trace.
            return jnp.zeros((*x.shape[:2], config.d_model), x.dtype)
        expert = functools.partial(_expert, config, context.execution.float8)
        return dispatch(expert, weights, EXPERT_AXES, x, routing.choices, routing.gates, seeds)


class _Projections(nn.Module):
    """What a `Linear` holds, for each expert."""

    config: LayerConfig
    shape: tuple[int, int]
    kernel_init: Initializer

    @nn.compact
    def __call__(self, dtype: jnp.dtype) -> dict[str, jax.Array]:
        count, kernel, bias = self.config.num_experts, f"{self.name}/kernel", f"{self.name}/bias"
        assert count

        def draw_each(key: jax.Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> jax.Array:
            return jax.vmap(lambda key: self.kernel_init(key, shape[1:]))(jax.random.split(key, count))

        matrices = parameter(self, "kernel", draw_each, (count, *self.shape), EXPERT_AXES[kernel])
        weights = {kernel: matrices.astype(dtype)}
        if self.config.bias:
            weights[bias] = parameter(self, "bias", nn.initializers.zeros, (count, self.shape[1]), EXPERT_AXES[bias])
        return weights


def _inputs(config: LayerConfig) -> tuple[str, ...]:
    return ("gate", "up") if config.gated else ("up",)


def _expert(config: LayerConfig, float8: bool, weights: dict[str, jax.Array], tile: Tokens) -> jax.Array:
    """One expert on one tile, with a device's part of d_ff."""
    dtype, gates = tile.x.dtype, tile.gates[:, None]

    def project_input(name: str) -> jax.Array:
        projected = project(tile.x, weights[f"{name}/kernel"], float8)
        return add_bias(projected[None], weights[f"{name}/bias"])[0] if config.bias else projected

    @recomputed
    def hidden_of(gates: jax.Array, seeds: jax.Array | None, *projected: jax.Array) -> jax.Array:
        """Gated ahead of the last product, so that the gates' gradient does not need that product again."""
        hidden = gates * activate(config.ffn, *projected)
        if seeds is not None:
            hidden *= _dropout_scales(config, seeds, hidden.shape[1])
        return hidden.astype(dtype)

    hidden = hidden_of(gates, tile.seeds, *map(project_input, _inputs(config)))
    output = project(hidden, weights["down/kernel"], float8)
    if config.bias:
        parts = config.d_ff // hidden.shape[1]  # Their outputs will be summed.
        output += gates * weights["down/bias"] / parts
    return output.astype(dtype)


def _dropout_scales(config: LayerConfig, seeds: jax.Array, width: int) -> jax.Array:
    """A device's part of the mask that the dense layer gives each token's row."""
    scales = dropout(jnp.ones((len(seeds), config.d_ff)), config.dropout, seeds)
    if width == config.d_ff:
        return scales
    return jax.lax.dynamic_slice_in_dim(scales, width * jax.lax.axis_index(cutting("mlp")), width, axis=1)


def sparse_cost(config: LayerConfig, row: RowShape) -> Cost:
    """Of the router and the experts, if no token is dropped, and without the tiles' padding."""
    assert config.num_experts
    inputs = len(_inputs(config))
    choices = row.length * config.experts_per_token
    routed = choices * config.d_model
    down = routed * config.d_ff
    up = inputs * down
    router = row.length * config.d_model * config.num_experts
    hidden_bytes = choices * config.d_ff * row.itemsize
    activating = (inputs + 1) * hidden_bytes + (2 * inputs + 2) * hidden_bytes
    sorting = 16 * routed * row.itemsize  # Five arrays go to or from the tiles, and two are zeroed and summed.
    return Cost(
        multiply_adds=router + up + down,
        recomputed={remat: up if remat == "none" else up + router for remat in get_args(Remat)},
        kept_bytes=dict.fromkeys(get_args(Remat), 0),
        matrices=inputs + 1,
        gradient_bytes=routed * row.itemsize,
        moved_bytes=dict.fromkeys(get_args(Remat), activating + sorting),
        routed=routed,
    )
