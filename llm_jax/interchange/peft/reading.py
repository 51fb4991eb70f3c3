"""Merges peft's adapter into its base's parameters. It runs no code and loads no pickle."""

import collections
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.interchange.hf_classes import counterpart_of
from llm_jax.interchange.hf_config import as_in_transformers
from llm_jax.interchange.hf_import import list_faults
from llm_jax.interchange.hf_tensors import HEAD, Tensor, convert, is_vocabulary, parameter_shapes, tensors
from llm_jax.interchange.peft import CONFIG
from llm_jax.interchange.peft.settings import MERGE_IN_PEFT, PREFIX, AdapterSettings
from llm_jax.interchange.placement import Place, put
from llm_jax.models.architecture import architecture_of
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.adapters import add_product
from llm_jax.models.transformer import Params
from llm_jax.storage import AnyPath

_FLOATS: dict[str, Any] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_EMBEDDING = "embedding/table"


class Factors(NamedTuple):
    """Their product is added to a matrix of ours."""

    left: np.ndarray
    right: np.ndarray


class Adapter:
    """All names and shapes are checked when it is made, before the base is read."""

    def __init__(self, file: AnyPath, settings: AdapterSettings, config: ModelConfig) -> None:
        self._file, self._settings, self._config = file, settings, config
        self._theirs, self._counterpart = as_in_transformers(config), counterpart_of(config)
        self._shapes = parameter_shapes(self._theirs)
        content = file.read_bytes()
        self.digest = hashlib.sha256(content).hexdigest()
        self._unread = self._parse(content)
        self._factors: dict[str, dict[Place | None, Factors]] = collections.defaultdict(dict)  # by path and layer
        self._replacements: dict[tuple[str, Place | None], np.ndarray] = {}
        self._take_copies_of_the_embedding()
        for tensor in tensors(config):
            self._take_replacement(tensor)
            self._take_factors(tensor)
        if self._unread:
            raise UserError(
                f"{file} has {list_faults([], list(self._unread))}. Either it belongs to another base, or it adapts "
                f"what is not implemented here, such as experts or a tied embedding. In that case: {MERGE_IN_PEFT}"
            )
        if not self._factors:
            raise UserError(f"{file} holds no adapter. Save or download it again.")

    def merge_into(self, params: Params) -> Params:
        """It empties `params`, to free each array as it is replaced."""
        leaves = traverse_util.flatten_dict(params, sep="/")
        params.clear()
        for (path, layer), array in self._replacements.items():
            leaf = jax.ShapeDtypeStruct(leaves[path].shape, leaves[path].dtype, sharding=leaves[path].sharding)
            leaves[path] = put(array.__getitem__, leaf, layer, leaves[path])
        for path, by_layer in self._factors.items():
            shape = leaves[path].shape
            leaves[path] = add_product(leaves[path], *_stacked(by_layer, shape), np.ones(shape[:-2], np.float32))
        return traverse_util.unflatten_dict(leaves, sep="/")

    def nearest_lora(self) -> dict[str, Any]:
        """The recipe's `lora` with the same matrices. That has one rank, and trains a table whole or not at all."""
        adapted = [(path, layer) for path, by_layer in self._factors.items() for layer in by_layer]
        kernels = [(path, layer) for path, layer in adapted if path.endswith("/kernel")]
        whole = [*self._replacements, *(each for each in adapted if each not in kernels)]
        rank = max(len(self._factors[path][layer].right) for path, layer in adapted)
        return {"rank": rank, "targets": self._names(kernels), "also_train": self._names(whole)}

    def _names(self, parts: list[tuple[str, Any]]) -> list[str]:
        """As `lora.targets` takes them, with the layer's number where not all layers have it."""
        counts, shapes, names = collections.Counter(path for path, _ in parts), parameter_shapes(self._config), []
        for path, place in parts:
            if place is None or counts[path] == shapes[path][0]:
                names.append(path)
                continue
            stack, group, rest = path.split("/", 2)
            layer = getattr(architecture_of(self._config), stack).groups()[group][place[0]]
            names.append(f"{stack}/layers/{layer}/{rest}")
        return list(dict.fromkeys(names))

    def _parse(self, content: bytes) -> dict[str, np.ndarray]:
        try:
            entries = safetensors.deserialize(content)
        except safetensors.SafetensorError as error:
            raise UserError(f"{self._file} is damaged ({error}). Copy or download it again.") from None
        arrays = {}
        for name, entry in entries:
            if entry["dtype"] not in _FLOATS:
                raise UserError(f"{self._file}: {name} is of type {entry['dtype']}. Use one that is not quantised.")
            array = np.frombuffer(entry["data"], _FLOATS[entry["dtype"]]).reshape(entry["shape"]).astype(np.float32)
            if not np.isfinite(array).all():
                raise UserError(f"{self._file}: {name} holds values that are not finite. Use another checkpoint.")
            arrays[self._key(name.removeprefix(PREFIX).replace(".base_layer.", "."))] = array
        return arrays

    def _key(self, name: str) -> str:
        return name.removeprefix(self._counterpart.prefix)

    def _take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = self._unread.pop(self._key(name), None)
        if array is None:
            raise UserError(f"{self._file} lacks {name}. Save or download it again.")
        if array.shape != shape:
            raise UserError(
                f"{self._file}: {name} has the shape {array.shape}, but its config and its base give {shape}. "
                "Check that the base is the one that it was trained on."
            )
        return array

    def _our_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Of one layer, without the vocabulary's padding, and with what they fuse side by side."""
        shape = list(self._shapes[tensor.paths[0]][len(tensor.layer or ()) :])
        if is_vocabulary(tensor.paths[0]):
            shape[0] = self._config.vocab_size
        shape[-1] *= len(tensor.paths)
        return tuple(shape)

    def _columns_by_path(self, tensor: Tensor, array: np.ndarray) -> dict[str, np.ndarray]:
        parts = zip(tensor.paths, np.split(array, len(tensor.paths), axis=-1), strict=True)
        return {path: convert(part, path, self._theirs, self._config) for path, part in parts}

    def _take_copies_of_the_embedding(self) -> None:
        """peft can replace each use of a shared table apart. Here they stay one table, so they have to agree."""
        own = next(self._key(tensor.name) for tensor in tensors(self._config) if tensor.paths == (_EMBEDDING,))
        uses = list(self._counterpart.table_copies or [own]) + ([HEAD] if self._config.tie_embeddings else [])
        given = {name: self._unread.pop(name) for name in dict.fromkeys([own, *uses]) if name in self._unread}
        if not given:
            return
        first = next(iter(given.values()))
        covers_all_uses = self._settings.ensure_weight_tying or all(name in given for name in uses)
        if not covers_all_uses or not all(np.array_equal(first, copy) for copy in given.values()):
            raise UserError(
                f"{self._file} unties {' and '.join(uses)}, which are one table in its base. That is not implemented. "
                f"{MERGE_IN_PEFT}"
            )
        self._unread[own] = first

    def _take_replacement(self, tensor: Tensor) -> None:
        """A tensor that was trained whole."""
        if self._key(tensor.name) not in self._unread:
            return
        shape = self._our_shape(tensor)
        array = self._take(tensor.name, shape[::-1]).T if tensor.transposed else self._take(tensor.name, shape)
        for path, part in self._columns_by_path(tensor, array).items():
            if path in parameter_shapes(self._config):
                self._replacements[path, tensor.layer] = part
            elif part.any():
                raise UserError(f"{self._file} has trained {tensor.name}, a bias that its base lacks. {MERGE_IN_PEFT}")

    def _take_factors(self, tensor: Tensor) -> None:
        module, _, parameter = tensor.name.rpartition(".")
        path, shape = tensor.paths[0], self._our_shape(tensor)
        is_shared = path == _EMBEDDING and (self._config.tie_embeddings or self._config.encoder_decoder)
        is_an_experts = len(tensor.layer or ()) > 1
        if parameter != "weight" or len(shape) != 2 or is_shared or is_an_experts:
            return
        is_lookup = path.endswith("/table") and tensor.name != HEAD and tensor.layer is None
        a_name, b_name = (f"{module}.lora_embedding_{x}" if is_lookup else f"{module}.lora_{x}.weight" for x in "AB")
        if self._key(a_name) not in self._unread:
            return
        if not self._settings.targets(module) and not self._settings.targets(self._key(module)):
            raise UserError(
                f"{self._file} has an adapter for {module}, which peft would leave out. In {CONFIG}, correct "
                "target_modules, exclude_modules or layers_to_transform."
            )
        is_transposed = path.endswith("/table") and not is_lookup  # The head and a router are [outputs, inputs].
        inputs, outputs = shape[::-1] if is_transposed else shape
        rank = self._settings.rank(module)
        a = self._take(a_name, (rank, inputs)).T
        b = self._take(b_name, (outputs, rank)).T * np.float32(self._settings.scale(module))
        left, right = (b.T, a.T) if is_transposed else (a, b)
        for path, columns in self._columns_by_path(tensor, right).items():
            self._factors[path][tensor.layer] = Factors(left, columns)


def _stacked(by_layer: dict[Place | None, Factors], shape: tuple[int, ...]) -> Factors:
    """For a parameter of `shape`. Zeros stand for a layer without an adapter, a lower rank and a table's padding."""
    *layers, rows, columns = shape
    rank = max(len(factors.right) for factors in by_layer.values())
    left, right = np.zeros((*layers, rows, rank), np.float32), np.zeros((*layers, rank, columns), np.float32)
    for layer, factors in by_layer.items():
        own_rows, own_rank = factors.left.shape
        left[layer or ()][:own_rows, :own_rank] = factors.left
        right[layer or ()][:own_rank] = factors.right
    return Factors(left, right)
