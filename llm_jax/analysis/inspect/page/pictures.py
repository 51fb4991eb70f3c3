"""Pictures of which device holds which block of a matrix.

A block's hue tells its place along one mesh axis and its shade along the others, as in the map of the devices.
"""

import json
import math

import numpy as np

from llm_jax.analysis.inspect.findings import Findings
from llm_jax.analysis.inspect.leaves import Leaf
from llm_jax.analysis.inspect.page.escaping import text

_MOST_STRIPES = 32  # along a side; more blocks are drawn as one run of colour
_OVERLAP = 0.25  # of those stripes, in pixels, or rounding would leave seams that look like cuts
_LABEL_WIDTH, _LABEL_HEIGHT = 6, 12  # the room that one digit needs
_WIDTH, _HEIGHT = 216, 104

Names = tuple[str, ...]  # the mesh axes that cut a side


class Painter:
    """Draws grids whose rows and columns are cut by mesh axes."""

    def __init__(self, report: Findings) -> None:
        self._mesh = dict(report.mesh)
        self._ids = report.device_ids
        cutting = {name for leaf in report.leaves for names in leaf.cuts for name in names}
        sharding_axes = [name for name in self._mesh if name in cutting]
        self._hue_axis = sharding_axes[-1] if sharding_axes else None
        self._shade_axes = tuple(sharding_axes[:-1])

    def device_map(self) -> str:
        names = [name for name, size in self._mesh.items() if size > 1]
        rows, columns = tuple(names[:-1]), tuple(names[-1:])
        height = min(28 * self._count(rows), 144)
        sides = [f"{text('+'.join(side))} {arrow}" for side, arrow in ((rows, "↓"), (columns, "→")) if side]
        if sides:
            legend = f"{' '.join(sides)}<br>Click a block in any picture to choose its device."
        else:
            legend = "One device holds everything."
        return f'{self._grid("The devices", (_WIDTH, height), rows, columns)}<p class="note">{legend}</p>'

    def matrix(self, leaf: Leaf) -> str:
        """The last two sides, not to scale, since one may be 64 times the other. Experts lie one below another."""
        stretch = 1.5 * (leaf.shape[-1] / leaf.shape[-2]) ** (1 / 6)
        width = round(np.clip(_HEIGHT * stretch, 0.6 * _WIDTH, _WIDTH))
        rows = tuple(name for names in leaf.cuts[:-1] for name in names)
        return self._grid(leaf.path, (width, _HEIGHT), rows, leaf.cuts[-1])

    def _count(self, names: Names) -> int:
        return math.prod(self._mesh[name] for name in names)

    def _grid(self, name: str, size: tuple[int, int], rows: Names, columns: Names) -> str:
        down, height, row_gap = self._stripes(rows, size[1])
        across, width, column_gap = self._stripes(columns, size[0])
        one_device_a_block = self._count(rows + columns) == self._ids.size
        digits = len(str(self._ids.max()))
        label_fits = height >= _LABEL_HEIGHT and width >= 4 + _LABEL_WIDTH * digits
        shapes = []
        for row, column in np.ndindex(down, across):
            place = self._place(rows, row, down) | self._place(columns, column, across)
            x, y = column * width, row * height
            box = f'x="{x:.4g}" y="{y:.4g}" width="{width - column_gap:.4g}" height="{height - row_gap:.4g}"'
            shapes.append(f'<rect {box} fill="{self._colour(place)}"/>')
            if one_device_a_block and label_fits:
                device = self._ids[tuple(place.get(name, 0) for name in self._mesh)]
                shapes.append(f'<text x="{x + width / 2:.4g}" y="{y + height / 2:.4g}">{device}</text>')
        label = f"{name}: {self._count(rows)} by {self._count(columns)} blocks. The arrow keys choose one."
        return (
            f'<div class="picture" data-sides="{text(json.dumps([rows, columns]))}">'
            f'<svg width="{size[0]}" height="{size[1]}" viewBox="0 0 {size[0]} {size[1]}" '
            f'tabindex="0" role="application" aria-label="{text(label)}">{"".join(shapes)}'
            '<rect class="pointed"/><rect class="halo"/><rect class="chosen"/></svg></div>'
        )

    def _stripes(self, names: Names, pixels: int) -> tuple[int, float, float]:
        """How many a side has, how wide each is, and the gap after it. A gap is drawn only where there is a cut."""
        blocks = self._count(names)
        stripes = min(blocks, _MOST_STRIPES)
        width = pixels / stripes
        if blocks > _MOST_STRIPES:
            return stripes, width, -_OVERLAP
        return stripes, width, 1 if blocks > 1 else 0

    def _place(self, names: Names, stripe: int, stripes: int) -> dict[str, int]:
        """The coordinates, along these mesh axes, of the first block in a stripe."""
        if not names:
            return {}
        block = stripe * self._count(names) // stripes
        coordinates = np.unravel_index(block, [self._mesh[name] for name in names])
        return dict(zip(names, map(int, coordinates), strict=True))

    def _colour(self, place: dict[str, int]) -> str:
        """Grey where the axis of hues does not cut."""
        lightness, chroma, hue = 0.8, 0.0, 250.0
        if place.keys() & self._shade_axes:
            coordinates = [place.get(name, 0) for name in self._shade_axes]
            shade = np.ravel_multi_index(coordinates, [self._mesh[name] for name in self._shade_axes])
            lightness = 0.92 - 0.26 * (int(shade) / self._count(self._shade_axes))
        if self._hue_axis in place:
            chroma = 0.1
            hue += 360 * (place[self._hue_axis] / self._mesh[self._hue_axis])
        return f"oklch({lightness:.2f} {chroma:g} {hue:.0f})"
