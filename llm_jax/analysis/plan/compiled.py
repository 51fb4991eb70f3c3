"""What a compiler made of a step, and how the child process that runs it is asked and answers."""

import dataclasses
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Self

import jax

from llm_jax.analysis.plan.collectives import Collective, read_collectives, sent_bytes
from llm_jax.analysis.plan.expert_loops import at_an_even_load
from llm_jax.errors import RunError
from llm_jax.settings.imports import import_modules
from llm_jax.sharding.chips import Machine, find_machine
from llm_jax.training.compilation import peak_bytes
from llm_jax.training.estimates.workload import Choice, Share, Workload
from llm_jax.training.recipes.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Compiled:
    """On one chip."""

    peak_bytes: int  # the arguments, and the block that holds every temporary array
    collectives: list[Collective]
    splash: bool  # whether the step calls the Pallas kernel
    involuntary_rematerializations: int  # times that the partitioner gave up and replicated an array
    traffic: Mapping[str, int]  # bytes sent in a step, by mesh axis. Experts are taken to have an even load.
    hlo: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, output: str, recipe: Recipe, hardware: str, involuntary_rematerializations: int) -> Self:
        """From the output of a child that ends with its `answer`."""
        figures, mesh = json.loads(output.splitlines()[-1]), recipe.mesh.shape
        hlo = figures["hlo"]
        return cls(
            peak_bytes=figures["peak_bytes"],
            collectives=read_collectives(hlo, mesh),
            splash="splash_mha" in hlo,
            involuntary_rematerializations=involuntary_rematerializations,
            traffic=sent_bytes(with_trip_counts(hlo, recipe, hardware), mesh),
            hlo=hlo,
        )


def with_trip_counts(hlo: str, recipe: Recipe, hardware: str) -> str:
    """`hlo` is the step of `recipe`, which leaves nothing to `auto`."""
    choice = Choice.on(recipe.mesh, recipe.remat, recipe.microbatches)
    return at_an_even_load(hlo, Share(Workload.of(recipe, find_machine(hardware).chip), choice))


def write_request(recipe: Recipe, hardware: str) -> str:
    return json.dumps({"recipe": recipe.model_dump(mode="json"), "hardware": hardware})


def read_request() -> tuple[Recipe, Machine]:
    request = json.load(sys.stdin)
    import_modules(request["recipe"]["imports"])
    return Recipe.parse(request["recipe"]), find_machine(request["hardware"])


def answer(compiled: jax.stages.Compiled) -> str:
    return json.dumps({"peak_bytes": peak_bytes(compiled), "hlo": compiled.as_text()})


def failure(compiler: str, child: subprocess.CompletedProcess[str]) -> RunError:
    errors = re.findall(r"^[\w.]+Error: .*", child.stderr, re.MULTILINE)  # Pages of a kernel's code may follow one.
    cause = errors[-1] if errors else child.stderr[-2000:]
    return RunError(f"The {compiler} compiler failed with status {child.returncode}: {cause}")
