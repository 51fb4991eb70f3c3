"""Writes a folder that transformers loads as it is: whole, or not at all."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util
from jax.experimental import multihost_utils

from llm_jax import storage
from llm_jax.errors import RunError, UserError
from llm_jax.interchange.hf_classes import counterpart_of
from llm_jax.interchange.hf_config import as_in_transformers, write_config
from llm_jax.interchange.hf_import import INDEX, WEIGHTS
from llm_jax.interchange.hf_tensors import Tensor, convert, is_vocabulary, parameter_shapes, tensors
from llm_jax.models.config import ModelConfig
from llm_jax.models.transformer import Params
from llm_jax.sharding import hosts
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer

FILE_BYTES = 2 << 30  # The host holds one file's tensors at a time.
_CONFIG = "config.json"


def export(
    config: ModelConfig, params: Callable[[], Params], tokenizer: Tokenizer, stop_ids: Sequence[int], folder: AnyPath
) -> None:
    """`folder` should be new or empty. `params` is called after every refusal. The first process writes."""
    folder = folder.resolve()
    values, listed = write_config(config), tensors(config)
    if not hosts.all_agree(not hosts.is_leader() or storage.is_free(folder, _CONFIG)):
        raise UserError(f"{folder} exists, and is not an empty folder. Name a new one: nothing is overwritten.")
    if hosts.is_leader():
        storage.require_writable(folder)
    arrays = _arrays(config, listed, params())
    if not hosts.is_leader():
        for _ in arrays:  # Every process takes part in gathering each of them.
            pass
        return
    try:
        with storage.new_folder(folder, _CONFIG) as draft:
            _write_settings(draft.local, values, config, tokenizer, list(stop_ids or tokenizer.stop_ids))
            _write_tokenizer(draft.local, config, tokenizer)
            _write_weights(draft, arrays)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"{folder} could not be written ({error}). Make room, or name another folder.") from None


def _arrays(config: ModelConfig, listed: list[Tensor], params: Params) -> Iterator[tuple[str, np.ndarray]]:
    theirs = as_in_transformers(config)
    leaves, shapes = traverse_util.flatten_dict(params, sep="/"), parameter_shapes(theirs)

    def fetch(path: str, layer: tuple[int, ...] | None) -> np.ndarray:
        if path not in leaves:  # A bias that transformers' class cannot do without.
            return np.zeros(shapes[path][-1], np.float32)
        value = leaves[path] if layer is None else _take_layer(leaves[path], layer)
        array = np.asarray(
            value if value.is_fully_addressable else multihost_utils.process_allgather(value, tiled=True)
        )
        return convert(array[: config.vocab_size] if is_vocabulary(path) else array, path, config, theirs)

    for tensor in listed:
        array = np.concatenate([fetch(path, tensor.layer) for path in tensor.paths], axis=-1)
        yield tensor.name, np.ascontiguousarray(array.T if tensor.transposed else array)


@jax.jit
def _take_layer(stack: jax.Array, layer: tuple[int, ...]) -> jax.Array:
    return stack[layer]


def _write_weights(draft: storage.Draft, arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    files: dict[str, str] = {}
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush(name: str) -> None:
        safetensors.numpy.save_file(held, draft.local / name, {"format": "pt"})
        draft.make_room()
        files.update(dict.fromkeys(held, name))
        held.clear()

    def next_shard() -> str:
        return f"model-{len(set(files.values())) + 1:05}.safetensors"

    for name, array in arrays:
        if held and sum(each.nbytes for each in held.values()) + array.nbytes > FILE_BYTES:
            flush(next_shard())
        held[name] = array
        total += array.nbytes
    if files:
        flush(next_shard())
        _write_json(draft.local / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    else:
        flush(WEIGHTS)


def _write_settings(
    folder: Path, values: dict[str, Any], config: ModelConfig, tokenizer: Tokenizer, stop_ids: list[int]
) -> None:
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids}
    padding = {"pad_token_id": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id}
    if config.encoder_decoder:  # In a decoder's config, a padding id would freeze that row of the embedding.
        ids |= padding | {"decoder_start_token_id": 0}
    _write_json(folder / _CONFIG, values | ids | {"dtype": "float32"})
    never = [tokenizer.pad_id, *range(tokenizer.vocab_size, config.vocab_size)]
    never = [token for token in never if token is not None and token not in stop_ids]
    generation: dict[str, Any] = ids | padding | ({"suppress_tokens": never} if never else {})
    if config.encoder_decoder and config.num_layers > config.num_encoder_layers:
        generation["use_cache"] = False  # transformers sizes the cache by the encoder's layers, and would overrun it.
    _write_json(folder / "generation_config.json", generation)


def _write_tokenizer(folder: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
    tokenizer.for_export().save(folder)
    needed = counterpart_of(config).tokenizer_settings(json.loads((folder / "tokenizer.json").read_bytes()))
    if needed:
        settings = folder / "tokenizer_config.json"
        _write_json(settings, needed | json.loads(settings.read_bytes()))


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
