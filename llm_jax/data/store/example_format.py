"""An example as three stored parts: its input, its target, and notes, which most have none of. See docs/formats.md."""

import array
import itertools
from collections.abc import Sequence

import numpy as np

from llm_jax.data.readers.task_kind import EncodedExample

PARTS = 3
_NOTE = "<u4"  # Where the ids have 16 bits, a note takes the room of two.


def to_parts(examples: Sequence[EncodedExample], dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """All the parts end to end, and their sizes as [examples, PARTS]."""
    values = array.array("I")
    sizes = []
    for example in examples:
        notes = _notes(example, dtype)
        values.extend(example.input)
        values.extend(example.target)
        values.extend(notes)
        sizes.append((len(example.input), len(example.target), len(notes)))
    return np.asarray(values, dtype), np.array(sizes, np.int64).reshape(-1, PARTS)


def _notes(example: EncodedExample, dtype: str) -> list[int]:
    switches: list[int] = []  # the places in the target at which learning stops or starts again
    if example.learned is not None:
        switches = np.flatnonzero(np.diff(np.array(example.learned, bool), prepend=True)).tolist()
    if not (example.continues or example.marks or switches):
        return []
    notes = [example.continues, len(example.marks), *example.marks, *switches]
    return np.array(notes, _NOTE).view(dtype).tolist()


def read_notes(stored: np.ndarray, target_size: int) -> tuple[list[bool] | None, tuple[int, ...], bool]:
    """An example's `learned`, `marks` and `continues`."""
    if not len(stored):
        return None, (), False
    continues, mark_count, *rest = stored.view(_NOTE).tolist()
    marks, switches = rest[:mark_count], rest[mark_count:]
    learned: list[bool] = []
    for number, (start, stop) in enumerate(itertools.pairwise([0, *switches, target_size])):
        learned += [number % 2 == 0] * (stop - start)
    return learned if switches else None, tuple(marks), bool(continues)


def digested_form(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each example's parts after the sizes of its two sides. Runs have stored its SHA-256, so this cannot change."""
    totals = sizes.sum(axis=1)
    starts = np.cumsum(totals) - totals
    return np.insert(values.astype("<u4"), np.repeat(starts, 2), sizes[:, :2].ravel())
