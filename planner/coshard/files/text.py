"""Text in and out: any common encoding in, UTF-8 out, and never half a file."""

import os
import unicodedata
import uuid
import warnings
from math import inf
from pathlib import Path

from coshard.errors import InputError
from coshard.limits import MAX_FILE_BYTES

StrPath = str | os.PathLike[str]

# Nearly any bytes pass for UTF-16, but a file of ours in that form has zeros, which no other has.
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def decode(data: bytes, origin: StrPath) -> tuple[str, str]:
    """The text and its encoding, which is a form of Unicode or Windows-1252."""
    from charset_normalizer import from_bytes

    encodings = _NARROW + _WIDE if b"\0" in data else _NARROW
    # Ids look like noise to the library, so no reading is ruled out for being too messy.
    readings = from_bytes(data, cp_isolation=encodings, threshold=inf, preemptive_behaviour=False)
    # They come best first, but on a few short ids the library can rank a garbled reading above valid UTF-8.
    found = min(readings, key=lambda each: each.encoding != "utf_8" or "\0" in str(each), default=None)
    if found is None:
        raise InputError(f"{origin}: this is not text in Unicode or Windows-1252; save the file as UTF-8")
    if not found.encoding.startswith("utf"):
        message = (
            "this is not Unicode, and is read as Windows-1252; if it is in another encoding, save it as UTF-8"
        )
        warnings.warn(f"{origin}: {message}", stacklevel=2)
    return str(found), found.encoding


def read_text(path: StrPath) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}); check the path") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB; is it the right file?"
        )
    text, _ = decode(data, path)
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file; save it as JSON, YAML or CSV, in UTF-8")
    # A DOS end-of-file mark, as `copy` leaves it.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def write_text(path: StrPath, text: str) -> None:
    """Replaces the file in one step, so that a failure leaves the old one as it was."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            # A pipe or a device cannot be replaced.
            target.write_text(text, encoding="utf-8")
        else:
            _replace(target.resolve(), text.encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it ({error.strerror}); free some space or choose another path"
        ) from None


def require_writable(path: StrPath) -> None:
    """For a command that would otherwise find out only after minutes of work."""
    folder = next(parent for parent in Path(path).absolute().parents if parent.exists())
    if Path(path).is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write it; choose another path")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".coshard-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
