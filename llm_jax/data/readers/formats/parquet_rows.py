"""Rows from Parquet, by pyarrow, a few at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from llm_jax.data.readers import text_files
from llm_jax.data.readers.row import Row, cells_by_name, fold
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_ROWS_AT_ONCE = 256
_MOST_BYTES_IN_A_CHARACTER = 4


def read_parquet_rows(path: AnyPath, wanted: set[str], version: int) -> Iterator[Row]:
    most_row_bytes = _MOST_BYTES_IN_A_CHARACTER * text_files.MAX_ROW_CHARACTERS
    with text_files.open_binary(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            # Columns that are not read keep their names, for the message about a missing one.
            empty_cells = dict.fromkeys(table.schema_arrow.names)
            columns = [name for name in empty_cells if fold(name) in wanted] or list(empty_cells)
            number = 0
            for group in range(table.num_row_groups):
                sizes = table.metadata.row_group(group)
                if sizes.total_byte_size > most_row_bytes * max(sizes.num_rows, 1):  # Before unpacking it.
                    raise text_files.too_long(path, number + 1, "row")
                for batch in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                    for cells in batch.to_pylist() if version == 1 else rows_as_written(batch):
                        number += 1
                        yield Row(empty_cells | cells, path, number, "row", version)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{path} is not a whole Parquet file ({error}). Copy or download it again.") from None


def rows_as_written(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    columns = [
        column.to_pylist() if _is_plain(column.type) else [_as_written(scalar) for scalar in column]
        for column in batch.columns
    ]
    for cells in zip(*columns, strict=True):
        yield cells_by_name(list(zip(names, cells, strict=True)))


def _is_plain(kind: Any) -> bool:
    """Whether Python's own types hold its cells as written. pyarrow makes those several times as fast."""
    if pyarrow.types.is_struct(kind):
        has_distinct_names = len({field.name for field in kind}) == kind.num_fields
        return has_distinct_names and all(_is_plain(field.type) for field in kind)
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        return _is_plain(kind.value_type)
    return pyarrow.types.is_string(kind) or pyarrow.types.is_large_string(kind) or pyarrow.types.is_integer(kind)


def _as_written(scalar: Any) -> Any:
    """A cell as its writer would print it, which Python's own types do not always hold."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return _as_written(scalar.value)
    if isinstance(scalar, pyarrow.StructScalar):
        return cells_by_name([(field.name, _as_written(scalar[place])) for place, field in enumerate(scalar.type)])
    if isinstance(scalar, pyarrow.MapScalar):
        return cells_by_name([(str(entry[0].as_py()), _as_written(entry[1])) for entry in scalar.values])
    if isinstance(scalar, pyarrow.ListScalar):
        return [_as_written(item) for item in scalar.values]
    if pyarrow.types.is_floating(scalar.type):
        # NumPy prints the fewest digits that give the same number at its width. pandas writes a gap as NaN.
        number = float(str(np.dtype(f"float{scalar.type.bit_width}").type(scalar.as_py())))
        return None if math.isnan(number) else number
    if pyarrow.types.is_temporal(scalar.type):
        return _time_as_written(scalar)
    return scalar.as_py()


def _time_as_written(scalar: Any) -> Any:
    """Python's times have no nanoseconds, and no year past 9999."""
    has_nanoseconds = getattr(scalar.type, "unit", None) == "ns" and scalar.value % 1000
    try:
        return scalar.cast("string").as_py() if has_nanoseconds else scalar.as_py()
    except OverflowError:
        return scalar.cast("string").as_py()
