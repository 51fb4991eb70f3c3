"""The findings of `inspect`, as text for a terminal and as a page."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from llm_jax import units
from llm_jax.analysis.inspect.findings import LISTED_LEAVES, Findings
from llm_jax.analysis.inspect.leaves import Leaf, as_tree, total_bytes
from llm_jax.analysis.inspect.page import document
from llm_jax.analysis.plan.verdict import Verdict
from llm_jax.terminal import printable


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Inspection(Findings):
    """Print it, or let a notebook show it. `to_dict` has the figures, and `to_html` one self-contained page."""

    def to_html(self) -> str:
        return document.document(self)

    def _repr_html_(self) -> str:
        return document.fragment(self)

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        """Treescope shows `_repr_html_` too, but folded away."""
        from treescope import rendering_parts as parts

        return parts.embedded_iframe(self.to_html(), parts.text(str(self)), virtual_width=140, virtual_height=60)

    def __repr__(self) -> str:
        header = ("", "shape", "type", "logical axes", "partition spec", "shard", "a device", "")
        tree = units.columns([header, *_rows(as_tree(self.leaves), None)], right=(6,))
        memory = self.bytes_per_device
        memory_text = " + ".join(f"{part} {units.size(count)}" for part, count in memory.items())
        if len(memory) > 1:
            memory_text += f" = {units.size(sum(memory.values()))}"
        summary = [
            ("a device", memory_text),
            ("shares", ", ".join(f"{part} {share:.1%}" for part, share in self.shares.items() if share)),
            *self.cost_lines,
        ]
        remarks = "\n".join([*self.notes, *(f"! {warning}" for warning in self.warnings)])
        title = f"{self.name}: {self.parameters_text} on {self.mesh_text}"
        opening = [title]
        if self.verdict:
            opening = [_verdict(self.verdict), title, _largest(self), _replicated(self)]
        return printable("\n\n".join(filter(None, [*opening, tree, units.columns(summary), remarks])))


def _verdict(verdict: Verdict) -> str:
    sizes = [f"{part} {units.size(count)}" for part, count in verdict.memory.items() if count]
    parts = " + ".join(sizes).replace("_", " ")
    peak = f"At the peak, with remat={verdict.remat} microbatches={verdict.microbatches}: {parts}"
    return "\n".join(filter(None, [str(verdict), verdict.advice, peak]))


def _largest(report: Findings) -> str:
    weights = report.bytes_per_device["weights"]
    rows = [("largest", "a device", "of the weights")]
    for leaf in report.largest_leaves:
        rows.append((leaf.path, units.size(leaf.bytes_per_device), f"{leaf.bytes_per_device / weights:.0%}"))
    return units.columns(rows, right=(1, 2))


def _replicated(report: Findings) -> str:
    if not report.replicated_leaves:
        return "No leaf has copies."
    rows = [("replicated", "copies", "wasted a device")]
    for leaf in report.replicated_leaves[:LISTED_LEAVES]:
        rows.append((leaf.path, f"{leaf.copies:,}", units.size(leaf.wasted_bytes_per_device)))
    if others := report.replicated_leaves[LISTED_LEAVES:]:
        rows.append((f"and {len(others)} more", "", units.size(sum(leaf.wasted_bytes_per_device for leaf in others))))
    return f"{units.columns(rows, right=(1, 2))}\n{report.waste_text}"


def _marks(leaf: Leaf) -> str:
    marks = ["frozen" if leaf.frozen else "", "! replicated" if leaf.flagged else ""]
    return " ".join(filter(None, marks))


def _rows(tree: dict[str, Any], indent: str | None) -> Iterator[tuple[str, ...]]:
    """`indent` is None at the top, whose names hang on no lines."""
    for number, (name, node) in enumerate(tree.items(), 1):
        if indent is None:
            label, child_indent = name, ""
        elif number == len(tree):
            label, child_indent = f"{indent}└ {name}", f"{indent}  "
        else:
            label, child_indent = f"{indent}├ {name}", f"{indent}│ "
        if isinstance(node, Leaf):
            yield (
                label,
                units.shape(node.shape),
                node.dtype,
                node.axes_text,
                node.spec_text,
                units.shape(node.shard_shape),
                units.size(node.bytes_per_device),
                _marks(node),
            )
        else:
            yield label, "", "", "", "", "", units.size(total_bytes(node)), ""
            yield from _rows(node, child_indent)
