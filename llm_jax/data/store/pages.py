"""Files that check themselves: arrays in pages that each end in a checksum, and small JSON records.

Every read checks the pages that it touches, so the cost does not grow with the corpus.
"""

import json
import zlib
from typing import IO, Any

import numpy as np

from llm_jax import storage
from llm_jax.errors import UserError
from llm_jax.storage import AnyPath, BlockFile

FORMAT = 1
TASK_FORMAT = 2  # Of a plan for examples, which a release that knows only corpora must refuse.
PAGE = 4096  # which is also a block of a `BlockFile`
_PAYLOAD = PAGE - 4
_VERIFIED_AT_ONCE = 4 << 20  # bytes


class Damaged(UserError):
    def __init__(self, path: AnyPath, fault: str) -> None:
        self.path = path
        self.fault = fault
        super().__init__(
            f"The prepared data is damaged: {path} {fault}. Run the same `llm-jax prepare` command again to mend it "
            f"or, if this is a cache, delete {path.parent}."
        )


def _checksum(payload: bytes | bytearray, salt: int, page: int) -> bytes:
    """Starts from the page's number and its shard's salt, so that a page in the wrong place fails too."""
    return zlib.crc32(payload, (salt + page) % 2**32).to_bytes(4, "little")


def _pages_for(payload_bytes: int) -> int:
    return (payload_bytes + _PAYLOAD - 1) // _PAYLOAD


class PageWriter:
    def __init__(self, file: IO[bytes], dtype: str, salt: int) -> None:
        self._file = file
        self._dtype = dtype
        self._salt = salt
        self._pending = bytearray()
        self._pages = 0
        self.size = 0

    def append(self, values: np.ndarray) -> None:
        self.size += len(values)
        self._pending += values.astype(self._dtype).tobytes()
        self._write_whole_pages()

    def finish(self) -> None:
        padding = -len(self._pending) % _PAYLOAD
        self._pending += bytes(padding)
        self._write_whole_pages()
        self._file.flush()

    def _write_whole_pages(self) -> None:
        while len(self._pending) >= _PAYLOAD:
            payload = self._pending[:_PAYLOAD]
            del self._pending[:_PAYLOAD]
            self._file.write(payload + _checksum(payload, self._salt, self._pages))
            self._pages += 1


class PagedArray:
    def __init__(self, path: AnyPath, dtype: str, size: int, salt: int) -> None:
        self._path = path
        self._dtype = np.dtype(dtype)
        self._salt = salt
        self.size = size
        self.bytes = _pages_for(size * self._dtype.itemsize) * PAGE
        if not path.is_file():
            raise Damaged(path, "is missing")
        found = path.stat().st_size
        if found != self.bytes:
            raise Damaged(path, f"has {found:,} bytes, not {self.bytes:,}")
        self.file = storage.open_blocks(path)

    def pages(self, start: int, stop: int) -> tuple[BlockFile, range]:
        """Those that `read` would need."""
        itemsize = self._dtype.itemsize
        return self.file, range(start * itemsize // _PAYLOAD, _pages_for(stop * itemsize))

    def read(self, start: int, stop: int) -> np.ndarray:
        _, pages = self.pages(start, stop)
        payload = self._read_pages(pages)
        return np.frombuffer(payload, self._dtype, stop - start, start * self._dtype.itemsize % _PAYLOAD)

    def gather(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """What `read` gives for each start and stop, end to end."""
        itemsize = self._dtype.itemsize
        first_pages, offsets = np.divmod(starts * itemsize, _PAYLOAD)
        ends = offsets + (stops - starts) * itemsize
        payloads: dict[int, bytes] = {}  # by their first page
        parts = []
        for page, start, stop in zip(first_pages.tolist(), offsets.tolist(), ends.tolist(), strict=True):
            payload = payloads.get(page, b"")
            if len(payload) < stop:
                payload = payloads[page] = self._read_pages(range(page, page + _pages_for(stop)))
            parts.append(payload[start:stop])
        return np.frombuffer(b"".join(parts), self._dtype)

    def _read_pages(self, pages: range) -> bytes:
        try:
            content = self.file.read(pages)
        except FileNotFoundError:
            raise Damaged(self._path, "is missing") from None
        if len(content) < len(pages) * PAGE:
            raise Damaged(self._path, "was cut while in use")
        return self._payload(content, pages)

    def verify(self) -> None:
        for start in range(0, self.bytes, _VERIFIED_AT_ONCE):
            stop = min(start + _VERIFIED_AT_ONCE, self.bytes)
            (content,) = storage.read_ranges(self._path, [(start, stop)])
            self._payload(content, range(start // PAGE, stop // PAGE))

    def _payload(self, content: bytes, pages: range) -> bytes:
        """That of these pages, if each passes its checksum."""
        payloads = []
        at = 0
        for page in pages:
            payload = content[at : at + _PAYLOAD]
            if _checksum(payload, self._salt, page) != content[at + _PAYLOAD : at + PAGE]:
                raise Damaged(self._path, f"fails its checksum near byte {page * PAGE:,}")
            payloads.append(payload)
            at += PAGE
        return b"".join(payloads)


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def write_record(path: AnyPath, record: dict[str, Any]) -> None:
    """The file appears whole or not at all."""
    record = {"format": FORMAT, **record}
    text = json.dumps(record | {"checksum": _record_checksum(record)}, indent=2) + "\n"
    storage.write_whole(path, text.encode())


def read_record(path: AnyPath) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > TASK_FORMAT:
            raise UserError(
                f"{path} has format {record['format']}, and this release reads up to {TASK_FORMAT}. "
                "Upgrade llm-jax, or prepare the corpus again into another folder."
            )
        checksum = record.pop("checksum")
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(path, "is missing") from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise Damaged(path, "is not a whole record") from None
    if checksum != _record_checksum(record):
        raise Damaged(path, "fails its checksum")
    return record
