"""A very small LoRA run."""

import jax
import numpy as np
from flax import traverse_util

import llm_jax
from tests.faults.runs import CORPUS
from tests.tiny_models import mesh_of, tiny_config, write_folder

RECIPE = """\
init_from: base
model: {dropout: 0.1}
lora: {rank: 2, alpha: 6}
data: {train: corpus.txt}
optimizer: {name: adamw, learning_rate: 1e-2, schedule: constant}
steps: 4
batch_size: 8
length: 16
mesh: {data: -1}
run_dir: run
checkpoint: {every: 2}
eval: {batches: 1}
log: {every: 1}
"""
BASE = tiny_config("llama", num_layers=1)


def set_up(folder):
    (folder / "recipe.yaml").write_text(RECIPE)
    (folder / "corpus.txt").write_text(CORPUS)
    write_folder(BASE, folder / "base")


def flat(params):
    return {
        path: np.asarray(leaf) for path, leaf in traverse_util.flatten_dict(jax.device_get(params), sep="/").items()
    }


def weights(model):
    return flat(llm_jax.load(model, mesh_of()).params)


def assert_same(ours, theirs, atol=0):
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], atol=atol, rtol=0, err_msg=path)
