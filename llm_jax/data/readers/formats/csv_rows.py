"""Rows from CSV and TSV. Python's `csv` does the parsing; this file finds the header, separator and quoting."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llm_jax import terminal
from llm_jax.data.readers import layout_warnings, text_files
from llm_jax.data.readers.row import Row, cells_by_name, fold
from llm_jax.data.readers.text_files import error_at, format_suffix, read_lines
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_HEADER_WITHIN = 20  # lines
_LONGEST_HEADER = 1 << 20  # characters
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_INNER_RETURN = re.compile(r"\r(?![\r\n]*+\Z)")
_RETURN_STAND_IN = "\ud800"  # `csv` takes every bare carriage return for a row's end. No UTF-8 text holds this.


class _Header(NamedTuple):
    names: list[str]
    line: int  # 0 where the file has none
    separator: str
    spaced: bool  # Typed by hand, as `a, b`.
    newline: str | None  # to read the file with

    def missing(self, path: AnyPath, wanted: set[str]) -> UserError:
        names = " or ".join(repr(name) for name in sorted(wanted))
        return Row(dict.fromkeys(self.names), path, self.line).missing(names)


class _Record(NamedTuple):
    line: int  # its first
    cells: list[str]
    quoted: list[bool]  # for each cell


class _MalformedRow(UserError):
    """A row that does not fit the header, under one way of reading quotation marks."""

    def __init__(self, path: AnyPath, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")
        self.line = line


def read_csv_rows(
    path: AnyPath, wanted: set[str], version: int, strip_unquoted: bool, if_headless: Sequence[str] = ()
) -> Iterator[Row]:
    """`if_headless` names the columns of a file that has that many and no header."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_ROW_CHARACTERS + 1))
    header = _find_header(path, wanted, if_headless, newline=None if version == 1 else _newline(path))
    if header is None:
        return
    quoted = header.separator != "\t" or _tabs_are_quoted(path, header)
    names = header.names
    folded_names = [fold(name) for name in names]
    # One name is little to go by, so then only all of the names make a header.
    used_names = wanted.intersection(folded_names)
    telling_names = used_names if len(used_names) > 1 else set(folded_names)
    for record in _records(path, header, quoted):
        cells = record.cells
        if version == 1:
            is_header = [fold(cell) for cell in cells] == folded_names
            is_row = _has_text(cells)
        else:
            is_header = telling_names <= {fold(name) for name in _as_names(cells)}
            is_row = _has_text(cells) or _has_quoted_blank(record)
        if is_header:
            names = _follow_header(path, record, names)
        elif is_row:
            if strip_unquoted:
                cells = [cell if kept else cell.strip() for cell, kept in zip(cells, record.quoted, strict=True)]
            pairs = list(zip(names, cells, strict=True))
            yield Row(dict(pairs) if version == 1 else cells_by_name(pairs), path, record.line, version=version)


def _newline(path: AnyPath) -> str:
    """Rows end as the first line does. Where that is not a lone carriage return, one in a row is text."""
    with text_files.open_text(path, newline="") as file:
        first_end = re.search(r"[\r\n]+", file.read(_LONGEST_HEADER).lstrip())
    return "" if first_end and "\n" not in first_end[0] else "\n"


def _has_quoted_blank(record: _Record) -> bool:
    """Whitespace in quotation marks is text, and `""` is how a table of one column writes an empty cell."""
    quoted_cells = list(itertools.compress(record.cells, record.quoted))
    return any(quoted_cells) or len(quoted_cells) == len(record.cells) == 1


def _as_names(cells: list[str]) -> list[str]:
    """Where files were joined, a header may start with its file's BOM, which hides a quotation mark from `csv`."""
    first, *others = cells
    if first.startswith("\ufeff"):
        first = first[1:].strip('"')
    return [cell.strip() for cell in (first, *others)]


def _follow_header(path: AnyPath, record: _Record, names: list[str]) -> list[str]:
    """The columns' names below a later header."""
    new_names = _as_names(record.cells)
    if list(map(fold, new_names)) == list(map(fold, names)):
        layout_warnings.warn(f"{path}, line {record.line}: passed over a repeat of the header.")
        return names
    listed = ", ".join(new_names)
    layout_warnings.warn(f"{path}, line {record.line}: a second header. The columns below it are {listed:.200}.")
    return new_names


def _find_header(path: AnyPath, wanted: set[str], if_headless: Sequence[str], newline: str | None) -> _Header | None:
    """The early line, and the separator, that give the most wanted names. None for an empty file."""
    first_lines = [line[:_LONGEST_HEADER] for line in itertools.islice(read_lines(path, newline), _HEADER_WITHIN)]
    separators = "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|"
    candidates = _possible_headers(first_lines, separators, newline)
    if not candidates:
        if any(line.strip() for line in read_lines(path)):
            raise UserError(f"{path} has no header in its first {_HEADER_WITHIN} lines. Name the columns in line 1.")
        return None

    def matches(header: _Header) -> int:
        return len(wanted.intersection(map(fold, header.names)))

    header = max(candidates, key=lambda header: (matches(header), -header.line, len(header.names)))
    if not matches(header):
        for first_row in candidates:
            if first_row.line == header.line and len(first_row.names) == len(if_headless):
                return first_row._replace(names=list(if_headless), line=0)
        error = header.missing(path, wanted)
        if if_headless:
            raise UserError(f"{error} With no header, every row from the first on should be: {', '.join(if_headless)}.")
        raise error
    # One name is little to go by: under `id,type,body`, it could be a cell of the row `1,text,Hello`.
    if matches(header) == 1 and len(header.names) > 1:
        for other in candidates:
            is_as_wide = other.separator == header.separator and len(other.names) >= len(header.names)
            if is_as_wide and other.line < header.line:
                error = other.missing(path, wanted)
                raise UserError(f"{error} If the header is line {header.line}, remove what is above it.")
    folded_names = [fold(name) for name in header.names]
    repeated = [name for name in wanted if folded_names.count(name) > 1]
    if repeated:
        raise error_at(path, header.line, f"two columns are named {repeated[0]!r}. Rename one.")
    title = "".join(first_lines[: header.line - 1]).strip(' \r\n\t,;"')
    if title:
        terminal.note(f"{path}: the header is line {header.line}. Passed over what is above it: {title!r:.60}")
    return header


