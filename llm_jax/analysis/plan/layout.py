"""One choice of mesh, remat and microbatches, with its estimates."""

import dataclasses
from collections.abc import Mapping
from typing import Self

from llm_jax.analysis.plan.compiled import Compiled
from llm_jax.ops.attention import Kernel
from llm_jax.ops.recompute import Remat
from llm_jax.sharding.chips import Machine
from llm_jax.sharding.mesh import MeshConfig
from llm_jax.training.auto.layouts import mesh_overrides
from llm_jax.training.estimates.peak_memory import peak_memory
from llm_jax.training.estimates.step_time import step_seconds
from llm_jax.training.estimates.traffic import traffic_bytes
from llm_jax.training.estimates.workload import Share
from llm_jax.training.recipes.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Layout:
    """Estimates for one device and one step."""

    mesh: MeshConfig
    remat: Remat
    microbatches: int
    memory: Mapping[str, int]  # bytes by part, at the peak
    traffic: Mapping[str, int]  # bytes sent, by mesh axis
    seconds: Mapping[str, float]  # by what they are spent on
    compiled: Compiled | None = None
    given: tuple[str, ...] = ()  # the user's other overrides, which `train` needs too
    attention: Mapping[str, Kernel] = dataclasses.field(default_factory=dict)  # the kernel of each kind
    warnings: tuple[str, ...] = ()
    written: MeshConfig = dataclasses.field(default_factory=MeshConfig)  # the recipe's mesh, which this replaces

    @classmethod
    def of(cls, share: Share, machine: Machine, given: tuple[str, ...] = (), written: MeshConfig | None = None) -> Self:
        choice = share.choice
        return cls(
            mesh=choice.mesh,
            remat=choice.remat,
            microbatches=choice.microbatches,
            memory=peak_memory(share),
            traffic=traffic_bytes(share),
            seconds=step_seconds(share, machine),
            given=given,
            attention=share.work.kernels,
            warnings=_warnings(choice.tensor, machine),
            written=written or share.work.recipe.mesh,
        )

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def limit(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def overrides(self) -> list[str]:
        """For `train`."""
        mesh = mesh_overrides(self.mesh, self.written)
        return [*self.given, *mesh, f"remat={self.remat}", f"microbatches={self.microbatches}"]

    def apply(self, recipe: Recipe) -> Recipe:
        return recipe.replace(mesh=self.mesh, remat=self.remat, microbatches=self.microbatches)


def _warnings(tensor: int, machine: Machine) -> tuple[str, ...]:
    if machine.chip.platform != "gpu" or machine.chips % tensor == 0 or machine.islands == 1:
        return ()
    return (
        f"mesh.tensor={tensor} crosses nodes of {machine.chips} GPUs, so each layer's activations cross the network. "
        f"Prefer a divisor of {machine.chips}.",
    )
