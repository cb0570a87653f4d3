"""A folder of numbered checkpoints. One appears, by a rename, only when all of it is on disk."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from coshard.errors import InputError
from coshard_torch.checkpoint.chain import can_extend
from coshard_torch.checkpoint.manifest import MANIFEST, FileRecord, Manifest
from coshard_torch.checkpoint.unpickling import TORCH_METADATA

# A draft is named for the number that it is to get, and for its job: ".coshard-saving-7-1f3a...".
_DRAFT = re.compile(r"\.coshard-saving-\d+-\w+")
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")
# The checkpoints that this process has saved, or has found in a folder that it resumed from.
_own: set[tuple[Path, FileRecord | None]] = set()


class _Visit(NamedTuple):
    checkpoint: Path
    was_saved: bool


# By folder, the checkpoint that this process last saved or loaded there.
_last: dict[Path, _Visit] = {}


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
    if found is not None and _NUMBERED.fullmatch(found.name) and not (found / MANIFEST).is_file():
        raise InputError(f"{found}: {MANIFEST} is missing; {remedy(found)}")
    return found


def resume_from(checkpoint: Path, siblings: Iterable[Path]) -> None:
    """Lets this process save after the checkpoint's siblings, and in time prune them."""
    _own.update(map(_identity, siblings))
    _last[checkpoint.resolve().parent] = _Visit(checkpoint.resolve(), was_saved=False)


def parent_for_increment(folder: Path) -> str | None:
    """The name of what this process last saved or loaded here, if an incremental save may build on it."""
    last = _last.get(folder.resolve())
    is_fit = last and _identity(last.checkpoint) in _own and can_extend(last.checkpoint)
    return last.checkpoint.name if last and is_fit else None


def last_finite(folder: Path) -> Path | None:
    """The newest checkpoint whose parameters are known to be finite."""
    for checkpoint in reversed(numbered(folder)):
        manifest = _readable_manifest(checkpoint)
        if manifest and manifest.not_finite is not None and not manifest.diverged_parameters:
            return checkpoint
    return None


def require_room(folder: Path) -> None:
    if _checkpoint_at(folder) == folder:
        raise InputError(
            f"{folder}: this is one checkpoint, not a folder for Coshard's; save to another folder"
        )


def begin(folder: Path, tables: Collection[str]) -> str:
    """Makes a draft that is this job's alone, and gives its name. Drafts of killed saves make room for it."""
    require_room(folder)
    if (found := numbered(folder)) and _identity(found[-1]) not in _own:
        raise _another_job(folder)
    _refuse_another_model(folder, tables)
    _discard(entry for entry in _entries(folder) if _DRAFT.fullmatch(entry.name))
    draft = _new_draft(folder, _newest(folder) + 1)
    draft.mkdir(parents=True)
    (draft / MANIFEST).touch()
    return draft.name


def commit(draft: Path, manifest: Manifest, keep: int) -> str:
    folder = draft.parent
    # If another job has cleared this draft away, torch may have made it again, but without this file.
    with (draft / MANIFEST).open("r+b") as file:
        file.write(manifest.to_json().encode())
        file.flush()
        os.fsync(file.fileno())
    sync(draft)
    refuse_if_overtaken(draft)
    # Of two jobs that pass that check together, only one can have the name.
    final = draft.rename(folder / f"checkpoint-{_number_of_draft(draft):06}")
    _own.add(_identity(final))
    _last[folder.resolve()] = _Visit(final.resolve(), was_saved=True)
    sync(folder)
    _prune(folder, keep)
    return final.name


def refuse_if_overtaken(draft: Path) -> None:
    if _newest(draft.parent) >= _number_of_draft(draft):
        raise _another_job(draft.parent) from None
    if not (draft / MANIFEST).exists():
        raise InputError(
            f"{draft.parent}: this save's draft was removed, by hand or by another job that is saving here "
            "too; give each job a folder of its own"
        ) from None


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


def _refuse_another_model(folder: Path, tables: Collection[str]) -> None:
    """A sweep or a notebook has several models in one process."""
    last = _last.get(folder.resolve())
    manifest = _readable_manifest(last.checkpoint) if last and last.was_saved else None
    if manifest and (lost := [key for key in manifest.tables or () if key not in tables]):
        raise InputError(
            f"{folder}: it has the checkpoints of another model, with {lost[0]}, and they would be pruned; "
            "give each model a folder of its own. Nothing was changed"
        )


def _prune(folder: Path, keep: int) -> None:
    """The newest go first, so that a job that is killed meanwhile leaves none without its parent."""
    found = numbered(folder)
    if len(found) <= keep:
        return
    needed = {*found[-keep:], *_needed_after_divergence(folder)}
    for checkpoint in reversed(found):
        if checkpoint not in needed:
            _discard([checkpoint])
        elif (manifest := _readable_manifest(checkpoint)) is None:
            # It may build on any that are older.
            return
        elif manifest.parent:
            needed.add(folder / manifest.parent.name)


def _needed_after_divergence(folder: Path) -> set[Path | None]:
    """The last checkpoint with finite parameters, and the last whose optimizer state is finite too.

    Until there is such a one, those that do not say stay as well.
    """
    needed = {last_finite(folder)}
    for checkpoint in reversed(numbered(folder)):
        manifest = _readable_manifest(checkpoint)
        if manifest is None or not manifest.not_finite:
            needed.add(checkpoint)
        if manifest and manifest.not_finite == []:
            break
    return needed


def _readable_manifest(checkpoint: Path) -> Manifest | None:
    try:
        return Manifest.read(checkpoint)
    except InputError:
        return None


def _discard(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        # Renamed first, so that half of one is never taken for a checkpoint, or made into one.
        with suppress(FileNotFoundError):
            shutil.rmtree(entry.rename(_new_draft(entry.parent, 0)), ignore_errors=True)


def _identity(checkpoint: Path) -> tuple[Path, FileRecord | None]:
    """A folder may be emptied and filled again, so a name is not enough."""
    manifest = checkpoint / MANIFEST
    return checkpoint.resolve(), FileRecord.of(manifest) if manifest.is_file() else None


def _checkpoint_at(path: Path) -> Path | None:
    if (path / MANIFEST).is_file() or (path / TORCH_METADATA).is_file():
        return path
    if found := numbered(path):
        return found[-1]
    is_ours = (_DRAFT.fullmatch(entry.name) or entry.name == "lost+found" for entry in _entries(path))
    if path.is_file() or not all(is_ours):
        raise InputError(f"{path}: not a checkpoint, and not empty; name another folder")
    return None


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if folder.is_dir() else []


def _newest(folder: Path) -> int:
    return max((int(each.name.removeprefix("checkpoint-")) for each in numbered(folder)), default=0)


def _new_draft(folder: Path, number: int) -> Path:
    return folder / f".coshard-saving-{number}-{uuid.uuid4().hex}"


def _number_of_draft(draft: Path) -> int:
    return int(draft.name.split("-")[2])


def _another_job(folder: Path) -> InputError:
    return InputError(
        f"{folder}: another job has saved {numbered(folder)[-1].name} here, and this one has not resumed "
        "from it; load it whole first, or give each job a folder of its own. Nothing was changed"
    )
