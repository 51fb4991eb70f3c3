"""A model's parameters as two trees, trained and frozen, and the way from those back to one.

Both have the model's own paths. A stacked parameter of which only some layers are trained is in both, each time with
its own layers.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.layers.stack.pattern import is_stacked
from llm_jax.models.build import annotated_params, build
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing import adapters
from llm_jax.models.freezing.config import LoraConfig
from llm_jax.models.freezing.names import Part, Path, all_parts, select
from llm_jax.models.transformer import Params, Transformer

Places = tuple[int, ...] | None  # along a stacked parameter's leading axis. None is the whole parameter.

_VOCABULARY_TABLES = (("embedding", "table"), ("output", "table"))


def is_matrix(path: Path) -> bool:
    """Whether a step casts it to its compute type before any use, so that holding it in that type changes nothing."""
    return path[-1] == adapters.KERNEL or path in _VOCABULARY_TABLES


@dataclasses.dataclass(frozen=True)
class Partition:
    leaves: Mapping[Path, nn.Partitioned]  # the model's and its adapters', each with all its layers
    trained: Mapping[Path, Places]
    frozen: Mapping[Path, Places]  # An adapter is never here: the layers that have none take zeros.
    adapted: tuple[Path, ...]  # the kernels that have an adapter
    scale: float  # of the adapters

    def annotated_trained(self) -> Params:
        """Shapes with logical axes, as `annotated_params` gives them."""
        return _tree({path: self._annotated(path, places, jnp.float32) for path, places in self.trained.items()})

    def annotated_frozen(self, dtype: Any) -> Params:
        """The matrices are held in `dtype`."""
        return _tree({path: self._annotated(path, places, dtype) for path, places in self.frozen.items()})

    def annotated_base(self, dtype: Any) -> Params:
        """The model without adapters, in the types that `split` needs."""
        paths = [path for path in self.leaves if not adapters.is_adapter(path)]
        types = {path: jnp.float32 if path in self.trained else dtype for path in paths}
        return _tree({path: self._annotated(path, None, types[path]) for path in paths})

    def trained_count(self) -> int:
        """With the vocabulary's padding, if a table is trained."""
        return sum(math.prod(self._shape(path, places)) for path, places in self.trained.items())

    def new_adapters(self, key: jax.Array) -> Params:
        own = {path: places for path, places in self.trained.items() if adapters.is_adapter(path)}
        return _tree({path: adapters.draw(path, self._shape(path, places), key) for path, places in own.items()})

    def split(self, base: Params) -> tuple[Params, Params]:
        """The trained and the frozen part of a model without adapters. Whole parameters are not copied."""
        leaves = traverse_util.flatten_dict(base)

        def part(chosen: Mapping[Path, Places]) -> Params:
            return _tree({path: _take(leaves[path], places) for path, places in chosen.items() if path in leaves})

        return part(self.trained), part(self.frozen)

    def join(self, trained: Params, frozen: Params) -> Params:
        """What the model is applied to. Adapters stay apart from their kernels."""
        trained_leaves, frozen_leaves = traverse_util.flatten_dict(trained), traverse_util.flatten_dict(frozen)
        leaves = frozen_leaves | trained_leaves
        for path, places in self.trained.items():
            if places is not None:
                count = self.leaves[path].value.shape[0]
                leaves[path] = _interleave(trained_leaves[path], frozen_leaves.get(path), places, count)
        for path in self.adapted:
            leaves[adapters.scale_path(path)] = jnp.full(self.leaves[path].value.shape[:-2], self.scale, jnp.float32)
        return _tree(leaves)

    def merge(self, trained: Params, frozen: Params) -> Params:
        """A plain model, with the adapters added to their kernels. It empties `frozen`, to free each as it goes."""
        leaves = traverse_util.flatten_dict(self.join(trained, frozen))
        frozen.clear()
        return adapters.merge(leaves)

    def _shape(self, path: Path, places: Places) -> tuple[int, ...]:
        shape = self.leaves[path].value.shape
        return shape if places is None else (len(places), *shape[1:])

    def _annotated(self, path: Path, places: Places, matrix_type: Any) -> nn.Partitioned:
        leaf = self.leaves[path]
        dtype = matrix_type if is_matrix(path) and leaf.value.dtype == jnp.float32 else leaf.value.dtype
        return leaf.replace_boxed(jax.ShapeDtypeStruct(self._shape(path, places), dtype))


