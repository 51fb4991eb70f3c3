"""What `inspect` finds: the figures that its text and its page both show."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llm_jax import units
from llm_jax.analysis.inspect.leaves import Leaf, total_bytes
from llm_jax.analysis.plan.verdict import Verdict

LISTED_LEAVES = 5


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Findings:
    name: str
    mesh: Mapping[str, int]
    device_ids: np.ndarray
    parameters: int  # without the vocabulary's padding, where the model is known
    leaves: tuple[Leaf, ...]
    optimizer_leaves: tuple[Leaf, ...] = ()
    costs: Mapping[str, float] = dataclasses.field(default_factory=dict)
    cost_lines: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    verdict: Verdict | None = None  # if a machine is given
    trained_parameters: int | None = None  # if any are frozen. Adapters count here, but not among `parameters`.
    active_parameters: int | None = None  # those that a token meets, if the model has experts

    @property
    def parameters_text(self) -> str:
        parts = [f"{count:,} {kind}" for kind, count in self._parts_of_the_parameters.items()]
        return f"{self.parameters:,} parameters" + (f" ({', '.join(parts)})" if parts else "")

    @property
    def _parts_of_the_parameters(self) -> dict[str, int]:
        counts = {"active": self.active_parameters, "trained": self.trained_parameters}
        return {kind: count for kind, count in counts.items() if count is not None}

    @property
    def trained_leaves(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if not leaf.frozen]

    @property
    def bytes_per_device(self) -> dict[str, int]:
        weights = total_bytes(self.leaves)
        if not self.optimizer_leaves:
            return {"weights": weights}
        gradients = total_bytes(self.trained_leaves)
        return {"weights": weights, "gradients": gradients, "optimizer": total_bytes(self.optimizer_leaves)}

    @property
    def largest_leaves(self) -> list[Leaf]:
        return sorted(self.leaves, key=lambda leaf: -leaf.bytes_per_device)[:LISTED_LEAVES]

    @property
    def replicated_leaves(self) -> list[Leaf]:
        """Those whose shards have several holders, the most wasteful first."""
        replicated = [leaf for leaf in self.leaves if leaf.copies > 1]
        return sorted(replicated, key=lambda leaf: -leaf.wasted_bytes_per_device)

    @property
    def wasted_bytes_per_device(self) -> dict[str, int]:
        weights = sum(leaf.wasted_bytes_per_device for leaf in self.leaves)
        if not self.optimizer_leaves:
            return {"weights": weights}
        gradients = sum(leaf.wasted_bytes_per_device for leaf in self.trained_leaves)
        optimizer = sum(leaf.wasted_bytes_per_device for leaf in self.optimizer_leaves)
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer}

    @property
    def waste_text(self) -> str:
        wasted = self.wasted_bytes_per_device
        text = f"These copies waste {units.size(wasted['weights'])} a device"
        if self.optimizer_leaves:
            text += f", or {units.size(sum(wasted.values()))} with gradients and optimizer"
        return f"{text}."

    @property
    def shares(self) -> dict[str, float]:
        """Of the parameters."""
        counts = dict.fromkeys(("embedding", "attention", "feed-forward", "other"), 0)
        for leaf in self.leaves:
            counts[leaf.part] += math.prod(leaf.shape)
        return {part: count / max(sum(counts.values()), 1) for part, count in counts.items()}

    @property
    def mesh_text(self) -> str:
        count = self.device_ids.size
        devices = f"{count:,} devices" if count > 1 else f"{count} device"
        axes = " ".join(f"{name}={size}" for name, size in self.mesh.items())
        return f"{devices} ({axes})" if axes else devices

    @property
    def warnings(self) -> list[str]:
        flagged = [leaf for leaf in self.leaves if leaf.flagged]
        if not flagged:
            return []
        subject = flagged[0].path + (" is" if len(flagged) == 1 else f" and {len(flagged) - 1} more are")
        remedy = " Move devices from mesh.data to mesh.fsdp to shard them." if self.mesh.get("fsdp") == 1 else ""
        return [f"{subject} large and replicated: {units.size(total_bytes(flagged))} on every device.{remedy}"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.to_dict() if self.verdict else None,
            "largest_leaves": [leaf.path for leaf in self.largest_leaves],
            "replicated_leaves": [leaf.path for leaf in self.replicated_leaves],
            "wasted_bytes_per_device": self.wasted_bytes_per_device,
            "name": self.name,
            "mesh": dict(self.mesh),
            "parameters": self.parameters,
            **{f"{kind}_parameters": count for kind, count in self._parts_of_the_parameters.items()},
            "bytes_per_device": self.bytes_per_device,
            "shares": self.shares,
            "costs": dict(self.costs),
            "notes": [*self.notes, *self.warnings],
            "leaves": [leaf.to_dict() for leaf in self.leaves],
            "optimizer_leaves": [leaf.to_dict() for leaf in self.optimizer_leaves],
        }
