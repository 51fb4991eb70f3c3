"""The choices of mesh, remat and microbatches that fit a machine, for `mesh=auto` and for `plan`."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from llm_jax import terminal, units
from llm_jax.errors import UserError
from llm_jax.models.config import VOCAB_MULTIPLE
from llm_jax.sharding.axes import OPTIONAL
from llm_jax.sharding.chips import Machine, machines
from llm_jax.sharding.memory import machine_under
from llm_jax.sharding.mesh import ALL_NAMES, NAMES, Dimensions, MeshConfig, make_mesh
from llm_jax.training.estimates.peak_memory import peak_bytes, usable_bytes
from llm_jax.training.estimates.step_time import step_seconds
from llm_jax.training.estimates.workload import Share, Workload, shares_on
from llm_jax.training.recipes.recipe import AUTO_KEYS, Recipe
from llm_jax.training.recipes.vocabulary import with_expected_vocabulary

# Up to this length whole rows leave `fsdp` room, which sends less than `sequence` does for the same memory.
LONG_ROW = 8192


def lay_out_here(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """`mesh=auto`: the recipe with the best layout for the devices at hand. `changes` are those already made to it."""
    sized, _ = with_expected_vocabulary(recipe)
    best = fitting_shares(sized, machine_under(make_mesh(MeshConfig(data=-1))), changes)[0]
    keys = f"{best.choice.mesh} remat={best.choice.remat} microbatches={best.choice.microbatches}"
    terminal.note(f"mesh=auto chose {keys}, for an estimated {units.size(peak_bytes(best))} a device.")
    # What is not held stays `auto`, which comes to the same choice, and can leave it if the compiler disagrees.
    held = _held(recipe, changes)
    return recipe.replace(mesh=best.choice.mesh, **{key: held.get(key, "auto") for key in AUTO_KEYS})


def fitting_shares(recipe: Recipe, machine: Machine, changes: dict[str, Any]) -> list[Share]:
    """The fastest first, with what `changes` sets of the choice held."""
    work, held = Workload.of(recipe, machine.chip), _held(recipe, changes)
    shares = _shares(work, machine, held)
    peaks = {share: peak_bytes(share) for share in shares}
    fitting = [share for share in shares if peaks[share] <= usable_bytes(machine.chip)]
    if not fitting:
        raise UserError(f"{_obstacle(work, machine, held, shares)} {_remedy(work, machine, held)}")
    return sorted(fitting, key=lambda share: (sum(step_seconds(share, machine).values()), peaks[share]))


def mesh_overrides(mesh: MeshConfig, written: MeshConfig) -> list[str]:
    """What turns a recipe's `written` mesh into this one. An axis that only the recipe has is set to 1."""
    return [f"mesh.{name}={getattr(mesh, name)}" for name in ALL_NAMES if name in mesh.names or name in written.names]


def _as_override(key: str, value: Any) -> str:
    return f"mesh.{key}={value}" if key in ALL_NAMES else f"{key}={value}"


def _held(recipe: Recipe, changes: dict[str, Any]) -> dict[str, Any]:
    """By the fields of a `Choice`. A mesh size of -1 is left to the planner."""
    given = changes["mesh"] if isinstance(changes.get("mesh"), dict) else {}
    sizes = {name: size for name, size in given.items() if size != -1}
    return sizes | {key: value for key, value in recipe.given_step_settings.items() if key in changes}


def _shares(work: Workload, machine: Machine, held: dict[str, Any]) -> list[Share]:
    """One for each choice that `train` would accept. Short rows are cut by `sequence` only if nothing else fits."""
    may_cut_rows = work.recipe.length > LONG_ROW or "sequence" in work.recipe.mesh.names
    if not may_cut_rows and not _any_fits(work, machine, held, ["expert"]):
        may_cut_rows = _any_fits(work, machine, held, OPTIONAL)
    meshes = _meshes(work, machine, held, OPTIONAL if may_cut_rows else ["expert"])
    return [share for mesh in meshes for share in shares_on(work, mesh, held)]


def _any_fits(work: Workload, machine: Machine, held: dict[str, Any], optional: Collection[str] = OPTIONAL) -> bool:
    room = usable_bytes(machine.chip)
    for mesh in _meshes(work, machine, held, optional):
        for share in shares_on(work, mesh, held):
            if share.weight_bytes + share.optimizer_bytes > room:  # No other choice on this mesh changes those.
                break
            if peak_bytes(share) <= room:
                return True
    return False


