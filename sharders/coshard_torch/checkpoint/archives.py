"""torch writes each value as a zip archive, and many of those end to end into one file."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard_torch.checkpoint.unpickling import from_bytes
from coshard_torch.state.memory import bytes_of
from coshard_torch.upstream.checkpoint_files import Place, decompressed, start_of_values


class Archive:
    """A value of `key`, or a chunk of one, at the `place` that torch's metadata gives."""

    def __init__(self, checkpoint: Path, key: str, place: Place) -> None:
        self.path = checkpoint / place.relative_path
        self._name = f"{checkpoint}: {key}"
        self._place = place
        self._starts: dict[torch.dtype, int | None] = {}

    @property
    def is_compressed(self) -> bool:
        return bool(self._place.transform_descriptors)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """As a file of its own, which `zipfile` and `torch.load` want."""
        with self.path.open("rb") as file:
            yield io.BufferedReader(_Window(file, self._place.offset, self._place.length))

    def load(self) -> Any:
        with self.open() as file:
            return from_bytes(decompressed(file, self._place.transform_descriptors or ()).read(), self._name)

    def start(self, dtype: torch.dtype) -> int | None:
        """Where a tensor's values begin. None if they cannot be read row by row."""
        if dtype not in self._starts:
            try:
                with self.open() as file:
                    self._starts[dtype] = None if self.is_compressed else start_of_values(file, dtype)
            except OSError:
                raise
            except Exception as error:  # Unpickling can fail in any way.
                raise InputError(f"{self._name} cannot be read ({error}); restore it from a backup") from None
        return self._starts[dtype]

    def read_into(self, values: Tensor, first: int) -> None:
        """Fills a contiguous tensor on the host, from value number `first` on."""
        start = self.start(values.dtype)
        assert start is not None
        with self.open() as file:
            file.seek(start + first * values.itemsize)
            if file.readinto(bytes_of(values)) < values.nbytes:
                raise InputError(f"{self._name} is shorter than its shape; restore it from a backup")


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
