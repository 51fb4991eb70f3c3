"""What `plan` finds, as figures and as text for a terminal."""

import dataclasses
import functools
import shlex
from typing import Any

from llm_jax import units
from llm_jax.analysis.plan.collectives import summarise
from llm_jax.analysis.plan.compiled import Compiled
from llm_jax.analysis.plan.layout import Layout
from llm_jax.analysis.plan.verdict import Verdict
from llm_jax.models.build import active_parameter_count, describe_parameters, parameter_count
from llm_jax.sharding.chips import Machine
from llm_jax.sharding.mesh import ALL_NAMES, MeshConfig
from llm_jax.terminal import printable
from llm_jax.training.estimates.frozen import training_flops
from llm_jax.training.estimates.peak_memory import usable_bytes
from llm_jax.training.recipes.recipe import Recipe

SHOWN = 8  # layouts, in the terminal
_SPENT_ON = {
    "compute": "products",
    "attention": "attention",
    "memory": "other kernels",
    "data": "summing gradients (data)",
    "fsdp": "moving weights (fsdp)",
    "expert": "moving tokens and weights (expert)",
    "sequence": "moving heads and weights (sequence)",
    "tensor": "moving activations (tensor)",
}
_SETTINGS = ("remat", "microbatches", "attention")
_FIGURES = ("memory", "fits", "step", "tokens/s", "chip-hours", "MFU", "limited by")
_FLUSH_LEFT = ("", "remat", "attention", "fits", "limited by")


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Print it, or read `layouts`, the fastest first. `to_dict` has the figures."""

    name: str
    recipe: Recipe
    machine: Machine
    layouts: tuple[Layout, ...]
    notes: tuple[str, ...] = ()
    # The recipe as `train` would run it, and whether that fits. There is neither if the machine cannot take its mesh.
    as_written: Layout | None = None
    verdict: Verdict | None = None

    def to_dict(self) -> dict[str, Any]:
        active = active_parameter_count(self.recipe.model)
        return {
            "name": self.name,
            "parameters": parameter_count(self.recipe.model),
            **({"active_parameters": active} if active else {}),
            "hardware": self.machine.name,
            "devices": self.machine.devices,
            "device_bytes": int(self.machine.chip.memory),
            "usable_bytes": int(usable_bytes(self.machine.chip)),
            "notes": list(self.notes),
            "verdict": self.verdict.to_dict() if self.verdict else None,
            "as_written": self._layout_dict(self.as_written) if self.as_written else None,
            "layouts": [self._layout_dict(layout) for layout in self.layouts],
        }

    def _layout_dict(self, layout: Layout) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "mesh": layout.mesh.shape,
            "remat": layout.remat,
            "microbatches": layout.microbatches,
            "attention": dict(layout.attention),
            "fits": self._fits(layout),
            "peak_bytes": layout.peak_bytes,
            "memory_bytes": dict(layout.memory),
            "traffic_bytes": dict(layout.traffic),
            "step_seconds": layout.step_seconds,
            "seconds": dict(layout.seconds),
            "limit": layout.limit,
            "mfu": self._mfu(layout),
            "tokens_per_second": self._tokens_per_second(layout),
            "days": layout.step_seconds * self.recipe.steps / 86_400,
            "chip_hours": self._chip_hours(layout),
            "overrides": layout.overrides,
            "warnings": list(layout.warnings),
        }
        if self.layouts[0].compiled:
            figures["compiled_peak_bytes"] = layout.compiled.peak_bytes if layout.compiled else None
        if layout.compiled:
            figures["compiled_traffic_bytes"] = dict(layout.compiled.traffic)
            figures["collectives"] = summarise(layout.compiled.collectives)
            figures["involuntary_rematerializations"] = layout.compiled.involuntary_rematerializations
        return figures

    def _fits(self, layout: Layout) -> bool:
        return self.verdict.fits if self.verdict and layout is self.as_written else True

    @functools.cached_property
    def _step_flops(self) -> int:
        return self.recipe.batch_size * training_flops(self.recipe)

    def _mfu(self, layout: Layout) -> float:
        return self._step_flops / (layout.step_seconds * self.machine.devices * self.machine.chip.flops)

    def _tokens_per_second(self, layout: Layout) -> float:
        return self.recipe.batch_size * self.recipe.length / layout.step_seconds

    def _chip_hours(self, layout: Layout) -> float:
        return layout.step_seconds * self.recipe.steps * self.machine.devices / 3600

    def __repr__(self) -> str:
        recipe, machine = self.recipe, self.machine
        title = (
            f"{self.name} on {machine.name} ({machine.devices:,} × {units.size(machine.chip.memory)}, of which a plan "
            f"may fill {units.size(usable_bytes(machine.chip))}): "
            f"{recipe.steps:,} steps of {recipe.batch_size:,} × {recipe.length:,} tokens\n"
            f"Layouts that fit: {len(self.layouts):,}. All their figures are estimates. Memory is one device's."
        )
        best, *others = self._shown()
        labelled = [("as written", self.as_written)] if self.as_written else []
        labelled += [("fastest", best), *(("", layout) for layout in others)]
        table = self._table(labelled)
        warnings = dict.fromkeys(f"! {warning}" for _, layout in labelled for warning in layout.warnings)
        if self.verdict and not self.verdict.fits:
            warnings[f"! As written: {self.verdict} {self.verdict.advice}"] = None
        parts = [
            title,
            "\n".join([table, *warnings]),
            f"The fastest in detail:\n{self._details()}",
            self._describe_compiled(best.compiled) if best.compiled else "",
            "\n".join(self.notes),
        ]
        return printable("\n\n".join(filter(None, parts)))

    def _details(self) -> str:
        best = self.layouts[0]
        memory = [f"{part.replace('_', ' ')} {units.size(size)}" for part, size in best.memory.items() if size]
        traffic = [f"{axis} {units.size(size)}" for axis, size in best.traffic.items() if size]
        time_shares = {part: seconds / best.step_seconds for part, seconds in best.seconds.items() if seconds}
        duration = units.duration(best.step_seconds * self.recipe.steps)
        rates = "sustained rates" if self.machine.chip.platform == "gpu" else "peak rates; expect longer"
        rows = [
            ("memory", " + ".join(memory)),
            ("traffic", ", ".join(traffic) or "none"),
            ("attention", ", ".join(f"{kernel} ({kind})" for kind, kernel in best.attention.items())),
            ("time", ", ".join(f"{_SPENT_ON[part]} {share:.0%}" for part, share in time_shares.items())),
            ("to finish", f"{duration}, or {units.figure(self._chip_hours(best))} chip-hours, at the chips' {rates}"),
            ("overrides", shlex.join(best.overrides)),
        ]
        if self.recipe.model.num_experts:
            rows.insert(0, ("parameters", describe_parameters(self.recipe.model)))
        return units.columns(rows)

    def _shown(self) -> list[Layout]:
        """The fastest of each mesh, so that near copies of the first do not fill the table; else the fastest."""
        fastest_by_mesh: dict[MeshConfig, Layout] = {}
        for layout in self.layouts:
            fastest_by_mesh.setdefault(layout.mesh, layout)
        shown = fastest_by_mesh.values() if len(fastest_by_mesh) > 1 else self.layouts
        return list(shown)[:SHOWN]

    def _table(self, labelled: list[tuple[str, Layout]]) -> str:
        axes = [name for name in ALL_NAMES if any(name in layout.mesh.names for _, layout in labelled)]
        header = ("", *axes, *_SETTINGS, *_FIGURES)
        right = tuple(column for column, title in enumerate(header) if title not in _FLUSH_LEFT)
        return units.columns([header, *(self._row(label, layout, axes) for label, layout in labelled)], right=right)

    def _row(self, label: str, layout: Layout, axes: list[str]) -> tuple[str, ...]:
        return (
            label,
            *(str(getattr(layout.mesh, name)) for name in axes),
            layout.remat,
            str(layout.microbatches),
            "+".join(dict.fromkeys(layout.attention.values())),
            units.size(layout.peak_bytes),
            "yes" if self._fits(layout) else "no",
            units.duration(layout.step_seconds),
            units.number(self._tokens_per_second(layout)),
            units.figure(self._chip_hours(layout)),
            f"{self._mfu(layout):.0%}",
            _SPENT_ON[layout.limit],
        )

    def _describe_compiled(self, compiled: Compiled) -> str:
        best, chip = self.layouts[0], self.machine.chip
        rows = [
            (
                each["kind"],
                "+".join(each["axes"]),
                str(each["count"]),
                each["largest"],
                units.size(each["largest_bytes"]),
            )
            for each in summarise(compiled.collectives)
        ]
        lines = [
            f"The {chip.platform.upper()} compiler accepts it, with a peak of {units.size(compiled.peak_bytes)} "
            f"a chip. The estimate is off by {best.peak_bytes / compiled.peak_bytes - 1:+.1%}.",
        ]
        if "cudnn" in best.attention.values():
            lines.append("cuDNN compiles only on a GPU. A stand-in took its place, so its workspace is not counted.")
        if rows:
            lines.append(units.columns([("collective", "along", "arrays", "the largest", ""), *rows], right=(2, 4)))
        count = compiled.involuntary_rematerializations
        if count:
            lines.append(f"! It replicated {count} arrays that it could not reshard (involuntary rematerialization).")
        return "\n".join(lines)
