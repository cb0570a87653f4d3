"""Writes the files of a `torch.distributed.checkpoint` folder, a batch at a time."""

from __future__ import annotations

import os
import pickle
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as described

from coshard_torch.checkpoint.checksums import crc_of_both
from coshard_torch.checkpoint.keys import change_keys
from coshard_torch.checkpoint.manifest import FileRecord
from coshard_torch.checkpoint.spreads import type_name
from coshard_torch.checkpoint.unpickling import TORCH_METADATA
from coshard_torch.state.batches import RowBatch
from coshard_torch.state.memory import on_host, under_own_storage
from coshard_torch.upstream.checkpoint_files import Place, stated_checksum

# From this size on, it pays to take the checksum of a tensor's values from its archive.
_LARGE_BYTES = 2**20


class Written(NamedTuple):
    """One archive in a rank's file, as JSON data. A value that is no tensor has only the first three."""

    key: str
    offset: int
    length: int
    dtype: str | None = None
    corner: Sequence[int] = ()
    sizes: Sequence[int] = ()


def file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


class RankFile:
    """The archives that one rank writes, end to end."""

    def __init__(self, path: Path) -> None:
        self.written: list[Written] = []
        self._file = path.open("wb", buffering=0)
        self._size = 0
        self._checksum = 0
        # Values that were written last, and are not yet in the checksum. They lie in the caller's tensor.
        self._unchecked: memoryview | None = None
        self._values_bytes = 0
        self._failure: OSError | None = None

    def add_batch(self, key: str, batch: RowBatch) -> None:
        if batch.ids is None:
            self.add_tensor(key, batch.values, [each.start for each in batch.box])
        else:
            for name, tensor in zip(change_keys(key, batch.box), (batch.ids, batch.values), strict=True):
                self.add_tensor(name, tensor, [0] * tensor.ndim)

    def add_tensor(self, key: str, values: Tensor, corner: Sequence[int]) -> None:
        start = self._size
        values = on_host(values)
        # torch writes all of a tensor's storage, and a view's is the whole table.
        values = (
            under_own_storage(values)
            if type(values) is Tensor and not values.is_quantized
            else values.clone()
        )
        self._values_bytes = values.nbytes
        torch.save(values, self)  # type: ignore[arg-type]
        self._check()
        kind = type_name(values.dtype)
        self.written.append(Written(key, start, self._size - start, kind, corner, list(values.shape)))
        if hasattr(os, "posix_fadvise"):
            # This starts the disk on these pages while the next are prepared. Being dirty, they stay cached.
            os.posix_fadvise(self._file.fileno(), start, self._size - start, os.POSIX_FADV_DONTNEED)

    def add_bytes(self, key: str, data: bytes) -> None:
        self.written.append(Written(key, self._size, len(data)))
        self._values_bytes = 0
        self.write(data)
        self._check()

    def write(self, data: Any) -> int:
        """For `torch.save`, which would report an error of ours only as an archive of the wrong length."""
        rest = memoryview(data).cast("B")
        self._add_to_checksum(rest)
        self._size += len(rest)
        try:
            while rest and self._failure is None:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = error
        return len(data)

    def flush(self) -> None:
        """For `torch.save`. Nothing is buffered."""

    def finish(self) -> FileRecord:
        os.fsync(self._file.fileno())
        return FileRecord(size=self._size, crc32=self._checksum)

    def close(self) -> None:
        self._file.close()

    def _add_to_checksum(self, data: memoryview) -> None:
        """torch has worked out the checksum of a tensor's values already, and writes it just after them."""
        if (values := self._unchecked) is not None:
            own = stated_checksum(data) or zlib.crc32(values)
            self._checksum = crc_of_both(self._checksum, own, len(values))
        self._unchecked = data if len(data) == self._values_bytes >= _LARGE_BYTES else None
        if self._unchecked is None:
            self._checksum = zlib.crc32(data, self._checksum)

    def _check(self) -> None:
        if self._failure:
            raise self._failure


def write_metadata(
    draft: Path,
    tensors: Mapping[str, tuple[Sequence[int], torch.dtype]],
    by_rank: Sequence[Sequence[Written]],
) -> FileRecord:
    """`tensors` has the shape and type of each that may be in several archives, or in none."""
    values: dict[str, Any] = {key: _tensor(*each) for key, each in tensors.items()}
    places = {}
    for rank, archives in enumerate(by_rank):
        for each in archives:
            place = Place(file_name(rank), each.offset, each.length)
            if each.dtype is None:
                values[each.key] = described.BytesStorageMetadata()
                places[described.MetadataIndex(each.key)] = place
                continue
            chunks = values.setdefault(each.key, _tensor(each.sizes, getattr(torch, each.dtype))).chunks
            places[described.MetadataIndex(each.key, each.corner, len(chunks))] = place
            chunks.append(described.ChunkStorageMetadata(torch.Size(each.corner), torch.Size(each.sizes)))
    with (draft / TORCH_METADATA).open("wb") as file:
        pickle.dump(described.Metadata(values, storage_data=places), file)
        file.flush()
        os.fsync(file.fileno())
    return FileRecord.of(draft / TORCH_METADATA)


def _tensor(shape: Sequence[int], dtype: torch.dtype) -> Any:
    return described.TensorStorageMetadata(described.TensorProperties(dtype=dtype), torch.Size(shape), [])
