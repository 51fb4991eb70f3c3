"""One row of a table: its cells by column, and where it stands in its file."""

import enum
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from llm_jax.data.config import READER_VERSION
from llm_jax.data.readers import text_files
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_MOST_COLUMNS_LISTED = 50
_MOST_DIGITS = 18


class _Mark(enum.Enum):
    """It is still itself in the process that a row is sent to."""

    REPEATED = enum.auto()


_REPEATED = _Mark.REPEATED  # In place of the cells that share a name. Only a column that is used is refused.


def fold(name: str) -> str:
    """What is left of a column's name or a label without letter case, stray spaces and the spelling of accents."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def cells_by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        cells |= {name: _REPEATED for name, count in counts.items() if count > 1}
    return cells


class Row(NamedTuple):
    cells: dict[str, Any]
    path: AnyPath
    number: int
    unit: str = "line"
    version: int = READER_VERSION

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def error(self, cause: str) -> UserError:
        return text_files.error_at(self.path, self.number, cause, self.unit)

    def has(self, column: str) -> bool:
        try:
            self._look_up(self.cells, column)
        except LookupError:
            return False
        return True

    def texts(self, column: str) -> list[str]:
        """A cell's text, or the texts of its list. `answers.text` and `endings.0` reach into nested cells."""
        cell = self.cell(column)
        values = cell if isinstance(cell, list) else [cell]
        return [self._as_text(value, column) for value in values]

    def text(self, column: str) -> str:
        return self._as_text(self.cell(column), column)

    def whole_number(self, column: str) -> int:
        text = self.text(column).strip().removesuffix(".0")
        if not text.isdecimal() or len(text) > _MOST_DIGITS:
            raise self.error(f"{column!r} should be a whole number from 0 up, not {text!r:.60}.")
        return int(text)

    def inner_rows(self, column: str) -> list["Row"]:
        """A cell's list of objects, each as a row at this one's place."""
        cell = self.cell(column)
        if not isinstance(cell, list) or not all(isinstance(item, dict) for item in cell):
            raise self.error(f"{column!r} should be a list of objects, not {cell!r:.60}.")
        return [self._replace(cells=item) for item in cell]

    def cell(self, column: str) -> Any:
        try:
            return self._look_up(self.cells, column)
        except LookupError:
            raise self.missing(repr(column)) from None

    def first_of(self, *columns: str) -> str:
        """The first of these columns that the row has."""
        for column in columns:
            if self.has(column):
                return column
        raise self.missing(", nor ".join(map(repr, columns)))

    def with_cells(self, cells: Mapping[str, Any]) -> "Row":
        return self._replace(cells={**self.cells, **cells})

    def missing(self, wanted: str) -> UserError:
        found: list[str] = []
        for name, cell in self.cells.items():
            if isinstance(cell, dict):
                found.extend(f"{name}.{inner}" for inner in cell)
            else:
                found.append(name)
        listed = ", ".join(f"{name!r:.60}" for name in found[:_MOST_COLUMNS_LISTED] if name)
        return self.error(f"there is no column {wanted}. The columns found are: {listed or 'none'}.")

    def _as_text(self, value: Any, column: str) -> str:
        if value is _REPEATED:
            raise self.error(f"two columns are named {column!r}. Rename one.")
        if value is None:
            raise self.error(f"{column!r} has no value. Fill it in, or remove the row.")
        if isinstance(value, dict | list | bytes):
            raise self.error(f"{column!r} should be text, not {value!r:.60}.")
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if len(text) > text_files.MAX_ROW_CHARACTERS:
            raise text_files.too_long(self.path, self.number, self.unit)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{column!r} holds half of a character, {text[error.start]!r}. Remove it.") from None
        return text

    def _look_up(self, cell: Any, column: str) -> Any:
        if cell is _REPEATED:
            return cell
        if isinstance(cell, list):
            if column.isdecimal():
                return cell[int(column)]
            return [self._look_up(item, column) for item in cell]
        if not isinstance(cell, dict):
            raise KeyError(column)
        if column in cell:
            return cell[column]
        pairs = [(fold(name), value) for name, value in cell.items()]
        folded = dict(pairs) if self.version == 1 else cells_by_name(pairs)
        if fold(column) in folded or "." not in column:
            return folded[fold(column)]
        outer, inner = column.rsplit(".", 1)
        return self._look_up(self._look_up(cell, outer), inner)