def _meshes(work: Workload, machine: Machine, held: dict[str, Any], optional: Collection[str]) -> Iterator[MeshConfig]:
    """Each axis is first tried alone, which rules out most of the thousands of meshes that a large machine has."""
    devices, dimensions = machine.devices, _dimensions(work.recipe)
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]

    def sizes_of(name: str) -> list[int]:
        sizes = divisors if name in NAMES or name in optional else [1]
        allowed = [size for size in sizes if size == held.get(name, size)]
        return [size for size in allowed if not _with_sizes({name: size}).undivided(dimensions)]

    fsdp_sizes = sizes_of("fsdp")
    for expert, sequence, data, tensor in itertools.product(*map(sizes_of, ("expert", "sequence", "data", "tensor"))):
        fsdp, spare_devices = divmod(devices, expert * sequence * data * tensor)
        splits_a_slice = machine.chip.platform == "tpu" and data % machine.islands
        has_more_parts_than_heads = sequence * tensor > work.recipe.model.num_heads and "sequence" not in held
        if spare_devices or fsdp not in fsdp_sizes or splits_a_slice or has_more_parts_than_heads:
            continue
        mesh = MeshConfig(data=data, fsdp=fsdp, expert=expert, sequence=sequence, tensor=tensor)
        if not mesh.undivided(dimensions):
            yield mesh


def _sizes(held: dict[str, Any]) -> dict[str, int]:
    return {name: size for name, size in held.items() if name in ALL_NAMES}


def _with_sizes(sizes: dict[str, int]) -> MeshConfig:
    """And 1 on every other axis."""
    return MeshConfig(**{"fsdp": 1} | sizes)


def _dimensions(recipe: Recipe) -> Dimensions:
    """What a mesh has to divide, whatever the microbatches."""
    dimensions = {name: each for name, each in recipe.sharded_dimensions.items() if each[1] != "batch"}
    dimensions["batch_size"] = (recipe.batch_size, "batch")
    if recipe.fit_vocabulary:  # Its size is only known once the tokenizer is.
        dimensions["the vocabulary"] = (VOCAB_MULTIPLE, "vocab")
    return dimensions


def _obstacle(work: Workload, machine: Machine, held: dict[str, Any], shares: list[Share]) -> str:
    keys = " ".join(_as_override(key, value) for key, value in held.items())
    where = f"{machine.name} with {keys}" if held else machine.name
    if shares:
        least = min(map(peak_bytes, shares))
        return (
            f"Nothing fits on {where}: the leanest layout needs about {units.size(least)} a device, and "
            f"a plan may fill {units.size(usable_bytes(machine.chip))} of the {units.size(machine.chip.memory)}."
        )
    if held.keys() & OPTIONAL and (fault := _undivided(work, machine, held)):
        return f"No mesh suits {where}: {fault}"
    model = work.recipe.model
    has_slices = machine.chip.platform == "tpu" and machine.islands > 1
    slices = f", and data a multiple of {machine.islands}" if has_slices else ""
    experts = f" expert counts as fsdp does, and has to divide model.num_experts = {model.num_experts}."
    return (
        f"No mesh suits {where}: data x fsdp x tensor has to be {machine.devices}{slices}; data x fsdp x microbatches "
        f"has to divide batch_size = {work.recipe.batch_size}, fsdp model.d_model = {model.d_model}, and tensor "
        f"model.num_kv_heads = {model.num_kv_heads} and the other widths.{experts if model.num_experts else ''}"
    )


def _undivided(work: Workload, machine: Machine, held: dict[str, Any]) -> str:
    """What the held sizes do not divide, with the nearest that would do."""
    sizes = _sizes(held)
    fault = _with_sizes(sizes).undivided(_dimensions(work.recipe))
    if not fault and machine.devices % math.prod(sizes.values()):
        fault = f"{math.prod(sizes.values())} does not divide its {machine.devices} devices."

    def distance(mesh: MeshConfig) -> float:
        return sum(abs(math.log(getattr(mesh, name) / size)) for name, size in sizes.items())

    nearest = min(_meshes(work, machine, {}, OPTIONAL), key=distance, default=None)
    if nearest is None or distance(nearest) == 0:
        return fault
    keys = " ".join(_as_override(name, getattr(nearest, name)) for name in sizes)
    return f"{fault} The nearest that suits it is {keys}.".lstrip()


def _remedy(work: Workload, machine: Machine, held: dict[str, Any]) -> str:
    room, remedies = usable_bytes(machine.chip), []
    if held and _any_fits(work, machine, {}):
        remedies.append("Leave those keys to the planner, and it fits.")
    state = sum(each.elements * each.itemsize for each in work.inventories[False].held)
    no_machine_helps = machine.chip.platform == "cpu" or _with_sizes(_sizes(held)).undivided(_dimensions(work.recipe))
    for other in () if no_machine_helps else machines(machine.chip):
        if state <= room * other.devices and _any_fits(work, other, held):
            remedies.append(f"The smallest machine that fits is {other.name}.")
            break
    return " ".join(remedies) or "Change batch_size, lower length, or choose a chip with more memory."
