"""Turns a failure of the file system on one rank into one error on all of them."""

from __future__ import annotations

import errno
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from coshard.errors import CoshardError
from coshard.files.quantities import format_bytes
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group

T = TypeVar("T")


def on_all_ranks(
    group: Group, path: Path, action: Callable[[], T], outcome: str = "No earlier checkpoint was changed"
) -> T:
    """Runs an action on the files at `path`. If it fails, `outcome` says what that leaves."""

    def attempt() -> T:
        try:
            return action()
        except (OSError, MemoryError, RuntimeError) as error:
            raise CoshardError(f"{path}: {_why(error, path)}. {outcome}") from None

    return together(group, attempt)


def _why(error: Exception, path: Path) -> str:
    if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return str(error) or "there is not enough memory"
    free = format_bytes(shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free)
    return f"the disk is full, or a quota is spent ({error}, with {free} free); make room, or save elsewhere"
