"""An incremental checkpoint, its parent, and so on back to a full one. They lie in one folder."""

from __future__ import annotations

from pathlib import Path

from coshard.errors import InputError
from coshard_torch.checkpoint.manifest import MANIFEST, Manifest, Parent

# A load reads and checks every link, and each keeps its room on the disk.
_MOST_INCREMENTS = 16
_MOST_SHARE_OF_FULL = 0.5


def parent_of(checkpoint: Path, parent: Parent) -> Path:
    path = checkpoint.resolve().with_name(parent.name)
    if not (path / MANIFEST).is_file():
        fault = "is missing" if not path.exists() else f"has lost its {MANIFEST}"
    elif Manifest.read(path).id != parent.id or path == checkpoint.resolve():
        fault = "has been replaced by another checkpoint"
    else:
        return path
    raise InputError(
        f"{checkpoint} has only what changed since {path}, which {fault}; restore that, or load an older "
        "checkpoint by its own path. Nothing was changed"
    )


def links_of(checkpoint: Path, manifest: Manifest) -> dict[Path, Manifest]:
    """The checkpoint and all that it needs, newest first."""
    links = {checkpoint: manifest}
    while manifest.parent:
        checkpoint = parent_of(checkpoint, manifest.parent)
        manifest = links[checkpoint] = Manifest.read(checkpoint)
    return links


def can_extend(checkpoint: Path) -> bool:
    """Whether its chain is all there, and is not yet so costly that a full checkpoint is due."""
    try:
        links = links_of(checkpoint, Manifest.read(checkpoint))
        is_whole = all(
            (path / name).stat().st_size == record.size
            for path, manifest in links.items()
            for name, record in manifest.files.items()
        )
    except (InputError, OSError):
        return False
    if not links[checkpoint].id:
        # Version 1 does not describe its tables.
        return False
    *increments, full = (sum(file.size for file in each.files.values()) for each in links.values())
    return is_whole and len(increments) < _MOST_INCREMENTS and sum(increments) < _MOST_SHARE_OF_FULL * full
