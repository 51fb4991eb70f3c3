"""A T5X checkpoint as a model: its config, its step, its tokenizer, and its weights on a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.interchange.placement import Index, put
from llm_jax.interchange.t5x import shape
from llm_jax.interchange.t5x.activation import read_ffn
from llm_jax.interchange.t5x.arrays import Reader
from llm_jax.interchange.t5x.files import ORBAX_MANIFEST, find_file
from llm_jax.interchange.t5x.index import read_index
from llm_jax.interchange.t5x.orbax_index import read_orbax_index
from llm_jax.interchange.t5x.vocabulary import find_tokenizer
from llm_jax.models.transformer import Params
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer

_FIRST_VERSION_WITH_BFLOAT16 = 3  # Before it, its bits were stored as uint16.


class T5XCheckpoint:
    def __init__(self, path: AnyPath) -> None:
        self._file = find_file(path)
        read = read_orbax_index if self._file.name == ORBAX_MANIFEST else read_index
        self._version, self._arrays, self.step = read(self._file)
        shapes = {name: array.shape for name, array in self._arrays.items()}
        self.config = shape.read_config(shapes, read_ffn(self._file, shape.is_gated(shapes)), self._file)

    def tokenizer(self) -> Tokenizer:
        return find_tokenizer(self._file, self.config.vocab_size)

    def read_params(self, abstract: Params) -> Params:
        for array in self._arrays.values():
            array.open()  # A missing file shows before the long wait.
        leaves = traverse_util.flatten_dict(abstract, sep="/")
        params: dict[str, jax.Array] = {}
        for source in shape.sources(self.config):
            read = functools.partial(self._read_part, source, self._arrays[source.name].open())
            place = None if source.layer is None else (source.layer,)
            params[source.path] = put(read, leaves[source.path], place, params.get(source.path))
        return traverse_util.unflatten_dict(params, sep="/")

    def _read_part(self, source: shape.Source, read: Reader, index: Index) -> np.ndarray:
        part = read(index[::-1]).T if source.transposed else read(index)
        if part.dtype == np.uint16 and self._version < _FIRST_VERSION_WITH_BFLOAT16:
            part = part.view(jnp.bfloat16)
        if not jnp.issubdtype(part.dtype, jnp.floating):
            raise UserError(f"{self._file}: {source.name} is of type {part.dtype}. Use a model that is not quantised.")
        if not np.isfinite(part).all():
            raise UserError(f"{self._file}: {source.name} holds values that are not finite. Use another checkpoint.")
        return part
