"""Which block each layer is, and where its variables lie in the tree."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_jax.layers.block import Block

LAYERS, SPARSE = "layers", "_sparse"


class LayerKind(NamedTuple):
    block: type[Block]
    window: int | None
    # The key under which all the stack's layers of this block keep their variables, along a leading axis:
    # "layers", or "layers_" and the block's name where a stack has several blocks.
    # Where only some layers are sparse, theirs ends in "_sparse".
    group: str
    sparse: bool = False


class Pattern(NamedTuple):
    kinds: tuple[LayerKind, ...]  # taken in turn, again and again
    num_layers: int

    def kind(self, layer: int) -> LayerKind:
        return self.kinds[layer % len(self.kinds)]

    def groups(self) -> dict[str, list[int]]:
        """The layers of each group, in their order along its axis."""
        members: dict[str, list[int]] = {}
        for layer in range(self.num_layers):
            members.setdefault(self.kind(layer).group, []).append(layer)
        return members


def is_stacked(path: Sequence[str]) -> bool:
    """Whether the parameter at `path`, such as ("decoder", "layers", ...), has a leading axis of layers."""
    return len(path) > 2 and (path[1] == LAYERS or path[1].startswith(f"{LAYERS}_"))
