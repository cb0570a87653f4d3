"""The files of `torch.distributed.checkpoint`, which torch reads and writes only a whole shard at a time."""

from __future__ import annotations

import pickle
import struct
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import torch
from torch.distributed.checkpoint._extension import ExtensionRegistry
from torch.distributed.checkpoint.filesystem import _StorageInfo as Place

__all__ = ["PICKLED_IN_METADATA", "Place", "decompressed", "start_of_values", "stated_checksum"]

# What a checkpoint's `.metadata` is made of, apart from plain values.
PICKLED_IN_METADATA = {
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.StorageMeta",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
    "torch.serialization._get_layout",
}
# A zip member's own header ends with the lengths of its name and of its extra field, which follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")


def decompressed(file: IO[bytes], transforms: Sequence[str]) -> IO[bytes]:
    for transform in ExtensionRegistry().from_descriptor_list(transforms):
        file = transform.transform_from(file)  # type: ignore[attr-defined]
    return file


def stated_checksum(following: memoryview) -> int:
    """The CRC-32 of a zip member, from the bytes that follow it. It is 0 if they state none."""
    return int.from_bytes(following[4:8], "little") if bytes(following[:4]) == b"PK\x07\x08" else 0


def start_of_values(file: IO[bytes], dtype: torch.dtype) -> int | None:
    """Where the values begin, in a file to which `torch.save` wrote one tensor. None are read.

    It gives None unless that is a plain tensor whose values lie row by row.
    """
    with zipfile.ZipFile(file) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        try:
            found = _Geometry(archive.open(members["data.pkl"])).load()
        except pickle.UnpicklingError:
            return None
    values = members.get("data/0")
    if values is None or values.compress_type != zipfile.ZIP_STORED or not found.is_contiguous():
        return None
    file.seek(values.header_offset)
    header_bytes = _MEMBER_HEADER.size + sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size)))
    return int(values.header_offset + header_bytes + found.storage_offset() * dtype.itemsize)


class _Geometry(pickle.Unpickler):
    """Reads a plain tensor as one on `meta`, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _on_meta
        if (module, name) == ("collections", "OrderedDict") or (module == "torch" and "Storage" in name):
            return dict
        raise pickle.UnpicklingError(name)

    def persistent_load(self, storage: Any) -> torch.Tensor:
        *_, count = storage
        return torch.empty(count, device="meta")


def _on_meta(storage: torch.Tensor, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)
