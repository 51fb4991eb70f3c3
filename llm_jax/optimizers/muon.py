"""Muon (Jordan et al. 2024) for the layers' matrices, and AdamW for embeddings, norms and biases."""

from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers, muon

from llm_jax.layers.experts.names import has_experts
from llm_jax.optimizers.adamw import AdamLike
from llm_jax.optimizers.parameters import KeyPath, decayed, has_layers
from llm_jax.settings.schema import Fraction

_ADAMS_RMS = 0.2  # Scaled to it, the updates take AdamW's learning rate and weight decay (Liu et al. 2025).


class Muon(AdamLike):
    momentum: Fraction = 0.95

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        # Without weight decay, which optax would apply to norms and biases too.
        orthogonalized = muon(
            learning_rate,
            beta=self.momentum,
            eps=self.eps,
            adam_b1=self.beta1,
            adam_b2=self.beta2,
            muon_weight_dimension_numbers=_matrix_axes,
            consistent_rms=_ADAMS_RMS,
        )
        decay = optax.add_decayed_weights(-learning_rate * self.weight_decay, decayed)
        return optax.chain(_with_experts_first(orthogonalized), decay)


def _with_experts_first(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """optax merges the axes of layers and experts. Only with the experts' first can the merged one stay sharded."""

    def swap(path: KeyPath, leaf: jax.Array) -> jax.Array:
        names = tuple(str(getattr(entry, "key", "")) for entry in path)
        return leaf.swapaxes(0, 1) if has_experts(names) else leaf

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        return jax.tree.map_with_path(swap, inner.update(*jax.tree.map_with_path(swap, (gradients, state, params))))

    return optax.GradientTransformation(inner.init, update)


def _matrix_axes(params: Any) -> Any:
    """None leaves a parameter to AdamW. optax would go by rank, which in stacked layers picks the norms."""

    def axes(path: KeyPath, param: Any) -> MuonDimensionNumbers | None:
        is_matrix = has_layers(path) and path[-1].key == "kernel"
        return MuonDimensionNumbers(reduction_axis=-2, output_axis=-1) if is_matrix else None

    return jax.tree.map_with_path(axes, params)
