"""What a checkpoint holds, by our keys. Reading it needs neither TorchRec nor a process group."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader

from coshard.errors import InputError
from coshard_torch.checkpoint.folder import remedy
from coshard_torch.checkpoint.keys import MODEL, OPTIMIZER, state_key, table_name
from coshard_torch.upstream.torch import start_of_values

# How scripts that call torch.distributed.checkpoint themselves commonly nest the two state dicts.
_PREFIXES = {MODEL: MODEL, OPTIMIZER: OPTIMIZER, "optim.state.": OPTIMIZER, "state.": OPTIMIZER}


class Contents:
    """`own_key` maps our keys to the checkpoint's, and `described` to torch's metadata."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            metadata: Any = FileSystemReader(path).read_metadata()
            extents = [
                (info.relative_path, info.offset + info.length) for info in metadata.storage_data.values()
            ]
        except Exception as error:  # torch unpickles the metadata, which can fail in any way.
            raise InputError(
                f"{path}: not a readable checkpoint ({type(error).__name__}); {remedy(path)}"
            ) from None
        for name, end in dict(sorted(extents)).items():
            if not (path / name).is_file() or (path / name).stat().st_size < end:
                raise InputError(f"{path / name} is missing or truncated; {remedy(path)}")
        nested = any(key.startswith(MODEL) for key in metadata.state_dict_metadata)
        self.own_key = {_our_key(key, nested): key for key in metadata.state_dict_metadata}
        self.described = {ours: metadata.state_dict_metadata[own] for ours, own in self.own_key.items()}
        self._stored = {(index.fqn, index.offset): info for index, info in metadata.storage_data.items()}
        self._starts: dict[tuple[str, torch.Size], int] = {}

    def shape(self, key: str) -> tuple[int, ...] | None:
        return tuple(self.described[key].size) if hasattr(self.described[key], "size") else None

    def read_rows(self, key: str, rows: range) -> Tensor:
        """Some rows of a tensor, from whichever chunks have them. torch would read each chunk whole."""
        described = self.described[key]
        size, dtype = described.size or (1,), described.properties.dtype
        found = torch.empty(len(rows), *size[1:], dtype=dtype)
        for chunk in described.chunks:
            (first, *corner), (height, *sides) = chunk.offsets or (0,), chunk.sizes or (1,)
            start, stop = max(rows.start, first), min(rows.stop, first + height)
            if start < stop and all(sides):
                row_bytes = int(np.prod(sides)) * dtype.itemsize
                file, values = self._values_of(key, chunk.offsets)
                data = np.fromfile(
                    file, np.uint8, (stop - start) * row_bytes, offset=values + (start - first) * row_bytes
                )
                others = (slice(at, at + side) for at, side in zip(corner, sides, strict=True))
                found[start - rows.start : stop - rows.start, *others] = (
                    torch.from_numpy(data).view(dtype).view(stop - start, *sides)
                )
        return found

    def refusal(self, fault: str) -> InputError:
        return InputError(f"{self.path}: {fault}. Nothing was changed")

    def _values_of(self, key: str, offsets: torch.Size) -> tuple[Path, int]:
        info = self._stored[self.own_key[key], offsets]
        file = self.path / info.relative_path
        if (key, offsets) not in self._starts:
            try:
                self._starts[key, offsets] = start_of_values(file, info.offset, info.length)
            except Exception as error:  # As with the metadata.
                raise self.refusal(
                    f"{key} cannot be read row by row ({error}); load it and save it with save_checkpoint"
                ) from None
        return file, self._starts[key, offsets]


def _our_key(key: str, nested: bool) -> str:
    """Without a "model" entry at the top, the checkpoint is taken to be a bare state dict."""
    if not nested:
        return MODEL + key
    prefix = next((prefix for prefix in _PREFIXES if key.startswith(prefix)), None)
    if prefix is None or prefix == MODEL:
        return key
    parameter, _, state = key.removeprefix(prefix).rpartition(".")
    return state_key(parameter, state) if table_name(parameter) else OPTIMIZER + key.removeprefix(prefix)