def partition_of(config: ModelConfig, lora: LoraConfig | None = None, freeze: tuple[str, ...] = ()) -> Partition:
    """With `lora`, only adapters and what it names are trained. `freeze` takes both away from the parts it names."""
    return _partition(build(config), lora, freeze)


@functools.cache  # By the module, which changes when a block is registered again.
def _partition(module: Transformer, lora: LoraConfig | None, freeze: tuple[str, ...]) -> Partition:
    config = module.config
    leaves = traverse_util.flatten_dict(annotated_params(config))
    if not lora and not freeze:
        return Partition(leaves, dict.fromkeys(leaves), {}, (), 0.0)
    parts = all_parts(config)
    named_frozen = select("freeze", freeze, parts)
    whole = (select("lora.also_train", lora.also_train, parts) if lora else set(parts)) - named_frozen
    trained, frozen = _by_path(whole, leaves), _by_path(set(parts) - whole, leaves)
    if not lora:
        if not trained:
            raise UserError("freeze names every weight, so nothing would be trained. Remove a name.")
        return Partition(leaves, trained, frozen, (), 0.0)

    adapted = _by_path(adapters.targeted(lora, config, parts) - named_frozen - whole, leaves)
    if not adapted:
        raise UserError(
            "Every matrix of lora.targets is also named in freeze or lora.also_train, so none would get an adapter. "
            "With lora, the model's own weights are frozen already."
        )
    for kernel, places in adapted.items():
        pair = adapters.annotated_adapter(leaves[kernel], lora.rank)
        for path, leaf in zip(adapters.adapter_paths(kernel), pair, strict=True):
            leaves[path], trained[path] = leaf, places
    return Partition(leaves, trained, frozen, tuple(adapted), lora.scale)


def _by_path(parts: Iterable[Part], leaves: Mapping[Path, nn.Partitioned]) -> dict[Path, Places]:
    chosen: dict[Path, Places] = {}
    for path, own in itertools.groupby(sorted(parts), key=lambda part: part.path):
        places = tuple(part.place or 0 for part in own)
        is_whole = not is_stacked(path) or len(places) == leaves[path].value.shape[0]
        chosen[path] = None if is_whole else places
    return chosen


def _tree(leaves: Mapping[Path, Any]) -> Params:
    return traverse_util.unflatten_dict(leaves)


def _runs(count: int, is_chosen: Callable[[int], bool]) -> list[tuple[bool, int]]:
    """Each stretch of layers that are all chosen or all not, with its length."""
    return [(chosen, len(list(run))) for chosen, run in itertools.groupby(range(count), key=is_chosen)]


def _take(stack: jax.Array, places: Places) -> jax.Array:
    return stack if places is None else stack[jnp.array(places)]


def _interleave(trained: jax.Array, frozen: jax.Array | None, places: tuple[int, ...], count: int) -> jax.Array:
    """By slices, which the compiler sees through where the layers are unrolled."""
    if frozen is None:
        frozen = jnp.zeros((count - len(places), *trained.shape[1:]), trained.dtype)
    sources, taken, pieces = {True: trained, False: frozen}, {True: 0, False: 0}, []
    for is_trained, length in _runs(count, places.__contains__):
        start = taken[is_trained]
        pieces.append(sources[is_trained][start : start + length])
        taken[is_trained] += length
    return jnp.concatenate(pieces)
