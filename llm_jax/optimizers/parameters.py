"""What an optimizer may need to know of a parameter, from its path in the tree."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from llm_jax.layers.experts.names import has_experts
from llm_jax.layers.stack.pattern import is_stacked

KeyPath = tuple[Any, ...]


def has_layers(path: KeyPath) -> bool:
    """Whether its leading axis counts the layers."""
    return is_stacked([entry.key for entry in path])


def stacked_axes(path: KeyPath) -> int:
    """How many leading axes only count: the layers, and a layer's experts."""
    if not has_layers(path):
        return 0
    return 2 if has_experts(tuple(entry.key for entry in path)) else 1


def decayed(params: Any) -> Any:
    """The mask of weight decay: matrices and embeddings, but no norm and no bias, T5's relative one included."""

    def is_decayed(path: KeyPath, _: Any) -> bool:
        names = [entry.key for entry in path]
        return names[-1] in ("kernel", "table") and "relative_bias" not in names

    return jax.tree.map_with_path(is_decayed, params)


def per_layer(inner: Callable[[KeyPath], optax.GradientTransformation]) -> optax.GradientTransformation:
    """`inner(path)` on each parameter alone, and on each layer's or expert's part. Each has a state in its place."""

    def init(params: Any) -> Any:
        def init_leaf(path: KeyPath, param: jax.Array) -> Any:
            return _over_stacked_axes(inner(path).init, path)(param)

        return jax.tree.map_with_path(init_leaf, params)

    def update(gradients: Any, states: Any, params: Any = None) -> tuple[Any, Any]:
        def update_leaf(path: KeyPath, gradient: jax.Array, state: Any, param: jax.Array) -> Any:
            return _over_stacked_axes(inner(path).update, path)(gradient, state, param)

        pairs = jax.tree.map_with_path(update_leaf, gradients, states, params)
        updates = jax.tree.map(lambda _, pair: pair[0], gradients, pairs)
        states = jax.tree.map(lambda _, pair: pair[1], gradients, pairs)
        return updates, states

    return optax.GradientTransformation(init, update)


def _over_stacked_axes(function: Callable[..., Any], path: KeyPath) -> Callable[..., Any]:
    for _ in range(stacked_axes(path)):
        function = jax.vmap(function)
    return function
