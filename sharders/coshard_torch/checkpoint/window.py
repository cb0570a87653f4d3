"""torch writes many archives end to end into one file, and `zipfile` and `torch.load` want one each."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


@contextmanager
def open_value(checkpoint: Path, place: Any) -> Iterator[IO[bytes]]:
    """`place` is where torch's metadata says that a value is."""
    with (checkpoint / place.relative_path).open("rb") as file:
        yield io.BufferedReader(_Window(file, place.offset, place.length))


class _Window(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._length}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])
        self._position += count
        return count
