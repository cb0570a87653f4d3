"""A folder of numbered checkpoints. One appears, by a rename, only when all of it is on disk."""

from __future__ import annotations

import math
import os
import re
import shutil
import uuid
import zlib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from coshard.errors import InputError
from coshard.files.document import format_json, read_document
from coshard.files.schema import Model, validate
from coshard.files.text import write_text

MANIFEST = "coshard.json"
TORCH_METADATA = ".metadata"
# A draft is named for the number that it is to get, and for its job: ".coshard-saving-7-1f3a...".
_DRAFT = re.compile(r"\.coshard-saving(?:-(\d+)-\w+)?")
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")
_READ_BYTES = 16 * 1024**2
# For each folder, the newest number that this process has saved there, or found when it loaded.
_newest_seen: dict[Path, int] = {}


class FileRecord(Model):
    size: int
    crc32: int


class Manifest(Model):
    format_version = 1

    format: Literal["coshard-checkpoint"]
    version: int
    step: Annotated[int, Field(ge=0)]
    extra: dict[str, Any]
    files: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], FileRecord]
    output_order: dict[str, list[str]] = Field(
        default={}, description="by the path of each collection of bags"
    )

    @classmethod
    def read(cls, checkpoint: Path) -> Manifest:
        return validate(cls, read_document(checkpoint / MANIFEST))


def numbered(folder: Path) -> list[Path]:
    """Oldest first."""
    matches = (_NUMBERED.fullmatch(entry.name) for entry in _entries(folder))
    return [folder / match[0] for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def newest_checkpoint(path: Path) -> Path | None:
    """The checkpoint that `path` is, or the newest in it. None if nothing has been saved there."""
    found = _checkpoint_at(path)
    if found is None and not path.exists():
        others = [each.name for each in numbered(path.parent)]
        is_like_one = get_close_matches(path.name, others) or (others and path.name.isdigit())
        if is_like_one or _NUMBERED.fullmatch(path.name):
            there = f"{path.parent} has {', '.join(others)}" if others else "check the path"
            raise InputError(f"{path}: there is no such checkpoint, and it may have been pruned; {there}")
    if found is not None and _NUMBERED.fullmatch(found.name):
        if not (found / MANIFEST).is_file():
            raise InputError(f"{found}: {MANIFEST} is missing; {remedy(found)}")
        _newest_seen[found.parent.resolve()] = _newest(found.parent)
    return found


def require_room(folder: Path) -> None:
    if _checkpoint_at(folder) == folder:
        raise InputError(
            f"{folder}: this is one checkpoint, not a folder for Coshard's; save to another folder"
        )


def begin(folder: Path) -> str:
    """Makes a draft that is this job's alone, and gives its name."""
    require_room(folder)
    if _newest(folder) > _newest_seen.get(folder.resolve(), math.inf):
        raise _another_job(folder)
    draft = folder / f".coshard-saving-{_newest(folder) + 1}-{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    return draft.name


def commit(draft: Path, manifest: Manifest, keep: int) -> str:
    folder, number = draft.parent, _number_of_draft(draft)
    older = numbered(folder)
    write_text(draft / MANIFEST, format_json(manifest.model_dump(mode="json"), depth=2) + "\n")
    sync(draft)
    refuse_if_overtaken(draft)
    # Of two jobs that pass that check together, only one can have the name.
    final = draft.rename(folder / f"checkpoint-{number:06}")
    _newest_seen[folder.resolve()] = number
    sync(folder)
    for stale in older[: max(0, len(older) + 1 - keep)]:
        # Renamed first, so that half of one is never taken for a checkpoint.
        stale.rename(folder / f".coshard-saving-{number}-{uuid.uuid4().hex}")
    for entry in list(folder.iterdir()):
        if _DRAFT.fullmatch(entry.name) and _number_of_draft(entry) <= number:
            shutil.rmtree(entry, ignore_errors=True)
    return final.name


def refuse_if_overtaken(draft: Path) -> None:
    if _newest(draft.parent) >= _number_of_draft(draft):
        raise _another_job(draft.parent) from None


def _checkpoint_at(path: Path) -> Path | None:
    if (path / MANIFEST).is_file() or (path / TORCH_METADATA).is_file():
        return path
    if found := numbered(path):
        return found[-1]
    is_ours = (
        _DRAFT.fullmatch(e.name) or _NUMBERED.fullmatch(e.name) or e.name == "lost+found"
        for e in _entries(path)
    )
    if path.is_file() or not all(is_ours):
        raise InputError(f"{path}: not a checkpoint, and not empty; name another folder")
    return None


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _newest(folder: Path) -> int:
    return max((int(each.name.removeprefix("checkpoint-")) for each in numbered(folder)), default=0)


def _number_of_draft(draft: Path) -> int:
    match = _DRAFT.fullmatch(draft.name)
    return int(match[1]) if match and match[1] else 0


def _another_job(folder: Path) -> InputError:
    return InputError(
        f"{folder}: another job has saved {numbered(folder)[-1].name} here since this one last saved "
        "or loaded; give each job a folder of its own. Nothing was changed"
    )


def record(path: Path) -> FileRecord:
    size = checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
    return FileRecord(size=size, crc32=checksum)


def verified(checkpoint: Path, share: slice = slice(None)) -> Manifest | None:
    """Checks this share of the files, which comes before torch unpickles any.

    A plain checkpoint has no manifest.
    """
    if not (checkpoint / MANIFEST).exists():
        return None
    manifest = Manifest.read(checkpoint)
    for name in sorted(manifest.files)[share]:
        _verify(checkpoint, name, manifest.files[name])
    return manifest


def _verify(checkpoint: Path, name: str, expected: FileRecord) -> None:
    if not (checkpoint / name).is_file():
        fault = "is missing"
    elif (found := record(checkpoint / name)) == expected:
        return
    elif found.size != expected.size:
        fault = f"is truncated or altered: it has {found.size:,} bytes, not {expected.size:,}"
    else:
        fault = "is corrupt: its checksum differs"
    raise InputError(f"{checkpoint / name} {fault}; {remedy(checkpoint)}")


def remedy(checkpoint: Path) -> str:
    older = [each for each in numbered(checkpoint.parent) if each.name < checkpoint.name]
    fallback = f", or move {checkpoint.name} away to go back to {older[-1].name}" if older else ""
    return f"restore it from a backup{fallback}. Nothing was changed"


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
