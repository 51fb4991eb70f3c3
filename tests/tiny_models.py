"""Small random models, for the tests of decoding, import and export."""

import contextlib
import functools

import jax
import numpy as np

from llm_jax.inference.language_model import LanguageModel
from llm_jax.interchange.hf_export import export
from llm_jax.models.build import annotated_params, preset
from llm_jax.ops.tuning import tuning
from llm_jax.sharding.axes import place
from llm_jax.sharding.mesh import MeshConfig, make_mesh
from llm_jax.tokenizers.vocabulary import train_tokenizer

SHAPE = {"num_layers": 2, "d_model": 32, "num_heads": 2, "d_ff": 48, "vocab_size": 370, "max_length": 192}
FAMILIES = ("t5", "gpt3", "llama")
TINY = {
    "t5": ("t5-1.1-small", {"head_dim": 8}),
    "gpt3": ("gpt3-small", {"window": 5, "qkv_bias": False}),
    "llama": ("llama2-7b", {"num_heads": 4, "num_kv_heads": 2}),
    "mistral": ("mistral-7b", {"num_heads": 4, "num_kv_heads": 2, "window": 5}),
    "qwen2": ("qwen2-7b", {"num_heads": 4, "num_kv_heads": 2}),
    "qwen3": ("qwen3-0.6b", {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16}),
}


def tiny_config(family, **changes):
    name, fields = TINY[family]
    return preset(name, **SHAPE | fields | changes)


def mesh_of(data=1, fsdp=1, tensor=1):
    return make_mesh(MeshConfig(data=data, fsdp=fsdp, tensor=tensor), jax.devices()[: data * fsdp * tensor])


def abstract_mesh(config, device=None):
    axis_types = (jax.sharding.AxisType.Auto,) * len(config.names)
    return jax.sharding.AbstractMesh(config.sizes, config.names, axis_types, abstract_device=device)


def described(kind):
    """A chip that is not here, by JAX's name for it."""
    return jax.sharding.AbstractDevice(kind, 1, "tpu" if kind.startswith("TPU") else "gpu")


@contextlib.contextmanager
def traced_for(kind):
    """Code that is traced in this context takes that chip's tuned forms, wherever it then runs."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=described(kind))), tuning():
        yield


@functools.cache
def byte_tokenizer(encoder_decoder=False):
    tokenizer = train_tokenizer("bytes", [])
    return tokenizer.for_encoder_decoder() if encoder_decoder else tokenizer


def random_params(config, mesh, seed=0):
    """Large enough that every weight, bias and norm shows in the output."""
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        values = random.normal(path[-1].key == "scale", 0.25, leaf.shape).astype(np.float32)
        if path[0].key in ("embedding", "output"):
            values[config.vocab_size :] = 0
        return jax.device_put(values, leaf.sharding)

    return jax.tree.map_with_path(draw, place(annotated_params(config), mesh))


def tiny_model(config, mesh=None, seed=0):
    mesh = mesh or mesh_of()
    return LanguageModel(config, random_params(config, mesh, seed), byte_tokenizer(config.encoder_decoder), mesh)


def write_folder(config, folder):
    """Exports a random model, and gives its parameters."""
    params = random_params(config, mesh_of())
    export(config, lambda: params, byte_tokenizer(config.encoder_decoder), (), folder)
    return params
