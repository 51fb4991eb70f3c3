"""`plan`: the choices of mesh, remat and microbatches that fit a machine, the fastest first."""

import dataclasses
from pathlib import Path

from llm_jax import storage, terminal, units
from llm_jax.analysis.plan import gpu_compiler, tpu_compiler
from llm_jax.analysis.plan.layout import Layout
from llm_jax.analysis.plan.report import Plan
from llm_jax.analysis.plan.verdict import share_as_it_stands, verdict
from llm_jax.analysis.subject import Source, find_subject
from llm_jax.arguments import as_path
from llm_jax.errors import RunError, UserError
from llm_jax.settings.overrides import parse_overrides
from llm_jax.sharding.chips import find_machine
from llm_jax.sharding.memory import SMALLER_STEP
from llm_jax.training.auto.layouts import fitting_shares
from llm_jax.training.recipes.recipe import AUTO_KEYS

_CHOSEN_KEYS = ("mesh", *AUTO_KEYS)
_COMPILERS = {"tpu": tpu_compiler, "gpu": gpu_compiler}


def plan(
    source: Source, *overrides: str, hardware: str | Path, verify: bool = False, hlo: str | Path | None = None
) -> Plan:
    """For a preset, a recipe or a model on a machine such as h100-8. A given mesh, remat or microbatches is held.

    `verify` has the chip's compiler compile the best layout's training step, which can take minutes. `hlo` does so too,
    and writes the compiled program to that file.
    """
    machine, changes = find_machine(hardware), parse_overrides(overrides)
    hlo_file = None if hlo is None else _hlo_file(hlo)
    if verify or hlo_file:
        _COMPILERS[machine.chip.platform].require_compiler()
    subject = find_subject(source, changes, machine)
    given = tuple(override for override in overrides if not parse_overrides([override]).keys() & _CHOSEN_KEYS)
    shares = fitting_shares(subject.recipe, machine, changes)
    layouts = tuple(Layout.of(share, machine, given, subject.unsuited_mesh) for share in shares)
    found = Plan(subject.name, subject.recipe, machine, layouts, subject.notes)
    found = _with_recipe_as_written(found, subject.auto_mesh)
    return _verified(found, hlo_file) if verify or hlo_file else found


def _with_recipe_as_written(found: Plan, auto_mesh: bool) -> Plan:
    best, machine = found.layouts[0], found.machine
    recipe = best.apply(found.recipe) if auto_mesh else found.recipe
    try:
        share, _ = share_as_it_stands(recipe, machine)
    except UserError as error:
        return dataclasses.replace(found, notes=(*found.notes, f"As written, it does not run here: {error}"))
    as_written = Layout.of(share, machine, best.given, best.written)
    return dataclasses.replace(found, as_written=as_written, verdict=verdict(recipe, machine))


def _verified(found: Plan, hlo_file: storage.AnyPath | None) -> Plan:
    (best, *others), chip = found.layouts, found.machine.chip
    terminal.note(f"Compiling {' '.join(best.overrides)} for {found.machine.name}. This can take a few minutes.")
    compiled = _COMPILERS[chip.platform].compile_step(best.apply(found.recipe), found.machine.name)
    if hlo_file:
        try:
            hlo_file.write_text(compiled.hlo, encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {hlo_file} ({error.strerror}). Give --hlo another path.") from None
        terminal.note(f"Wrote {hlo_file}.")
    if chip.platform == "gpu" and compiled.peak_bytes > chip.memory:  # A TPU's compiler refuses that itself.
        raise RunError(
            f"The compiled step needs {units.size(compiled.peak_bytes)} a GPU, not the estimated "
            f"{units.size(best.peak_bytes)}, and each has {units.size(chip.memory)}. {SMALLER_STEP}"
        )
    return dataclasses.replace(found, layouts=(dataclasses.replace(best, compiled=compiled), *others))


def _hlo_file(name: str | Path) -> storage.AnyPath:
    """Checked ahead of the minutes of compiling."""
    file = storage.path(as_path("hlo", name))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.require_writable(file.parent)
        if file.is_dir():
            raise UserError(f"{file} is a folder. Give --hlo a file, such as step.hlo.")
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as earlier:
                if not earlier.read(64).startswith(b"HloModule"):
                    raise UserError(f"--hlo would replace {file}, which is no compiled program. Name another file.")
    except OSError as error:
        raise UserError(f"Cannot write {file} ({error.strerror}). Give --hlo another path.") from None
    return file
