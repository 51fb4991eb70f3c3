"""What the blocks have sown under "losses" and "metrics", as sums that add up over microbatches.

A plain value is a mean over the batch already. Weighted by the targets, it is averaged over microbatches as they are.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.layers.sown import ByRow, Ratio
from llm_jax.models.transformer import Transformer


def sown_losses(model: Transformer, weights: jax.Array) -> dict[str, jax.Array]:
    """By "losses/NAME", summed over the layers."""
    means: dict[str, Any] = {}
    by_row: dict[str, Any] = {}
    for path, values in traverse_util.flatten_dict(model.variables.get("losses", {})).items():
        name = f"losses/{path[-1]}"
        for value in jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, ByRow)):
            if isinstance(value, ByRow):
                by_row[name] = by_row.get(name, 0) + (value.values * weights.sum(1)).sum()
            else:
                means[name] = means.get(name, 0) + jnp.sum(value, dtype=jnp.float32)
    sums = {name: mean * weights.sum() for name, mean in means.items()}
    for name, total in by_row.items():
        sums[name] = sums.get(name, 0) + total
    return sums


def sown_metrics(model: Transformer, weights: jax.Array) -> dict[str, Ratio]:
    """By "NAME/STACK/LAYER". What a layer sows under one name several times is averaged."""
    metrics: dict[str, Ratio] = {}
    for (stack, group, *_, name), values in traverse_util.flatten_dict(model.variables.get("metrics", {})).items():
        layers = getattr(model.architecture, stack).groups()[group]
        for stacked in jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Ratio)):
            for place, layer in enumerate(layers):
                key = f"{name}/{stack}/{layer}"
                ratio = _as_ratio(name, jax.tree.map(operator.itemgetter(place), stacked), weights)
                metrics[key] = jax.tree.map(jnp.add, metrics[key], ratio) if key in metrics else ratio
    return metrics


def _as_ratio(name: str, value: jax.Array | Ratio, weights: jax.Array) -> Ratio:
    ratio = value if isinstance(value, Ratio) else Ratio(value * weights.sum(dtype=jnp.float32), weights.sum())
    if ratio.total.ndim > 1:
        raise UserError(f"The metric {name} should be a number or a vector, not of the shape {ratio.total.shape}.")
    return ratio
