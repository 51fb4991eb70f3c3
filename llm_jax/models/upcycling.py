"""A sparse model that starts from a dense one's weights (Komatsuzaki et al. 2023)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from llm_jax.layers.experts.names import has_experts
from llm_jax.layers.stack.pattern import is_stacked
from llm_jax.models.architecture import architecture_of
from llm_jax.models.build import annotated_params, init_params
from llm_jax.models.config import ModelConfig
from llm_jax.models.transformer import Params
from llm_jax.sharding.axes import place, shardings_of


def source_config(config: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """What the `stored` model has to be like, for `config` to start from it: as that is, or as it is when dense."""
    return config if stored.num_experts or not config.num_experts else config.replace(num_experts=None)


def upcycle(params: Params, stored: ModelConfig, config: ModelConfig, seed: int, mesh: Mesh) -> Params:
    """The `stored` model's `params` for `config`. If only that is sparse, each expert copies its feed-forward layer."""
    if source_config(config, stored) == config:
        return params
    shardings = shardings_of(place(annotated_params(config), mesh))
    return jax.jit(_copy_to_experts, static_argnums=2, out_shardings=shardings)(params, jax.random.key(seed), config)


def _copy_to_experts(params: Params, key: jax.Array, config: ModelConfig) -> Params:
    dense = traverse_util.flatten_dict(params)
    dense_architecture, architecture = architecture_of(config.replace(num_experts=None)), architecture_of(config)

    def start(path: tuple[str, ...], drawn: jax.Array) -> jax.Array:
        if not is_stacked(path):
            return dense[path]
        stack, group, *in_block = path
        if has_experts(path):
            del in_block[-3]
        layers, dense_pattern = getattr(architecture, stack).groups()[group], getattr(dense_architecture, stack)
        dense_group = dense_pattern.kind(layers[0]).group
        source = dense.get((stack, dense_group, *in_block))
        if source is None:  # Only the routers are new.
            return drawn
        source = source[np.searchsorted(dense_pattern.groups()[dense_group], layers)]
        return jnp.broadcast_to(source[:, None], drawn.shape) if has_experts(path) else source

    new = traverse_util.flatten_dict(init_params(config, key))
    return traverse_util.unflatten_dict({path: start(path, drawn) for path, drawn in new.items()})
