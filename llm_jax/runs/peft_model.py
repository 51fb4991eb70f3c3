"""peft's adapter as a MODEL, and a LoRA run as peft's adapter."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from llm_jax import hub, storage, terminal
from llm_jax.data.readers.corpus import digest
from llm_jax.errors import RunError, UserError
from llm_jax.interchange import hf_config
from llm_jax.interchange.hf_import import read_json
from llm_jax.interchange.peft import CONFIG, WEIGHTS
from llm_jax.interchange.peft.reading import Adapter
from llm_jax.interchange.peft.settings import AdapterSettings
from llm_jax.interchange.peft.writing import AdapterFiles
from llm_jax.models.config import ModelConfig
from llm_jax.models.freezing.config import LoraConfig
from llm_jax.models.transformer import Params
from llm_jax.runs.base import absolute_name, content_of, read_base, run_address, split_pair, stored_partition
from llm_jax.runs.model_handle import Opener, StoredModel
from llm_jax.runs.restoring import restore, restore_step
from llm_jax.sharding import hosts
from llm_jax.sharding.axes import place
from llm_jax.storage import AnyPath
from llm_jax.tokenizers.tokenizer import Tokenizer, load_tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")


def open_adapter(name: str, open_model: Opener, base: StoredModel | None = None) -> StoredModel:
    """On `base`, or else on the model that its config names."""
    folder = hub.locate(name, [CONFIG])
    if not (folder / CONFIG).is_file():
        raise UserError(f"After the + comes a run or peft's adapter, but {name} has no {CONFIG}.")
    settings = AdapterSettings.read(read_json(folder / CONFIG), str(folder / CONFIG))
    base = base or _open_its_base(name, settings, open_model)

    def find_tokenizer() -> Tokenizer:
        files = hub.locate(name, _TOKENIZER_FILES)
        has_its_own = any((files / file).is_file() for file in _TOKENIZER_FILES)
        return load_tokenizer(name).with_stop_ids(base.stop_ids) if has_its_own else base.tokenizer()

    def read_params(abstract: Params) -> Params:
        adapter = Adapter(_weights_file(name), settings, base.config)
        params = base.read(abstract)
        model.content = digest([content_of(params, base), adapter.digest, settings.scaling])
        return adapter.merge_into(params)

    def find_tuning() -> dict[str, Any]:
        return {"lora": Adapter(_weights_file(name), settings, base.config).nearest_lora()}

    model = StoredModel(
        name,
        base.config,
        (),  # The tokenizer has them.
        read_params,
        base.generation_rules,
        base.dropout_rates,
        base.trained_length,
        find_tokenizer=find_tokenizer,
        find_tuning=find_tuning,
    )
    return model


def _open_its_base(name: str, settings: AdapterSettings, open_model: Opener) -> StoredModel:
    remedy = f"Say where its base lies: BASE+{name}"
    if not settings.base_model_name_or_path:
        raise UserError(f"The adapter {name} has no base_model_name_or_path. {remedy}")
    base = settings.base_model_name_or_path
    if settings.revision and not storage.path(base).exists():
        base = f"{base}@{settings.revision}"
    try:
        return open_model(base)
    except storage.StorageError:
        raise
    except UserError as error:
        if str(error).endswith(remedy):  # Said once is enough, if it is its own base.
            raise
        raise UserError(f"The adapter {name} belongs to {base}, which cannot be opened: {error}\n{remedy}") from None


def _weights_file(name: str) -> AnyPath:
    file = hub.locate(name, [WEIGHTS]) / WEIGHTS
    if not file.is_file():
        raise UserError(
            f"{name} has no {WEIGHTS}. Pickled weights such as adapter_model.bin can run code, so they are never "
            "loaded. If you trust them, load the adapter in peft and save it again."
        )
    return file


def export_adapter(name: str, model: StoredModel, mesh: Mesh, folder: AnyPath, open_model: Opener) -> str:
    """Writes the LoRA run that `name` opened as `model`, and gives the name of its base. The first process writes."""
    pair, address = split_pair(name), run_address(name)
    recipe = address.run.read_config() if address else {}
    if not address or not recipe.get("lora"):
        raise UserError(f"{name} is not a run that was trained with lora, so it has no adapter. Export it whole.")
    hf_config.write_config(model.config)  # It refuses a model that transformers has no class for.
    folder = folder.resolve()
    if not hosts.all_agree(not hosts.is_leader() or storage.is_free(folder, CONFIG)):
        raise UserError(f"{folder} exists, and is not an empty folder. Name a new one: nothing is overwritten.")
    run, partition = address.run, stored_partition(address.run)
    abstract = {"params": place(partition.annotated_trained(), mesh)}
    with jax.set_mesh(mesh):
        step = address.step()
        model.step, trees = (step, restore_step(run, step, abstract)) if step else restore(run, abstract)
        trained = jax.tree.map(_to_host, trees["params"])
        files = AdapterFiles(model.config, LoraConfig.parse(recipe["lora"]), partition, trained)
        # Read only to be checked, or the adapter might name a base that has changed.
        smallest = place(partition.annotated_base(jnp.bfloat16), mesh)
        base = read_base(run, smallest, open_model, pair.base if pair else None)[1]
    if hosts.is_leader():
        _warn_of_another_config(model.config, base.config)
        _write(folder, files, absolute_name(base.name), model.tokenizer())
    return absolute_name(base.name)


def _to_host(array: jax.Array) -> np.ndarray:
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def _warn_of_another_config(config: ModelConfig, base: ModelConfig) -> None:
    ours, theirs = config.model_dump(exclude={"dropout", "max_length"}), base.model_dump()
    changed = ", ".join(f"model.{key}" for key in ours if ours[key] != theirs.get(key))
    if changed:
        terminal.warn(f"The run has another {changed} than its base. An adapter cannot say so; a merged export can.")


def _write(folder: AnyPath, files: AdapterFiles, base: str, tokenizer: Tokenizer) -> None:
    storage.require_writable(folder)
    is_on_the_hub = not base.startswith("/") and not storage.is_address(base)
    name, _, revision = base.partition("@") if is_on_the_hub else (base, "", "")
    settings: dict[str, Any] = files.settings(name, revision or None)
    try:
        with storage.new_folder(folder, CONFIG) as draft:
            (draft.local / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
            tokenizer.for_export().save(draft.local)
            safetensors.numpy.save_file(files.arrays, draft.local / WEIGHTS, {"format": "pt"})
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"{folder} could not be written ({error}). Make room, or name another folder.") from None
