"""Rows from two text files whose lines are aligned: one holds the inputs, and the other the targets."""

import re
from collections.abc import Iterator, Sequence

from llm_jax.data.readers import compression, layout_warnings, text_files
from llm_jax.data.readers.corpus import FoundFiles
from llm_jax.data.readers.row import Row
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath


def read_aligned_rows(paths: Sequence[AnyPath], columns: Sequence[str], version: int) -> Iterator[Row]:
    """`columns` are the task's two fields, the input's first."""
    paths = _inputs_first(paths, columns, version)
    counts = [_count_lines(path, version) for path in paths]
    if counts[0] != counts[1]:
        raise UserError(
            f"{paths[0]} has {counts[0]:,} lines, but {paths[1]} has {counts[1]:,}. "
            "Each line of one should go with the same line of the other."
        )
    line_pairs = zip(_lines(paths[0], version), _lines(paths[1], version), strict=False)
    for number, lines in enumerate(line_pairs, 1):
        cells = [line.strip() for line in lines]  # As with any cell that is not quoted.
        if any(cells):
            yield Row(dict(zip(columns, cells, strict=True)), paths[0], number)


def _inputs_first(paths: Sequence[AnyPath], columns: Sequence[str], version: int) -> Sequence[AnyPath]:
    fields = [column.split(".")[-1] for column in columns]
    endings = [compression.plain_name(path.name).split(".")[-1] for path in paths]
    if endings == fields:
        return paths
    if endings[::-1] == fields:
        return paths[::-1]  # `a.*` lists a.de before a.en.
    is_the_users_order = not (isinstance(paths, FoundFiles) and paths.in_order_of_names)
    if is_the_users_order:
        return paths
    if _are_named_after(paths, fields):
        return paths
    if _are_named_after(paths[::-1], fields) and version > 1:
        return paths[::-1]
    layout_warnings.warn(
        f"Took {paths[0]} as the inputs and {paths[1]} as the targets, by the order of their names. "
        "To choose, name both files, the inputs first."
    )
    return paths


def _are_named_after(paths: Sequence[AnyPath], fields: Sequence[str]) -> bool:
    """Whether each name has its own field as a word, and not the other's: train.en.txt and train.de.txt."""
    wanted = [field.lower() for field in fields]
    words = [set(re.split(r"[-_. ]", path.name.lower())) for path in paths]
    return wanted[0] in words[0] - words[1] and wanted[1] in words[1] - words[0]


def _lines(path: AnyPath, version: int) -> Iterator[str]:
    if version == 1:
        return text_files.read_lines(path)
    return text_files.read_lines(path, text_files.newline_of(text_files.read_lines(path, newline="")))


def _count_lines(path: AnyPath, version: int) -> int:
    """Without the empty ones at the end."""
    numbers = (number for number, line in enumerate(_lines(path, version), 1) if line.strip())
    return max(numbers, default=0)
