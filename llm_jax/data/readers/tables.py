"""Rows from TSV, CSV, JSON Lines, JSON arrays, Parquet and Arrow, compressed or not, with each cell as typed."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers.formats.csv_rows import read_csv_rows
from llm_jax.data.readers.formats.json_rows import read_json_rows
from llm_jax.data.readers.row import Row, fold
from llm_jax.data.readers.text_files import format_suffix, open_binary
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
_START_OF_JSON_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*\{\s*"|\{ *")')
_START_OF_PARQUET = b"PAR1\x15"
_STARTS_OF_ARROW = (b"ARROW1\0\0", b"\xff\xff\xff\xff")


def is_named_as_table(path: AnyPath) -> bool:
    return format_suffix(path) in _SUFFIXES


def is_table(path: AnyPath, version: int = READER_VERSION) -> bool:
    return _format_of(path, version) is not None


def _format_of(path: AnyPath, version: int) -> str | None:
    """The usual suffix of a table's format. Where the name does not tell, the content does, as of compression."""
    if is_named_as_table(path):
        return format_suffix(path)
    if version == 1 or not path.is_file():  # A pipe can be read only once.
        return None
    with open_binary(path) as file:
        start = file.read(1024)
    if start.startswith(_START_OF_PARQUET):
        return ".parquet"
    if start.startswith(_STARTS_OF_ARROW):
        return ".arrow"
    if not _START_OF_JSON_ROWS.match(start):
        return None
    try:
        list(itertools.islice(read_json_rows(path, version), 2))
    except UserError:
        return None  # Text that only opens as JSON does.
    return ".jsonl"


def read_rows(
    path: AnyPath,
    columns: Collection[str],
    version: int = READER_VERSION,
    *,
    strip_unquoted: bool = False,
    if_headless: Sequence[str] = (),
) -> Iterator[Row]:
    """Every row that is not empty. `columns` are the names wanted: the header is the line that has them."""
    suffix = _format_of(path, version)
    if suffix is None:
        raise UserError(
            f"{path} is not a table. Its name should end in one of {', '.join(_SUFFIXES)}, "
            "or that and .gz, .zst, .bz2 or .xz."
        )
    outer_columns = [column.split(".")[0] for column in columns]  # `answers.text` may lie inside `answers`.
    wanted = {fold(name) for name in (*columns, *outer_columns)}
    if suffix == ".parquet":
        from llm_jax.data.readers.formats.parquet_rows import read_parquet_rows  # pyarrow is slow to import.

        return read_parquet_rows(path, wanted, version)
    if suffix == ".arrow":
        from llm_jax.data.readers.formats.arrow_rows import read_arrow_rows

        return read_arrow_rows(path, wanted, version)
    if suffix in (".tsv", ".csv"):
        return read_csv_rows(path, wanted, version, strip_unquoted, if_headless)
    return read_json_rows(path, version)


def read_texts(path: AnyPath, column: str = "text", version: int = READER_VERSION) -> Iterator[str]:
    """The documents in one column of a table."""
    for row in read_rows(path, [column], version):
        yield from row.texts(column)


def no_rows(files: Sequence[AnyPath]) -> UserError:
    return UserError(f"There are no rows in {', '.join(map(str, files))}.")
