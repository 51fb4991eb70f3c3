"""What every kind of MODEL is, once it is opened."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from llm_jax.errors import UserError
from llm_jax.models.build import annotated_params
from llm_jax.models.config import ModelConfig
from llm_jax.models.transformer import Params
from llm_jax.sharding.axes import place
from llm_jax.sharding.memory import bytes_per_device, require_room
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer


@dataclasses.dataclass
class StoredModel:
    """Holds only the config. The tokenizer and the weights are fetched when asked for."""

    name: str
    config: ModelConfig
    stop_ids: tuple[int, ...]  # what ends a text by the model's own settings; empty leaves it to the tokenizer
    _read_params: Callable[[Params], Params]
    generation_rules: tuple[str, ...] = ()  # that its files ask for, and we lack
    dropout_rates: tuple[str, ...] = ()  # the same
    trained_length: int | None = None  # of a run's rows
    loaded_tokenizer: Tokenizer | None = None  # of a model in memory
    step: int | None = None  # of training, if it is known. Final once the weights are read: the newest may be damaged.
    find_tokenizer: Callable[[], Tokenizer] | None = None  # for a format that stores none
    # Of a model that is computed from another, once it is read: a digest of what went in. The result's last bits may
    # depend on the mesh.
    content: str | None = None
    # Of a model that rests on a base: the `lora` and `freeze` of a recipe that trains the same weights.
    find_tuning: Callable[[], dict[str, Any]] = dict

    def tokenizer(self) -> Tokenizer:
        find = self.find_tokenizer or functools.partial(load_tokenizer, self.name)
        tokenizer = self.loaded_tokenizer or find()
        if tokenizer.vocab_size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} tokens, but the model has only "
                f"{self.config.vocab_size:,}. Put the model's own tokenizer in the folder."
            )
        return tokenizer.with_stop_ids(self.stop_ids)

    def params(self, mesh: Mesh, dtype: Any = jnp.float32) -> Params:
        """Sharded on `mesh`. Only the layers' matrices take `dtype`; norms, biases and tables stay in float32."""

        def cast(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return leaf.update(dtype=dtype) if path[-1].key == "kernel" else leaf

        return self.read(jax.tree.map_with_path(cast, place(annotated_params(self.config), mesh)))

    def read(self, abstract: Params) -> Params:
        """In the types and on the shardings of `abstract`."""
        mesh = jax.tree.leaves(abstract)[0].sharding.mesh
        require_room(f"The model {self.name}", bytes_per_device(abstract), mesh)
        with jax.set_mesh(mesh):
            return self._read_params(abstract)


Opener = Callable[[str], StoredModel]
