"""Any MODEL behind one interface: a run or one of its checkpoints, a saved model, or one from T5X or Hugging Face."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from llm_jax import hub
from llm_jax.errors import UserError
from llm_jax.interchange import hf_config, hf_import
from llm_jax.interchange.hf_generation import read_generation_config
from llm_jax.interchange.peft import CONFIG as ADAPTER_CONFIG
from llm_jax.interchange.t5x.checkpoint import T5XCheckpoint
from llm_jax.interchange.t5x.files import locate_t5x
from llm_jax.models.config import ModelConfig
from llm_jax.models.transformer import Params
from llm_jax.runs.address import Address, find_address
from llm_jax.runs.base import read_merged, split_pair
from llm_jax.runs.model_handle import Opener, StoredModel
from llm_jax.runs.saved_model import SavedModel
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import load_tokenizer

_MOST_BASES = 32
IN_MEMORY = "<model in memory"  # starts the name of one
_in_memory: dict[str, StoredModel] = {}


@contextlib.contextmanager
def register_in_memory(model: StoredModel) -> Iterator[None]:
    """Meanwhile a model in memory can be opened by its name, as a recipe's `init_from` is."""
    _in_memory[model.name] = model
    try:
        yield
    finally:
        _in_memory.pop(model.name, None)


def open_model(model: str | Path) -> StoredModel:
    return _open(str(model), depth=0)


def _open(name: str, depth: int) -> StoredModel:
    """`depth` counts the models that rest on this one."""
    if depth > _MOST_BASES:
        raise UserError(f"{name} is its own base, or ends a chain of more than {_MOST_BASES} bases.")
    open_base = functools.partial(_open, depth=depth + 1)
    if name in _in_memory:
        return _in_memory[name]
    if name.startswith(IN_MEMORY):
        raise UserError("This recipe starts from a model that was in memory. Give it again: train(..., init_from=lm).")
    if pair := split_pair(name):
        return _open_on(pair.base, pair.tuned, open_base)
    if address := find_address(name):
        return _open_run(address, open_base)
    if SavedModel(name).exists():
        return _open_saved(SavedModel(name))
    if path := locate_t5x(name):
        t5x = T5XCheckpoint(path)
        return StoredModel(name, t5x.config, (), t5x.read_params, step=t5x.step, find_tokenizer=t5x.tokenizer)
    folder = hub.locate(name, ["config.json", "generation_config.json", ADAPTER_CONFIG])
    if (folder / ADAPTER_CONFIG).is_file():
        # As in transformers, a model that lies beside the adapter is its base.
        base = _open_hugging_face(name, folder) if (folder / "config.json").is_file() else None
        return _open_adapter(name, open_base, base)
    return _open_hugging_face(name, folder)


def _open_on(base: str, tuned: str, open_base: Opener) -> StoredModel:
    address = find_address(tuned)
    model = _open_run(address, open_base, base) if address else _open_adapter(tuned, open_base, open_base(base))
    model.find_tokenizer = model.find_tokenizer or functools.partial(load_tokenizer, tuned)  # Not by the new name.
    model.name = f"{base}+{model.name}"
    return model


def _open_adapter(name: str, open_base: Opener, base: StoredModel | None) -> StoredModel:
    from llm_jax.runs.peft_model import open_adapter

    return open_adapter(name, open_base, base)


def _open_run(address: Address, open_base: Opener, moved_base: str | None = None) -> StoredModel:
    run, chosen_step = address.run, address.step()
    recipe = run.read_config()
    config = ModelConfig.parse(recipe.get("model"), f"{run}: model")
    if moved_base and "base" not in recipe:
        raise UserError(f"{run} holds all its weights, and so takes no base. Name it alone.")

    def read_checkpoint(abstract: Params) -> Params:
        from llm_jax.runs.restoring import restore, restore_step  # TensorStore is slow to import.

        if not run.tokenizer_is_whole():
            raise UserError(
                f"{run.tokenizer_folder} is damaged. Run the same `llm-jax train` command again to mend it."
            )
        if chosen_step:
            return restore_step(run, chosen_step, {"params": abstract})["params"]
        model.step, trees = restore(run, {"params": abstract})
        return trees["params"]

    def read_with_base(abstract: Params) -> Params:
        params, model.content = read_merged(run, read_checkpoint, abstract, open_base, moved_base)
        return params

    read = read_with_base if "base" in recipe else read_checkpoint
    step = chosen_step or max(run.saved_steps(), default=None)
    model = StoredModel(str(address), config, (), read, trained_length=recipe.get("length"), step=step)
    model.find_tuning = lambda: {key: recipe[key] for key in ("lora", "freeze") if key in recipe}
    return model


def _open_saved(saved: SavedModel) -> StoredModel:
    description = saved.read_description()
    config = ModelConfig.parse(description.get("model"), f"{saved.path}: model")
    stop_ids = tuple(description.get("stop_ids", ()))
    read = saved.read_params
    return StoredModel(str(saved.path), config, stop_ids, read, trained_length=description.get("trained_length"))


def _open_hugging_face(model: str, folder: AnyPath) -> StoredModel:
    if not (folder / "config.json").is_file():
        raise UserError(
            f"{model} is not a model: it has no config.json, no run's config.yaml and no saved model's model.yaml."
        )
    values = hf_import.read_json(folder / "config.json")
    try:
        config = hf_config.read_config(values)
    except UserError as error:
        raise UserError(f"config.json of {model}: {error}") from None
    rules, stop_ids = read_generation_config(model, folder, values, config.vocab_size)

    def read_params(abstract: Params) -> Params:
        return hf_import.read_params(model, config, abstract, shares_head=values.get("tie_word_embeddings") is True)

    return StoredModel(
        model, config, stop_ids, read_params, rules, tuple(hf_config.other_dropout_rates(values, config))
    )
