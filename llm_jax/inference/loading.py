"""`load` and `export`."""

import functools
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from llm_jax import storage, terminal
from llm_jax.arguments import as_path, require
from llm_jax.errors import UserError, unknown
from llm_jax.inference.language_model import LanguageModel
from llm_jax.interchange import hf_export
from llm_jax.models.build import sharded_dimensions
from llm_jax.models.config import ModelConfig
from llm_jax.runs.stored_model import StoredModel, open_model
from llm_jax.sharding import compilation_cache
from llm_jax.sharding.hardware import devices_in_node
from llm_jax.sharding.hosts import is_leader
from llm_jax.sharding.mesh import ALL_NAMES, NAMES, MeshConfig, all_meshes, make_mesh, mesh_from, slice_count
from llm_jax.sharding.target import settle_precision
from llm_jax.tokenizers.tokenizer import Tokenizer


def load(model: str | Path, mesh: Mesh | Mapping[str, int] | None = None, *, precision: str = "auto") -> LanguageModel:
    """Loads a run (or RUN@STEP, RUN@best), a saved model, a Hugging Face folder or a Hub id ("org/name[@revision]").

    `mesh` is a mesh with any of the axes data, fsdp, expert, sequence and tensor, or their sizes, such as
    {"tensor": 2}. By default the model is spread over all devices. `precision` is float32 or bfloat16; auto is bfloat16
    where that is faster.
    """
    check_load_options(mesh, precision)
    stored = open_model(as_path("model", model, "a MODEL's path or Hub id"))
    return load_opened(stored, stored.tokenizer(), mesh, precision)


def check_load_options(mesh: Mesh | Mapping[str, int] | None, precision: str) -> None:
    require("mesh", mesh, Mesh | Mapping | None, 'a mesh, or its sizes such as {"tensor": 2}')
    choices = ("auto", "float32", "bfloat16")
    if precision not in choices:
        raise unknown("precision", str(precision), choices)


def load_opened(
    stored: StoredModel, tokenizer: Tokenizer, mesh: Mesh | Mapping[str, int] | None, precision: str
) -> LanguageModel:
    """For a command that has checked its input against the config and the tokenizer, before the wait for weights."""
    check_load_options(mesh, precision)
    dtype = jnp.dtype(settle_precision(precision))
    if stored.generation_rules:
        terminal.warn(
            f"Generation here does not follow these settings of {stored.name}: {', '.join(stored.generation_rules)}."
        )
    mesh = choose_mesh(stored.config, mesh)
    compilation_cache.replace_damaged_entries()
    if mesh.is_multi_process:
        compilation_cache.keep_only_if_shared()
    params = stored.params(mesh, dtype)
    return LanguageModel(
        stored.config,
        params,
        tokenizer,
        mesh,
        dtype=dtype,
        stop_ids=stored.stop_ids,
        trained_length=stored.trained_length,
        step=stored.step,
    )


def export(model: str | Path | LanguageModel, out_dir: str | Path, *, adapter: bool = False) -> None:
    """Writes a loaded model, or any that `load` takes, as a folder that transformers loads.

    A LoRA run's adapters are merged into its weights. With `adapter`, they are written alone, for peft.
    """
    compilation_cache.keep_only_if_shared()
    out_dir = as_path("out_dir", out_dir)
    require("adapter", adapter, bool, "True or False")
    if adapter:
        _export_adapter(model, out_dir)
        return
    if isinstance(model, LanguageModel):
        stored = model.as_stored()
    else:
        stored = open_model(as_path("model", model, "a loaded model, or a MODEL's path or Hub id"))
    params = functools.partial(stored.params, choose_mesh(stored.config))
    hf_export.export(stored.config, params, stored.tokenizer(), stored.stop_ids, storage.path(out_dir))
    if is_leader():
        loader = "AutoModelForSeq2SeqLM" if stored.config.encoder_decoder else "AutoModelForCausalLM"
        origin = "" if stored.step is None else f", from step {stored.step:,}"
        terminal.note(f"Wrote {out_dir}{origin}. In transformers: {loader}.from_pretrained({str(out_dir)!r})")


def _export_adapter(model: str | Path | LanguageModel, out_dir: str) -> None:
    from llm_jax.runs.peft_model import export_adapter

    if isinstance(model, LanguageModel):
        raise UserError("A loaded model has its adapters merged. For adapter=True, give the run's directory.")
    name = as_path("model", model, "a LoRA run's directory, RUN@STEP or RUN@best")
    stored = open_model(name)
    base = export_adapter(name, stored, choose_mesh(stored.config), storage.path(out_dir), open_model)
    if is_leader():
        terminal.note(
            f"Wrote {out_dir}, from step {stored.step:,}. In peft: PeftModel.from_pretrained(base, {out_dir!r}), where "
            f"base is {base} in transformers, or its export."
        )


def choose_mesh(config: ModelConfig, wanted: Mesh | Mapping[str, int] | None = None) -> Mesh:
    devices, dimensions = jax.device_count(), sharded_dimensions(config)
    if isinstance(wanted, Mesh):
        sizes = MeshConfig.parse(dict.fromkeys(NAMES, 1) | dict(wanted.shape), "mesh").resolve(wanted.size, dimensions)
        order = [wanted.axis_names.index(name) for name in ALL_NAMES if name in wanted.axis_names]
        return mesh_from(wanted.devices.transpose(order).reshape(sizes.sizes), sizes.names)
    if wanted:
        return make_mesh(MeshConfig.parse(dict(wanted), "mesh").resolve(devices, dimensions))
    # fsdp would gather every weight for every token, so tensor comes first, as far as one host reaches.
    valid = [m for m in all_meshes(devices) if not m.undivided(dimensions) and m.tensor <= devices_in_node()]
    if jax.default_backend() == "tpu":
        valid = [mesh for mesh in valid if mesh.data % slice_count(jax.devices()) == 0]
    return make_mesh(max(valid, key=lambda mesh: (mesh.tensor * mesh.fsdp, mesh.tensor)))
