"""Reads a Hugging Face model's safetensors onto a mesh, one tensor at a time. It runs no code and loads no pickle."""

import json
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from llm_jax import hub, storage
from llm_jax.errors import UserError
from llm_jax.interchange.hf_classes import counterpart_of
from llm_jax.interchange.hf_config import MARKER, as_in_transformers
from llm_jax.interchange.hf_tensors import HEAD, Tensor, convert, is_vocabulary, parameter_shapes, tensors
from llm_jax.interchange.placement import put
from llm_jax.models.config import ModelConfig
from llm_jax.models.counterparts.counterpart import Counterpart
from llm_jax.models.transformer import Params
from llm_jax.storage import AnyPath

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 1 << 22
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors

_FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file."""

    name: str
    file: AnyPath
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        array = storage.read_array(self.file, _FLOATS[self.dtype], self.offset, int(np.prod(self.shape)))
        return array.reshape(self.shape)


def read_json(path: AnyPath) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    content = path.read_bytes()
    try:
        values = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold a JSON object. Correct it, or download it again.")
    return values


def read_params(model: str, config: ModelConfig, abstract: Params, shares_head: bool) -> Params:
    """Parameters like `abstract`. With `shares_head`, a checkpoint that has no output table uses its embedding."""
    sources = _match(model, config, _list_tensors(model, counterpart_of(config)), shares_head)
    leaves, theirs = traverse_util.flatten_dict(abstract, sep="/"), as_in_transformers(config)
    params: dict[str, jax.Array] = {}

    def read(tensor: Tensor, stored: StoredTensor) -> None:
        whole = stored.read().T if tensor.transposed else stored.read()
        if not np.isfinite(whole).all():
            raise UserError(f"{model}: {stored.name} holds values that are not finite. Use another checkpoint.")
        for path, part in zip(tensor.paths, np.split(whole, len(tensor.paths), axis=-1), strict=True):
            if path in leaves:
                converted = convert(part, path, theirs, config)
                params[path] = put(converted.__getitem__, leaves[path], tensor.layer, params.get(path))
            elif part.any():
                raise UserError(
                    f"{model} was exported without biases, but {stored.name} is no longer zero. "
                    f"Remove the key {MARKER!r} from its config.json."
                )

    for tensor, stored in sources.items():
        read(tensor, stored)  # A call, so that each tensor is freed before the next is read.
    return traverse_util.unflatten_dict(params, sep="/")


def _weight_files(model: str) -> list[AnyPath]:
    folder = hub.locate(model, [WEIGHTS, INDEX])
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise UserError(
            f"{model} has no {WEIGHTS} or {INDEX}. Pickled weights such as pytorch_model.bin can run code, so they are "
            "never loaded. If you trust them, convert them with transformers: "
            "`AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER)` (or AutoModelForSeq2SeqLM), "
            "and save the tokenizer there too."
        )
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / INDEX} has no weight_map. Download it again.")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if not re.fullmatch(r"\w[\w. -]{0,200}\.safetensors", name):
            raise UserError(f"{folder / INDEX} names {name!r:.200}. Only safetensors files beside it are read.")
    folder = hub.locate(model, [INDEX, *names])
    for name in names:
        if not (folder / name).is_file():
            raise UserError(f"{model} lacks {name}, which {INDEX} names. Copy or download it again.")
    return [folder / name for name in names]


def _read_header(file: AnyPath) -> tuple[dict[str, Any], int]:
    """And where the tensors start."""
    start = 8 + min(int.from_bytes(storage.read_ranges(file, [(0, 8)])[0], "little"), _MAX_HEADER_BYTES)
    with storage.local_head(file, start) as head:
        try:
            safetensors.safe_open(head, "numpy")  # It checks the header against the file, but cannot read every float.
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None
        return json.loads(storage.read_ranges(head, [(8, start)])[0]), start


def _list_tensors(model: str, counterpart: Counterpart) -> dict[str, StoredTensor]:
    """By their names without the class's prefix."""
    found: dict[str, StoredTensor] = {}
    for file in _weight_files(model):
        header, start = _read_header(file)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            pieces = counterpart.pieces(name, tuple(entry["shape"]))
            for index, piece in enumerate(pieces):
                key = piece.name.removeprefix(counterpart.prefix)
                if key in found:
                    raise UserError(f"{model} holds the tensor {name} twice. Download it again.")
                offset = start + begin + index * (end - begin) // len(pieces)
                found[key] = StoredTensor(name, file, offset, entry["dtype"], piece.shape)
    return found


def _match(
    model: str, config: ModelConfig, found: dict[str, StoredTensor], shares_head: bool
) -> dict[Tensor, StoredTensor]:
    """Checks all names, types and shapes before anything is allocated."""
    counterpart = counterpart_of(config)
    listed = [tensor for tensor in tensors(config) if tensor.name not in counterpart.table_copies]
    wanted = {tensor.name.removeprefix(counterpart.prefix): tensor for tensor in listed}
    table = next(name for name, tensor in wanted.items() if tensor.paths == ("embedding/table",))
    # A writer may keep a tied table under any of its names, or under all of them.
    table_names = [table, *counterpart.table_copies]
    if config.tie_embeddings:
        table_names.append(HEAD)
    copies = [found.pop(name) for name in table_names if name in found]
    if copies:
        found[table] = copies[0]
        if shares_head and not config.tie_embeddings:
            found.setdefault(HEAD, copies[0])

    missing = [tensor.name for name, tensor in wanted.items() if name not in found]
    extra = [name for name in found if name not in wanted and not re.fullmatch(counterpart.unused, name)]
    if faults := list_faults(missing, [found[name].name for name in extra]):
        raise UserError(f"{model} has {faults}. Its weights and its config.json should be one model's.")
    sources = {tensor: found[name] for name, tensor in wanted.items()}
    shapes = parameter_shapes(as_in_transformers(config))
    for tensor, stored in [*sources.items(), *((wanted[table], copy) for copy in copies)]:
        expected = _their_shape(tensor, shapes[tensor.paths[0]], config.vocab_size)
        if stored.shape != expected:
            raise UserError(f"{model}: {stored.name} has the shape {stored.shape}, but config.json gives {expected}.")
        if stored.dtype not in _FLOATS:
            raise UserError(f"{model}: {stored.name} is of type {stored.dtype}. Use a model that is not quantised.")
    for copy in copies[1:]:
        if not np.array_equal(copy.read(), copies[0].read()):
            raise UserError(
                f"{model}: {copy.name} differs from {copies[0].name}, though config.json ties them. If the output is "
                "separate, set tie_word_embeddings to false, and scale_decoder_outputs too if it is there."
            )
    return sources


def list_faults(missing: list[str], unexpected: list[str]) -> str:
    """Empty if there are none."""
    faults = []
    for what, names in (("missing", missing), ("unexpected", unexpected)):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            faults.append(f"{what} tensors: {', '.join(names[:3]):.400}{more}")
    return "; and ".join(faults)


def _their_shape(tensor: Tensor, our_shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
    shape = list(our_shape[len(tensor.layer or ()) :])
    if is_vocabulary(tensor.paths[0]):
        shape[0] = vocab_size  # without the padding
    shape[-1] *= len(tensor.paths)
    return tuple(reversed(shape) if tensor.transposed else shape)
