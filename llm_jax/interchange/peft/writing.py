"""What a LoRA run has trained, as the tensors and the settings of peft's adapter."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from llm_jax.errors import UserError
from llm_jax.interchange.hf_classes import counterpart_of
from llm_jax.interchange.hf_config import as_in_transformers
from llm_jax.interchange.hf_tensors import HEAD, Tensor, convert, is_vocabulary, tensors
from llm_jax.interchange.peft.settings import PREFIX
from llm_jax.interchange.placement import Place
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.adapters import adapter_paths
from llm_jax.models.freezing.config import LoraConfig
from llm_jax.models.freezing.partition import Partition
from llm_jax.models.transformer import Params


class AdapterFiles:
    """`trained` is the partition's trained tree, on the host."""

    def __init__(self, config: ModelConfig, lora: LoraConfig, partition: Partition, trained: Params) -> None:
        self._config, self._theirs, self._lora, self._partition = config, as_in_transformers(config), lora, partition
        self._trained = traverse_util.flatten_dict(trained)
        self._listed = tensors(config)
        self._ranks: dict[str, int] = {}  # of their modules that have an adapter
        self._whole: list[str] = []  # their modules that were trained whole
        self._has_biases = False
        self.arrays: dict[str, np.ndarray] = {}
        for tensor in self._listed:
            self._add_adapter(tensor)
        for tensor in self._listed:
            self._add_whole(tensor)

    def settings(self, base: str, revision: str | None) -> dict[str, Any]:
        lora, modules = self._lora, {_module(tensor) for tensor in self._listed}
        ranks = _by_short_names(self._ranks, modules)
        other_ranks = {re.escape(name): rank for name, rank in ranks.items() if rank != lora.rank}
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if self._config.encoder_decoder else "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": revision,
            "r": lora.rank,
            "lora_alpha": _plain(lora.alpha),
            "target_modules": list(ranks),
            "rank_pattern": other_ranks,
            "alpha_pattern": {name: _plain(lora.scale * rank) for name, rank in other_ranks.items()},
            "modules_to_save": self._whole or None,
            "bias": "all" if self._has_biases else "none",
            "fan_in_fan_out": not counterpart_of(self._config).transposed,
            "lora_dropout": 0.0,
            "inference_mode": True,
        }

    def _find(self, path: tuple[str, ...], place: Place | None) -> np.ndarray | None:
        """None if it was not trained."""
        if path not in self._trained:
            return None
        array, trained_layers = self._trained[path], self._partition.trained[path]
        if place is None or trained_layers is None:
            return array[place or ()]
        layer, *expert = place
        return array[trained_layers.index(layer), *expert] if layer in trained_layers else None

    def _put(self, name: str, array: np.ndarray) -> None:
        self.arrays[PREFIX + name] = np.ascontiguousarray(array)

    def _add_adapter(self, tensor: Tensor) -> None:
        """Where they fuse matrices, our adapters make one of the summed rank, with B's blocks along a diagonal."""
        all_a, all_b = [], []
        for position, path in enumerate(tensor.paths):
            kernel = tuple(path.split("/"))
            a, b = (self._find(each, tensor.layer) for each in adapter_paths(kernel))
            if kernel in self._partition.adapted and a is not None and b is not None:
                blocks = [np.zeros_like(b)] * len(tensor.paths)
                blocks[position] = convert(b, path, self._config, self._theirs)
                all_a.append(a)
                all_b.append(np.concatenate(blocks, axis=1))
        if all_a:
            module = _module(tensor)
            self._ranks[module] = self._lora.rank * len(all_a)
            self._put(f"{module}.lora_A.weight", np.concatenate(all_a, axis=1).T)
            self._put(f"{module}.lora_B.weight", np.concatenate(all_b, axis=0).T)

    def _whole_array(self, tensor: Tensor) -> np.ndarray | None:
        found = {path: self._find(tuple(path.split("/")), tensor.layer) for path in tensor.paths}
        parts = [convert(part, path, self._config, self._theirs) for path, part in found.items() if part is not None]
        if not parts:
            return None
        if len(parts) < len(found):
            raise _only_in_part(tensor.name)
        array = np.concatenate(parts, axis=-1)
        if is_vocabulary(tensor.paths[0]):
            return array[: self._config.vocab_size]
        return array.T if tensor.transposed else array

    def _add_whole(self, tensor: Tensor) -> None:
        array, module = self._whole_array(tensor), _module(tensor)
        if array is None:
            return
        if len(tensor.layer or ()) > 1:
            raise UserError("lora.also_train names experts, which an adapter cannot hold here. Export the run merged.")
        siblings = [other for other in self._listed if _module(other) == module and other != tensor]
        if all(self._whole_array(other) is not None for other in siblings):
            for name in self._uses(tensor):
                self._put(name, array)
                self._whole = list(dict.fromkeys([*self._whole, name.rpartition(".")[0]]))
        elif tensor.name.endswith(".bias"):
            self._has_biases = True
            self._put(f"{module}.base_layer.bias" if module in self._ranks else tensor.name, array)
        else:
            raise _only_in_part(module)

    def _uses(self, tensor: Tensor) -> list[str]:
        """peft replaces modules, so a shared table is replaced wherever it is used."""
        if tensor.paths != ("embedding/table",):
            return [tensor.name]
        uses = list(counterpart_of(self._config).table_copies or [tensor.name])
        return [*uses, HEAD] if self._config.tie_embeddings else uses


def _module(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[0]


def _plain(number: float) -> float:
    """peft declares its alphas as whole numbers."""
    return int(number) if float(number).is_integer() else number


def _only_in_part(name: str) -> UserError:
    return UserError(f"lora.also_train names only a part of {name}, which an adapter cannot hold. Export it merged.")


def _by_short_names(ranks: Mapping[str, int], modules: Iterable[str]) -> dict[str, int]:
    """By the last word of a name, such as q_proj, where all the modules that end in it are alike."""
    by_word: dict[str, set[int | None]] = {}
    for module in modules:
        by_word.setdefault(module.rpartition(".")[2], set()).add(ranks.get(module))
    words = {module: module.rpartition(".")[2] for module in ranks}
    return {words[module] if len(by_word[words[module]]) == 1 else module: rank for module, rank in ranks.items()}
