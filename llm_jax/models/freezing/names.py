"""Names for parts of the parameter tree, such as `encoder`, `attention/query`, `*_norm` or `decoder/layers/0-3`.

A name's words have to occur in a parameter's path in their order. Here a stacked parameter has a path for each layer,
with the layer's number after `layers`.
"""

import difflib
import fnmatch
import re
from collections.abc import Iterable
from typing import NamedTuple

from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.layers.stack.pattern import LAYERS, is_stacked
from llm_jax.models.architecture import architecture_of
from llm_jax.models.build import annotated_params
from llm_jax.models.config import ModelConfig

Path = tuple[str, ...]

_LAYER_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_SHORTHANDS = {"norms": "*norm", "biases": "bias"}
_OUTPUT_TABLE = "output"


class Part(NamedTuple):
    """A parameter, or one layer's part of a stacked one."""

    path: Path
    place: int | None = None  # along its leading axis
    layer: int | None = None  # in its stack. It differs from the place where a stack has several kinds of block.

    @property
    def words(self) -> Path:
        words = tuple(word.lower() for word in self.path)
        if self.layer is None:
            return words
        stack, group, *within_block = words
        return (stack, LAYERS, group, str(self.layer), *within_block)


def all_parts(config: ModelConfig) -> list[Part]:
    architecture = architecture_of(config)
    parts = []
    for path in traverse_util.flatten_dict(annotated_params(config)):
        if is_stacked(path):
            layers = getattr(architecture, path[0]).groups()[path[1]]
            parts += [Part(path, place, layer) for place, layer in enumerate(layers)]
        else:
            parts.append(Part(path))
    return parts


def matching(name: str, parts: Iterable[Part]) -> list[Part]:
    wanted = _words_of(name)
    return [part for part in parts if wanted and _occur_in_order(wanted, part.words)]


def select(key: str, names: Iterable[str], parts: list[Part]) -> set[Part]:
    """What any of the `names` under a recipe's `key` stands for, among all of a model's parts."""
    selected: set[Part] = set()
    for name in names:
        found = require_matching(key, name, parts)
        if _words_of(name)[0] == _OUTPUT_TABLE:  # Attention has a matrix of that name too.
            found = [part for part in found if part.path[0] == _OUTPUT_TABLE]
        if not found:
            raise UserError(
                f"{key}: {name!r} stands for the output table, which in this model is the embedding. "
                "Write embedding for that, or attention/output for attention's last matrix."
            )
        selected.update(found)
    return selected


def require_matching(key: str, name: str, parts: list[Part]) -> list[Part]:
    found = matching(name, parts)
    last_named = max((span[-1] for span in map(_layers_in, _words_of(name)) if span), default=None)
    last_layer = max((part.layer for part in _with_any_layer(name, parts) if part.layer is not None), default=None)
    if last_named is not None and last_layer is not None and last_named > last_layer:
        raise UserError(f"{key}: {name!r} names layer {last_named}, but the layers there are 0 to {last_layer}.")
    if not found:
        raise UserError(f"{key}: {name!r:.100} matches nothing in this model. {_nearest(name, parts)}")
    return found


def _words_of(name: str) -> list[str]:
    words = (word.strip() for word in re.split(r"[/.]", name.lower()))
    return [_SHORTHANDS.get(word, word) for word in words if word]


def _layers_in(word: str) -> range | None:
    """`3` or `0-3`, with both ends."""
    span = _LAYER_RANGE.fullmatch(word)
    return range(int(span[1]), int(span[2] or span[1]) + 1) if span else None


def _with_any_layer(name: str, parts: list[Part]) -> list[Part]:
    """The stacks in which the name's layers would lie."""
    words = _words_of(name)
    stacks = {part.path[0] for part in matching("/".join(word for word in words if _layers_in(word) is None), parts)}
    return [part for part in parts if part.path[0] in stacks or not stacks]


def _fits(wanted: str, word: str) -> bool:
    layers = _layers_in(wanted)
    if layers is not None:
        return word.isdecimal() and int(word) in layers
    return fnmatch.fnmatchcase(word, wanted)


def _occur_in_order(wanted: list[str], words: Path) -> bool:
    remaining = iter(words)
    return all(any(_fits(each, word) for word in remaining) for each in wanted)


def _nearest(name: str, parts: list[Part]) -> str:
    known = sorted({word for part in parts for word in part.words if not word.isdecimal()})
    shorthands = [short for short in _SHORTHANDS if matching(short, parts)]
    corrected = []
    for word in _words_of(name):
        is_known = _layers_in(word) is not None or any(_fits(word, each) for each in known)
        close = [] if is_known else difflib.get_close_matches(word, known + shorthands, n=1)
        corrected.append(close[0] if close else word)
    suggestion = "/".join(corrected)
    if matching(suggestion, parts):
        return f"Did you mean {suggestion!r}?"
    return f"A name is a path with any of these words, in the tree's order: {', '.join(known)}."
