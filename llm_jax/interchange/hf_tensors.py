"""Each tensor of transformers' classes, described once for both import and export."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.interchange.hf_classes import counterpart_of
from llm_jax.interchange.hf_config import as_in_transformers
from llm_jax.interchange.placement import Place
from llm_jax.models.architecture import architecture_of
from llm_jax.models.build import annotated_params
from llm_jax.models.config import ModelConfig
from llm_jax.ops.positions import pairing_permutation

HEAD = "lm_head.weight"
_PARAMETER_NAMES = {"kernel": "weight", "scale": "weight", "table": "weight", "bias": "bias"}  # ours: PyTorch's


class Tensor(NamedTuple):
    name: str
    paths: tuple[str, ...]  # our parameters, side by side in its last axis
    layer: Place | None
    transposed: bool


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    leaves = traverse_util.flatten_dict(annotated_params(config), sep="/")
    return {path: leaf.value.shape for path, leaf in leaves.items()}


def tensors(config: ModelConfig) -> list[Tensor]:
    """A bias is listed wherever transformers has one, even if `config` does not."""
    counterpart, theirs = counterpart_of(config), as_in_transformers(config)
    shapes = parameter_shapes(theirs)
    listed = []
    for their_module, ours in counterpart.names(theirs).items():
        modules = [ours] if isinstance(ours, str) else ours
        for parameter, their_parameter in _PARAMETER_NAMES.items():
            paths = tuple(f"{module}/{parameter}" for module in modules)
            if paths[0] not in shapes:
                continue
            transposed = counterpart.transposed and parameter == "kernel"
            for name, place in _places(their_module, paths[0], theirs):
                listed.append(Tensor(f"{name}.{their_parameter}", paths, place, transposed))
    if counterpart.ties_copies_with_head and not theirs.tie_embeddings:
        listed += [Tensor(name, ("embedding/table",), None, False) for name in counterpart.table_copies]
    named = {path for tensor in listed for path in tensor.paths}
    unnamed = [path for path in shapes | parameter_shapes(config) if path not in named]
    if unnamed:
        raise UserError(f"{counterpart.architecture} has no name for these parameters: {', '.join(unnamed)}.")
    return listed


def _places(their_module: str, path: str, config: ModelConfig) -> Iterator[tuple[str, Place | None]]:
    """Each module that a name stands for, and where it lies in our parameter."""
    stack, group, *_ = path.split("/")
    if f"{{{group}}}" not in their_module:
        yield their_module, None
        return
    for place, layer in enumerate(getattr(architecture_of(config), stack).groups()[group]):
        if "{expert}" not in their_module:
            yield their_module.format(**{group: layer}), (place,)
            continue
        for expert in range(config.num_experts or 0):
            yield their_module.format(**{group: layer}, expert=expert), (place, expert)


def is_vocabulary(path: str) -> bool:
    return path in ("embedding/table", "output/table")


def convert(array: np.ndarray, path: str, source: ModelConfig, target: ModelConfig) -> np.ndarray:
    """One layer's parameter of `source`, for a `target` that pairs its rotations or scales its scores otherwise."""
    module = path.split("/")[-2]
    if module in ("query", "key") and source.positions == "rope" and source.rope_pairing != target.rope_pairing:
        heads = source.num_heads if module == "query" else source.num_kv_heads
        array = array[..., pairing_permutation(heads, source.head_dim, target.rope_pairing)]
    if module == "query" and source.scale_attention != target.scale_attention:
        array = array * np.float32(source.head_dim ** (-0.5 if source.scale_attention else 0.5))
    return array
