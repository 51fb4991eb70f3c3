"""Compiles the real training step for GPUs that are not at hand.

It runs in a child process, since XLA reads its flags once, and cuDNN's stand-in must not stay in JAX's caches.
"""

import importlib.metadata
import os
import subprocess
import sys

from llm_jax.analysis.plan.compiled import Compiled, answer, failure, read_request, write_request
from llm_jax.analysis.plan.described_gpus import described_mesh, without_cudnn
from llm_jax.errors import UserError
from llm_jax.process import configure_process
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.step import trace_train_step

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # A cached step would not log its warnings again.
    "TF_CPP_MIN_LOG_LEVEL": "1",  # with warnings
}
_PLUGINS = ("jax-cuda13-pjrt", "jax-cuda12-pjrt")


def require_compiler() -> None:
    if not any(list(importlib.metadata.distributions(name=plugin)) for plugin in _PLUGINS):
        raise UserError("--verify needs the GPU compiler, which runs on Linux with no GPU: pip install 'jax[cuda13]'")


def compile_step(recipe: Recipe, hardware: str) -> Compiled:
    command = [sys.executable, "-P", "-m", __name__]
    request, environment = write_request(recipe, hardware), os.environ | _ENVIRONMENT
    child = subprocess.run(command, input=request, env=environment, capture_output=True, text=True)
    if child.returncode:
        raise failure("GPU", child)
    return Compiled.read(child.stdout, recipe, hardware, child.stderr.count("Involuntary full rematerialization"))


if __name__ == "__main__":
    configure_process()  # as `train` does: the scheduler's flag changes the peak
    recipe, machine = read_request()
    with without_cudnn():
        compiled = trace_train_step(recipe, described_mesh(recipe, machine)).lower().compile()
    print(answer(compiled))
