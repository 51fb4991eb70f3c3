"""What a page shows, and what `--json` says that it should."""

import io
import re

import numpy as np
from matplotlib.image import imread

_LEAVES = """leaves => leaves.filter(leaf => leaf.checkVisibility()).map(leaf => [leaf.dataset.path, Object.fromEntries(
    [...leaf.querySelectorAll(".facts p")].map(line => [line.className, line.innerText]))])"""


def shown_leaves(page):
    """By path, the lines of each leaf that can be seen."""
    return dict(page.locator(".leaf").evaluate_all(_LEAVES))


def picture(page, path):
    return page.locator(f'[data-path="{path}"] svg')


def device_field(page):
    return page.get_by_label("Device", exact=True)


def chosen_device(page):
    return int(device_field(page).input_value())


def numbers_in(ranges):
    numbers = []
    for first, last, step in re.findall(r"(\d+)(?:–(\d+))?(?: in steps of (\d+))?", ranges):
        numbers += range(int(first), int(last or first) + 1, int(step or 1))
    return numbers


def slices(report, leaf):
    """Each device's part of a leaf, as Python would index it."""
    parts = []
    for coordinates in np.ndindex(*report["mesh"].values()):
        place = dict(zip(report["mesh"], coordinates, strict=True))
        spans = []
        for entry, side, length in zip(leaf["spec"], leaf["shape"], leaf["shard_shape"], strict=True):
            block = 0
            for axis in [entry] if isinstance(entry, str) else entry or []:
                block = block * report["mesh"][axis] + place[axis]
            spans.append(":" if length == side else f"{block * length}:{(block + 1) * length}")
        parts.append("all of it" if set(spans) == {":"} else f"[{', '.join(spans)}]")
    return parts


def assert_shows_device(page, report, device):
    assert chosen_device(page) == device
    shown = shown_leaves(page)
    assert list(shown) == [leaf["path"] for leaf in report["leaves"]]
    for leaf in report["leaves"]:
        parts, lines = slices(report, leaf), shown[leaf["path"]]
        holders = [other for other, part in enumerate(parts) if part == parts[device]]
        assert lines["held"] == f"device {device}: {parts[device]}"
        assert (numbers_in(lines["holders"]) or [device]) == holders and len(holders) == leaf["copies"]


def pixels(png):
    return imread(io.BytesIO(png))[..., :3]


def contrast(one, other):
    """WCAG's, of colours from 0 to 1."""

    def luminance(colour):
        colour = np.asarray(colour, float)
        linear = np.where(colour <= 0.04045, colour / 12.92, ((colour + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    ratio = luminance(one) / luminance(other)
    return np.maximum(ratio, 1 / ratio)
