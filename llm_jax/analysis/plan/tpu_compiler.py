"""Compiles the real training step for a TPU slice that is not at hand.

The compiler runs in a child process, since libtpu reads its settings once, from the environment.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
from jax._src import cloud_tpu_init
from jax.experimental import topologies

from llm_jax.analysis.plan.compiled import Compiled, answer, failure, read_request, write_request
from llm_jax.errors import RunError, UserError
from llm_jax.sharding.chips import Machine, chip_of
from llm_jax.sharding.mesh import make_mesh
from llm_jax.training.recipes.recipe import Recipe
from llm_jax.training.step import trace_train_step

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # A cached step would not log its warnings again.
    # With these four, libtpu asks no cloud metadata server. The topology, not this type, decides what is compiled.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
}


def require_compiler() -> None:
    if not importlib.util.find_spec("libtpu"):
        raise UserError("--verify needs the TPU compiler, which runs on Linux with no TPU: pip install 'jax[tpu]'")


def compile_step(recipe: Recipe, hardware: str) -> Compiled:
    output, rematerializations = run_with_libtpu(["-m", __name__], write_request(recipe, hardware))
    return Compiled.read(output, recipe, hardware, rematerializations)


def run_with_libtpu(arguments: list[str], given: str = "") -> tuple[str, int]:
    """A Python child's output, and how many involuntary rematerializations the compiler logged in it."""
    with tempfile.TemporaryDirectory() as logs:
        environment = os.environ | _ENVIRONMENT | {"TPU_LOG_DIR": logs}
        command = [sys.executable, "-P", *arguments]
        child = subprocess.run(command, input=given, env=environment, capture_output=True, text=True)
        log = "".join(file.read_text(errors="replace") for file in Path(logs).glob("*.INFO.*"))
    if not child.returncode:
        return child.stdout, log.count("Involuntary full rematerialization")
    if "libtpu_lockfile" in child.stderr or "already in use" in child.stderr:
        raise RunError("Another process is using libtpu, which allows only one. Verify when it has ended.")
    if refusal := re.search(r"RESOURCE_EXHAUSTED: (.*)", child.stderr):
        raise RunError(f"The TPU compiler refused the layout: {refusal[1]} Raise microbatches, or set remat=full.")
    raise failure("TPU", child)


def _compile_here(recipe: Recipe, machine: Machine) -> jax.stages.Compiled:
    # Otherwise JAX takes libtpu to be the newest, and may write Pallas kernels in a format that it cannot read.
    # JAX_FORCE_TPU_INIT would set this too, but also turns on libtpu's telemetry.
    cloud_tpu_init.running_in_cloud_tpu_vm = True
    # A chip with two cores is one device, as on a real slice.
    cores = {"chip_config_name": "megacore"} if machine.chip.cores == 2 else {}
    listed = chip_of(machine.chip.device_kind) or machine.chip  # One from a file has the file's name.
    name = f"{listed.name}:{'x'.join(map(str, machine.torus))}"
    topology = topologies.get_topology_desc(name, "tpu", num_slices=machine.islands, **cores)
    mesh = make_mesh(recipe.mesh, topology.devices)
    return trace_train_step(recipe, mesh).lower().compile()


if __name__ == "__main__":
    print(answer(_compile_here(*read_request())))
