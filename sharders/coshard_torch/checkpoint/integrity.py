"""Checks a checkpoint's files against their checksums, before anything is read from them."""

from __future__ import annotations

import zipfile
from math import prod
from pathlib import Path
from typing import Any

from coshard.errors import InputError
from coshard_torch.checkpoint.archives import Archive
from coshard_torch.checkpoint.chain import links_of
from coshard_torch.checkpoint.folder import remedy
from coshard_torch.checkpoint.manifest import MANIFEST, FileRecord, Manifest
from coshard_torch.checkpoint.unpickling import read_metadata

_READ_BYTES = 2**20


def check_files(checkpoint: Path, share: slice = slice(None)) -> None:
    """This share of them, and of its parents'. A plain folder has no manifest, but its archives have CRCs."""
    if not (checkpoint / MANIFEST).exists():
        for index, place in list(checked_metadata(checkpoint).storage_data.items())[share]:
            _check_archive(checkpoint, Archive(checkpoint, index.fqn, place))
        return
    links = links_of(checkpoint, Manifest.read(checkpoint))
    files = [(link / name, record) for link, each in links.items() for name, record in each.files.items()]
    # By size, so that the shares are alike.
    for path, record in sorted(files, key=lambda file: (file[1].size, file[0].name))[share]:
        _check_file(path, record, checkpoint)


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


def _check_file(path: Path, expected: FileRecord, checkpoint: Path) -> None:
    if not path.is_file():
        fault = "is missing"
    elif (found := FileRecord.of(path)) == expected:
        return
    elif found.size != expected.size:
        fault = f"is truncated or altered: it has {found.size:,} bytes, not {expected.size:,}"
    else:
        fault = "is corrupt: its checksum differs"
    if path.parent == checkpoint:
        raise InputError(f"{path} {fault}; {remedy(checkpoint)}")
    raise InputError(
        f"{path} {fault}, and {checkpoint.name} builds on it; restore it from a backup, or load a checkpoint "
        f"older than {path.parent.name} by its own path. Nothing was changed"
    )


def _check_archive(checkpoint: Path, archive: Archive) -> None:
    if archive.is_compressed:
        # The decompressor checks it.
        return
    try:
        with archive.open() as file, zipfile.ZipFile(file) as members:
            # torch can be told to compute no CRCs, and then writes zeros.
            for member in (each for each in members.infolist() if each.CRC):
                with members.open(member) as values:
                    while values.read(_READ_BYTES):
                        pass
    except Exception as error:  # So can reading a damaged archive.
        raise InputError(f"{archive.path} is corrupt ({error}); {remedy(checkpoint)}") from None
