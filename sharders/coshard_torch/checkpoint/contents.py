"""What a checkpoint holds, by our keys. Reading it needs neither TorchRec nor a process group."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.files.document import parse_document
from coshard.files.schema import validate
from coshard_torch.checkpoint.guessing import guess_tables, our_key
from coshard_torch.checkpoint.integrity import checked_metadata
from coshard_torch.checkpoint.keys import MODEL
from coshard_torch.checkpoint.manifest import MANIFEST, MANIFEST_KEY, Manifest, TableRecord
from coshard_torch.checkpoint.unpickling import from_bytes
from coshard_torch.checkpoint.window import open_value
from coshard_torch.upstream.torch import start_of_values

_VALUES_AT_ONCE = 2**22


class Contents:
    """`own_key` maps our keys to the checkpoint's. A plain folder has no `manifest`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = checked_metadata(path)
        keys = self.metadata.state_dict_metadata
        is_nested = MANIFEST_KEY in keys or any(key.startswith(MODEL) for key in keys)
        self.own_key = {our_key(key, is_nested): key for key in keys}
        self._places = {(index.fqn, index.offset): each for index, each in self.metadata.storage_data.items()}
        self._starts: dict[tuple[str, torch.Size], int | None] = {}
        self.manifest = self._manifest()
        self.tables: dict[str, TableRecord]
        if self.manifest and self.manifest.tables is not None:
            self.tables = self.manifest.tables
        else:
            shapes = {key: self.shape(key) for key in self.own_key if key.startswith(MODEL)}
            self.tables = guess_tables(shapes, self.manifest)

    def described(self, key: str) -> Any:
        """torch's metadata."""
        return self.metadata.state_dict_metadata[self.own_key[key]]

    def shape(self, key: str) -> tuple[int, ...] | None:
        """None for a value that is no tensor."""
        described = self.described(key)
        return tuple(described.size) if hasattr(described, "size") else None

    def read(self, key: str) -> Any:
        """A whole value of any kind."""
        if (shape := self.shape(key)) is None:
            return self._unpickled(key, None)
        return self.read_rows(key, range(shape[0] if shape else 1)).view(shape)

    def read_bytes(self, key: str) -> bytes:
        return bytes(self.read(key).numpy())

    def blocks(self, key: str) -> Iterator[tuple[int, Tensor]]:
        """A tensor in runs of rows, each with the number of its first."""
        rows, *sides = self.shape(key) or (1,)
        at_once = max(1, _VALUES_AT_ONCE // max(prod(sides), 1))
        for first in range(0, rows if all(sides) else 0, at_once):
            yield first, self.read_rows(key, range(first, min(first + at_once, rows)))

    def read_rows(self, key: str, rows: range) -> Tensor:
        """Some rows of a tensor, from whichever chunks have them. torch would read each chunk whole."""
        described = self.described(key)
        found = torch.empty(len(rows), *described.size[1:], dtype=described.properties.dtype)
        for chunk in described.chunks:
            first, *corner = chunk.offsets or (0,)
            height, *sides = chunk.sizes or (1,)
            start = max(rows.start, first)
            stop = min(rows.stop, first + height)
            if start < stop and all(sides):
                others = (slice(at, at + side) for at, side in zip(corner, sides, strict=True))
                values = self._rows_of_chunk(key, chunk, range(start - first, stop - first))
                found[start - rows.start : stop - rows.start, *others] = values
        return found

    def refusal(self, fault: str) -> InputError:
        return InputError(f"{self.path}: {fault}. Nothing was changed")

    def _manifest(self) -> Manifest | None:
        if (self.path / MANIFEST).exists():
            return Manifest.read(self.path)
        if MANIFEST_KEY not in self.own_key:
            return None
        text = self.read_bytes(MANIFEST_KEY).decode()
        return validate(Manifest, parse_document(text, str(self.path / MANIFEST)))

    def _rows_of_chunk(self, key: str, chunk: Any, rows: range) -> Tensor:
        place = self._places[self.own_key[key], chunk.offsets]
        if (key, chunk.offsets) not in self._starts:
            try:
                with open_value(self.path, place) as archive:
                    self._starts[key, chunk.offsets] = start_of_values(archive)
            except Exception as error:  # Unpickling can fail in any way.
                raise self.refusal(
                    f"{key} cannot be read row by row ({error}); load it and save it with save_checkpoint"
                ) from None
        if (start := self._starts[key, chunk.offsets]) is None:
            # It is not stored row by row, as a channels-last convolution is not.
            return self._unpickled(key, chunk.offsets)[rows.start : rows.stop]
        dtype = self.described(key).properties.dtype
        row_bytes = prod(chunk.sizes[1:]) * dtype.itemsize
        offset = place.offset + start + rows.start * row_bytes
        data = np.fromfile(self.path / place.relative_path, np.uint8, len(rows) * row_bytes, offset=offset)
        return torch.from_numpy(data).view(dtype).view(len(rows), *chunk.sizes[1:])

    def _unpickled(self, key: str, offsets: torch.Size | None) -> Any:
        place = self._places[self.own_key[key], offsets]
        with open_value(self.path, place) as archive:
            return from_bytes(archive.read(), f"{self.path}: {key}")
