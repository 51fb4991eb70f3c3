"""Rows from JSON Lines, a JSON array or indented objects. One loop serves all three, since each is named `.json`."""

import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from llm_jax.data.readers import text_files
from llm_jax.data.readers.row import Row, cells_by_name
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_CHUNK = 1 << 20  # characters
_NEAR_THE_END = 16  # characters: more than -Infinity has, or a surrogate pair's two escapes


class _Place(NamedTuple):
    """As a `Row` has it."""

    path: AnyPath
    number: int
    unit: str = "line"

    def error(self, cause: str) -> UserError:
        return text_files.error_at(self.path, self.number, cause, self.unit)


def read_json_rows(path: AnyPath, version: int) -> Iterator[Row]:
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=str,  # 1.0 stays "1.0".
        parse_constant=lambda _: None,
        object_pairs_hook=None if version == 1 else cells_by_name,
    )
    with text_files.open_text(path) as file:
        text = file.read(_CHUNK)
        if "\0" in text[:2]:
            raise text_files.not_utf8(path)
        in_array = text.lstrip().startswith("[")
        if in_array:
            text = text.replace("[", " ", 1)
        end = 0  # of the last value in `text`
        line = 1
        rows = 0
        previous_line = 0  # on which the row before began
        while True:
            start = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            if in_array and text.startswith("]", start):
                in_array = False
                end = start + 1
                continue
            # A whole array may be one line.
            place = _Place(path, rows + 1, f"line {line}, row") if line == previous_line else _Place(path, line)
            try:
                cells, end = decoder.raw_decode(text, start)
            except RecursionError:
                raise place.error("the JSON is nested too deeply.") from None
            except json.JSONDecodeError as error:
                unparsed = text[start:]
                more = _read_more(file, len(unparsed), place) if _may_be_cut_short(error) else ""
                if more:
                    text = unparsed + more
                    end = 0
                    continue
                if unparsed:
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                elif in_array:
                    cause = "The array is never closed"
                else:
                    return
                raise place.error(f"this row is not valid JSON. {cause}.") from None
            if not isinstance(cells, dict):
                raise place.error(f'a row should be like {{"text": "..."}}, not {cells!r:.60}.')
            if cells:
                yield Row(cells, *place, version)
            rows += 1
            previous_line = line
            line += text.count("\n", start, end)


def _may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether the fault may be just the end of what has been read. That of an open string is at its start."""
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos <= _NEAR_THE_END


def _read_more(file: IO[str], held: int, place: _Place) -> str:
    """As much again as the `held` characters of a row, so that a long one is parsed only a few times."""
    room = text_files.MAX_ROW_CHARACTERS - held
    if room < 0:
        raise text_files.too_long(*place) from None
    return file.read(min(max(held, _CHUNK), room + 1))
