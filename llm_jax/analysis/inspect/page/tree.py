"""The tree of leaves, which folds: a card for each matrix, and a line for each vector."""

import json
from collections.abc import Iterator
from typing import Any

from llm_jax import units
from llm_jax.analysis.inspect.leaves import Leaf, as_tree, total_bytes
from llm_jax.analysis.inspect.page.escaping import path_text, text
from llm_jax.analysis.inspect.page.pictures import Painter


def draw(leaves: tuple[Leaf, ...], painter: Painter) -> str:
    return "".join(_subtree(as_tree(leaves), painter, total_bytes(leaves)))


def _subtree(tree: dict[str, Any], painter: Painter, model_bytes: int) -> Iterator[str]:
    for name, node in tree.items():
        if isinstance(node, Leaf):
            yield _module({name: node}, painter)
        elif _is_one_module(node):
            yield _module({f"{name}/{last}": leaf for last, leaf in node.items()}, painter)
        else:
            node_bytes = total_bytes(node)
            yield f"<details open><summary><b>{text(name)}</b><span>{units.size(node_bytes)} a device</span>"
            yield f'<meter value="{node_bytes / max(model_bytes, 1):.4f}"></meter></summary><div>'
            yield from _subtree(node, painter, model_bytes)
            yield "</div></details>"


def _is_one_module(node: dict[str, Any]) -> bool:
    """A kernel with its bias, or a norm's scale and bias."""
    has_only_leaves = all(isinstance(child, Leaf) and "/" not in name for name, child in node.items())
    return has_only_leaves and sum(map(_is_matrix, node.values())) <= 1


def _is_matrix(leaf: Leaf) -> bool:
    stacked = leaf.axes[:1] == ("layers",)
    layer_shape = leaf.shape[1:] if stacked else leaf.shape
    return len(layer_shape) >= 2 and min(leaf.shape) > 0


def _module(leaves: dict[str, Leaf], painter: Painter) -> str:
    kind = "card" if any(map(_is_matrix, leaves.values())) else "lines"
    return f'<div class="{kind}">{"".join(_leaf(name, leaf, painter) for name, leaf in leaves.items())}</div>'


def _leaf(name: str, leaf: Leaf, painter: Painter) -> str:
    """The script fills in what the chosen device holds of it, if it lies on the mesh."""
    layout = json.dumps({"shape": leaf.shape, "cuts": leaf.cuts})
    classes = "leaf" + (" flagged" if leaf.flagged else "") + (" frozen" if leaf.frozen else "")
    attributes = f'class="{classes}" data-path="{text(leaf.path)}" data-layout="{text(layout)}" tabindex="-1"'
    marks = ["<small>frozen</small>" if leaf.frozen else "", "<mark>replicated</mark>" if leaf.flagged else ""]
    title = f"<b>{path_text(name)}</b>{''.join(marks)}"
    held = '<p class="held"></p><p class="holders"></p>' if leaf.mesh else ""
    facts = (
        f'<div class="facts"><p class="shape">{units.shape(leaf.shape)} {leaf.dtype}</p>'
        f'<p class="axes">{_axes_text(leaf)}</p><p class="shard">{_shard_text(leaf)}</p>{held}</div>'
    )
    if _is_matrix(leaf):
        return f"<figure {attributes}><figcaption>{title}</figcaption>{painter.matrix(leaf)}{facts}</figure>"
    return f'<div {attributes}><p class="name">{title}</p>{facts}</div>'


def _shard_text(leaf: Leaf) -> str:
    copies = f", {leaf.copies:,}&nbsp;copies" if leaf.copies > 1 else ""
    return f"shard {units.shape(leaf.shard_shape)} <b>{units.size(leaf.bytes_per_device)}</b>{copies}"


def _axes_text(leaf: Leaf) -> str:
    """Each logical axis, and the mesh axes that cut it."""
    texts = []
    for axis, mesh_axes in zip(leaf.axes, leaf.cuts, strict=False):
        words = text(axis or "·")
        if mesh_axes:
            words += f"→<em>{text('+'.join(mesh_axes))}</em>"
        texts.append(words)
    return " ".join(texts)
