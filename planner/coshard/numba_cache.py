"""Keeps what Numba compiles on disk, for as long as its sources stay the same."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


def compile_and_keep(function: Callable[..., Any], folders: tuple[Path, ...], **options: Any) -> Any:
    """`folders` have the modules whose helpers, types and constants the function uses.

    Numba itself notices a change only in the function's own file, so after an upgrade it would run stale
    code, or fail on a type that was renamed. It names its files after the function, so the name gets a
    checksum.
    """
    function.__qualname__ += f"_{_checksum(folders):08x}"
    compiled = numba.njit(**options)(function)
    # In a read-only container Numba finds no folder for its cache, and then compiles at every start.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@cache
def _checksum(folders: tuple[Path, ...]) -> int:
    return zlib.crc32(
        b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    )
