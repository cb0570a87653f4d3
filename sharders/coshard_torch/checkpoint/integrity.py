"""Checks a checkpoint's files against their checksums, before anything is read from them."""

from __future__ import annotations

import zipfile
from math import prod
from pathlib import Path
from typing import Any

from coshard.errors import InputError
from coshard_torch.checkpoint.folder import remedy
from coshard_torch.checkpoint.manifest import MANIFEST, FileRecord, Manifest
from coshard_torch.checkpoint.unpickling import read_metadata
from coshard_torch.checkpoint.window import open_value

_READ_BYTES = 16 * 1024**2


def check_files(checkpoint: Path, share: slice = slice(None)) -> None:
    """This share of them. A plain folder has no manifest, but each value in it is a zip with CRCs."""
    if (checkpoint / MANIFEST).exists():
        files = Manifest.read(checkpoint).files
        for name in sorted(files)[share]:
            _check_file(checkpoint, name, files[name])
        return
    for place in list(checked_metadata(checkpoint).storage_data.values())[share]:
        _check_archive(checkpoint, place)


def checked_metadata(checkpoint: Path) -> Any:
    """torch's description of the files. It has no checksum of its own, so it must at least add up."""
    try:
        metadata = read_metadata(checkpoint)
        ends: dict[str, int] = {}
        for place in metadata.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        _check_chunks(metadata)
    except Exception as error:  # Unpickling can fail in any way, and can give any object.
        raise InputError(f"{checkpoint}: not a readable checkpoint ({error}); {remedy(checkpoint)}") from None
    for name, end in ends.items():
        file = checkpoint / name
        if Path(name).name != name or not file.is_file() or file.stat().st_size < end:
            raise InputError(f"{file} is missing or truncated; {remedy(checkpoint)}")
    return metadata


def _check_chunks(metadata: Any) -> None:
    """torch would leave as it is whatever part of a tensor no chunk covers."""
    stored = {(index.fqn, index.offset) for index in metadata.storage_data}
    for key, described in metadata.state_dict_metadata.items():
        if hasattr(described, "chunks"):
            covered = sum(prod(chunk.sizes) for chunk in described.chunks if (key, chunk.offsets) in stored)
            if covered < prod(described.size):
                raise ValueError(f"parts of {key} are missing")


def _check_file(checkpoint: Path, name: str, expected: FileRecord) -> None:
    if not (checkpoint / name).is_file():
        fault = "is missing"
    elif (found := FileRecord.of(checkpoint / name)) == expected:
        return
    elif found.size != expected.size:
        fault = f"is truncated or altered: it has {found.size:,} bytes, not {expected.size:,}"
    else:
        fault = "is corrupt: its checksum differs"
    raise InputError(f"{checkpoint / name} {fault}; {remedy(checkpoint)}")


def _check_archive(checkpoint: Path, place: Any) -> None:
    if getattr(place, "transform_descriptors", None):
        # It is compressed, and the decompressor checks it.
        return
    path = checkpoint / place.relative_path
    try:
        with open_value(checkpoint, place) as file, zipfile.ZipFile(file) as archive:
            # torch can be told to compute no CRCs, and then writes zeros.
            for member in (each for each in archive.infolist() if each.CRC):
                with archive.open(member) as values:
                    while values.read(_READ_BYTES):
                        pass
    except Exception as error:  # So can reading a damaged archive.
        raise InputError(f"{path} is corrupt ({error}); {remedy(checkpoint)}") from None
