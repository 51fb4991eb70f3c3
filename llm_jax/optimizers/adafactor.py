"""Adafactor (Shazeer and Stern 2018) as T5 uses it: no momentum, and steps in proportion to a parameter's size."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic

from llm_jax.models.freezing.adapters import is_adapter
from llm_jax.models.transformer import Params
from llm_jax.optimizers.any_state import Stored
from llm_jax.optimizers.base import Optimizer
from llm_jax.optimizers.parameters import KeyPath, decayed, per_layer, stacked_axes
from llm_jax.settings.schema import NonNegative, Positive
from llm_jax.sharding.axes import is_annotated

SMALLEST_FACTORED_SIDE = 128
_SMALLEST_SCALE = 1e-3
_SMALLEST_ADAPTER_SCALE = 0.1  # B starts at zero, and steps in proportion to its size would leave it there.


class Adafactor(Optimizer):
    """In each parameter's place it stores the mean squares of `rows` and `columns`, or a whole `variance`."""

    was_released = True

    learning_rate: Positive = 0.01
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = None

    @pydantic.model_validator(mode="after")
    def _refuse_adams_keys(self) -> Self:
        for key in ("beta1", "beta2", "eps"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect on {self.name}. Remove it, or set optimizer.name=adamw.")
        return self

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        # Its root mean squares belong to one layer's matrix, not to the stack of them.
        unscaled = optax.adafactor(learning_rate, SMALLEST_FACTORED_SIDE, multiply_by_parameter_scale=False)
        adafactor = per_layer(lambda path: optax.chain(unscaled, _scale_by_size(path)))
        # optax's own weight decay for Adafactor would not follow the learning rate.
        decay = optax.add_decayed_weights(-learning_rate * self.weight_decay, decayed)
        return optax.chain(adafactor, decay if self.weight_decay else optax.identity())

    def annotated_state(self, params: Params) -> Stored:
        def annotate(path: KeyPath, param: nn.Partitioned) -> dict[str, nn.Partitioned]:
            statistics = _statistics(path, param.value.shape)
            return {name: _without_axis(param, statistic.averaged_axis) for name, statistic in statistics.items()}

        return jax.tree.map_with_path(annotate, params, is_leaf=is_annotated)

    def to_stored(self, state: Any, params: Params) -> Stored:
        def store(path: KeyPath, param: jax.Array, own: Any) -> dict[str, jax.Array]:
            return {name: optax.tree.get(own, each.field) for name, each in _statistics(path, param.shape).items()}

        return jax.tree.map_with_path(store, params, state[0])

    def from_stored(self, stored: Stored, params: Params, step: jax.Array) -> optax.OptState:
        def restore(path: KeyPath, param: jax.Array, fresh: Any, own: dict[str, jax.Array]) -> Any:
            fields = {each.field: own[name] for name, each in _statistics(path, param.shape).items()}
            return optax.tree.set(fresh, count=jnp.full_like(optax.tree.get(fresh, "count"), step), **fields)

        fresh: Any = self.transformation(0.0).init(params)
        return jax.tree.map_with_path(restore, params, fresh[0], stored), fresh[1]


def _scale_by_size(path: KeyPath) -> optax.GradientTransformation:
    """optax's own `multiply_by_parameter_scale` reads each parameter twice, and copies it between the two."""
    smallest = _SMALLEST_ADAPTER_SCALE if is_adapter(tuple(entry.key for entry in path)) else _SMALLEST_SCALE

    def scale(update: Any, param: Any) -> Any:
        return update * jnp.maximum(jnp.sqrt(jnp.square(param).mean()), smallest)

    return optax.stateless_with_tree_map(scale)


class _Statistic(NamedTuple):
    field: str  # in optax's state
    averaged_axis: int | None


def _statistics(path: KeyPath, shape: tuple[int, ...]) -> dict[str, _Statistic]:
    """By their stored names. optax factors the two longest axes, and its `v_row` is the mean along the longest."""
    first_axis = stacked_axes(path)
    by_length = (first_axis + np.argsort(shape[first_axis:])).tolist()
    if len(by_length) < 2 or shape[by_length[-2]] < SMALLEST_FACTORED_SIDE:
        return {"variance": _Statistic("v", None)}
    along_longest = _Statistic("v_row", by_length[-1])
    along_second = _Statistic("v_col", by_length[-2])
    if by_length[-1] > by_length[-2]:
        return {"rows": along_longest, "columns": along_second}
    return {"rows": along_second, "columns": along_longest}


def _without_axis(param: nn.Partitioned, axis: int | None) -> nn.Partitioned:
    kept = [index for index in range(param.value.ndim) if index != axis]
    shape = jax.ShapeDtypeStruct(tuple(param.value.shape[index] for index in kept), param.value.dtype)
    return nn.LogicallyPartitioned(shape, tuple(param.names[index] for index in kept))
