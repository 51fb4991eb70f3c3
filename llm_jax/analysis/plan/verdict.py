"""Whether a recipe fits a machine as it stands. `inspect` opens with this, and it is `plan`'s first row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from llm_jax import units
from llm_jax.errors import UserError
from llm_jax.models.build import sharded_dimensions
from llm_jax.ops.recompute import Remat
from llm_jax.sharding.chips import Machine
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training.auto.layouts import fitting_shares, mesh_overrides
from llm_jax.training.auto.step_settings import shares_to_try
from llm_jax.training.estimates.peak_memory import peak_bytes, peak_memory, usable_bytes
from llm_jax.training.estimates.workload import Choice, Share, Workload
from llm_jax.training.recipes.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Verdict:
    """On one device's memory in a training step. `str` gives it in a sentence, and `advice` what to change."""

    hardware: str
    mesh: MeshConfig
    remat: Remat
    microbatches: int
    batch_size: int
    length: int
    memory: Mapping[str, int]  # bytes by part, at the peak
    usable_bytes: int
    fault: str = ""  # why `train` would refuse this mesh, whatever the memory
    advice: str = ""  # empty if it fits

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes and not self.fault

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "hardware": self.hardware,
            "mesh": self.mesh.model_dump(),
            "remat": self.remat,
            "microbatches": self.microbatches,
            "batch_size": self.batch_size,
            "length": self.length,
            "peak_bytes": self.peak_bytes,
            "usable_bytes": self.usable_bytes,
            "memory_bytes": dict(self.memory),
            "fault": self.fault,
            "advice": self.advice,
        }

    def __str__(self) -> str:
        spare = self.usable_bytes - self.peak_bytes
        margin = f"{units.size(spare)} to spare" if spare >= 0 else f"{units.size(-spare)} too much"
        opening = f"{'Fits' if self.fits else 'Does not fit'} on {self.hardware}"
        step = f"step of {self.batch_size:,} × {self.length:,} tokens"
        needs = f"needs {units.size(self.peak_bytes)} a device, activations included"
        room = f"of the {units.size(self.usable_bytes)} that a plan may fill"
        if self.fault:
            return f"{opening}: {self.fault} With whole rows, a {step} {needs}, {room}: {margin}."
        return f"{opening}: a {step} {needs}, {room}: {margin}."


def verdict(recipe: Recipe, machine: Machine) -> Verdict:
    """With the recipe's mesh, and `auto`'s remat and microbatches. A mesh that the model cannot take is a UserError."""
    share, fault = share_as_it_stands(recipe, machine)
    found = Verdict(
        hardware=machine.name,
        mesh=share.choice.mesh,
        remat=share.choice.remat,
        microbatches=share.choice.microbatches,
        batch_size=recipe.batch_size,
        length=recipe.length,
        memory=peak_memory(share),
        usable_bytes=int(usable_bytes(machine.chip)),
        fault=fault,
    )
    return found if found.fits else dataclasses.replace(found, advice=_advice(recipe, machine, found.mesh))


def share_as_it_stands(recipe: Recipe, machine: Machine) -> tuple[Share, str]:
    """A device's share of the step that `train` would compile first, and why `train` would refuse it, if it would."""
    mesh = recipe.mesh.resolve(machine.devices, sharded_dimensions(recipe.model))
    work = Workload.of(recipe, machine.chip)
    if fault := mesh.undivided(recipe.sharded_dimensions):
        remat = recipe.given_step_settings.get("remat", "full")
        return Share(work, Choice.on(mesh, remat, recipe.microbatches)), fault
    if machine.chip.platform == "tpu" and mesh.data % machine.islands:
        fault = f"mesh.data = {mesh.data} is not a multiple of the {machine.islands} slices."
    return shares_to_try(work, mesh, machine)[0], fault


def _advice(recipe: Recipe, machine: Machine, mesh: MeshConfig) -> str:
    """The fastest layout that fits, on the same mesh if there is one; else a machine that would do."""
    try:
        shares = fitting_shares(recipe, machine, {})
    except UserError as nothing_fits:
        return str(nothing_fits)
    on_this_mesh = [share for share in shares if share.choice.mesh == mesh]
    best = (on_this_mesh or shares)[0]
    keys = f"remat={best.choice.remat} microbatches={best.choice.microbatches}"
    if not on_this_mesh:
        keys = " ".join([*mesh_overrides(best.choice.mesh, mesh), keys])
    return f"With {keys} it fits, in {units.size(peak_bytes(best))}."