def _possible_headers(lines: list[str], separators: str, newline: str | None) -> list[_Header]:
    """Each line that is not empty, split by each separator."""
    headers = []
    for separator in separators:
        for number, line in enumerate(lines, 1):
            cells = next(csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if names:
                headers.append(_Header(names, number, separator, spaced=f"{separator} " in line, newline=newline))
    return headers


def _records(path: AnyPath, header: _Header, quoted: bool) -> Iterator[_Record]:
    """Each row below the header that has the header's width, even if its cells are blank."""
    width = len(header.names)
    first_line = header.line + 1  # of the row that is being read
    row_lines: list[str] = []
    row_characters = 0

    def lines() -> Iterator[str]:
        nonlocal row_characters
        for line in itertools.islice(read_lines(path, header.newline), header.line, None):
            row_characters += len(line)
            if row_characters > text_files.MAX_ROW_CHARACTERS:
                raise text_files.too_long(path, first_line)
            row_lines.append(line)
            yield _INNER_RETURN.sub(_RETURN_STAND_IN, line)

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=header.separator, quoting=quoting, skipinitialspace=header.spaced, strict=True
    )
    try:
        for parsed in reader:
            cells = [cell.replace(_RETURN_STAND_IN, "\r") for cell in parsed]
            if len(cells) >= width and not _has_text(cells[width:]):
                cells = cells[:width]
                marks = _which_are_quoted("".join(row_lines), cells, header.spaced) if quoted else [False] * width
                yield _Record(first_line, cells, marks)
            elif _has_text(cells):
                model = "the header" if header.line else "the first row"
                cause = (
                    f"the row has {len(cells)} cell(s), but {model} has {width}. "
                    f"A cell that holds {header.separator!r} or a line break needs quotation marks around it."
                )
                raise _MalformedRow(path, first_line, cause)
            first_line = header.line + reader.line_num + 1
            row_lines.clear()
            row_characters = 0
    except csv.Error:
        cause = 'a cell opens with a quotation mark but does not end with one. Write it as "a ""quoted"" word".'
        raise _MalformedRow(path, first_line, cause) from None


def _which_are_quoted(row: str, cells: list[str], spaced: bool) -> list[bool]:
    """`csv` does not tell, so this finds where each cell starts in the row's own text."""
    marks = []
    start = 0
    for cell in cells:
        while spaced and row.startswith(" ", start):
            start += 1
        is_quoted = row.startswith('"', start)
        marks.append(is_quoted)
        added_marks = 2 + cell.count('"') if is_quoted else 0
        start += len(cell) + added_marks + 1
    return marks


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _tabs_are_quoted(path: AnyPath, header: _Header) -> bool:
    """Spreadsheets wrap a TSV's cells in quotation marks; in GLUE's files a mark is text. The whole file decides."""
    first_bare_line = None  # with a mark that does not wrap its cell
    first_wrapped_line = None
    has_escaped_mark = False
    try:
        for number, cells, _ in _records(path, header, quoted=False):
            for cell in cells:
                if _QUOTED_CELL.fullmatch(cell):
                    first_wrapped_line = first_wrapped_line or number
                    has_escaped_mark = has_escaped_mark or '""' in cell
                elif '"' in cell:
                    first_bare_line = first_bare_line or number
    except _MalformedRow as error_as_text:
        error_as_quoted = _error_as_quoted(path, header)
        if error_as_quoted is None:
            return True
        # The reading that got further is the likelier one.
        raise max(error_as_text, error_as_quoted, key=lambda error: error.line) from None
    if first_bare_line:
        # With one column, nothing tells a cell of several lines from several rows.
        if len(header.names) > 1 or _error_as_quoted(path, header):
            return False
        _warn_of_removed_marks(path, first_bare_line)
    elif first_wrapped_line and not has_escaped_mark:
        _warn_of_removed_marks(path, first_wrapped_line)
    return True


def _error_as_quoted(path: AnyPath, header: _Header) -> _MalformedRow | None:
    try:
        for _ in _records(path, header, quoted=True):
            pass
    except _MalformedRow as error:
        return error
    return None


def _warn_of_removed_marks(path: AnyPath, line: int) -> None:
    layout_warnings.warn(
        f"{path}, line {line}: quotation marks around a cell were taken as a spreadsheet's, and removed. "
        "If they are part of the text, save the file as CSV or JSON Lines."
    )
