"""Results to stdout, progress and errors to stderr, and an exit status in place of a traceback."""

from __future__ import annotations

import codecs
import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from coshard.errors import CoshardError, InputError
from coshard.files.text import printable, write_text

if TYPE_CHECKING:
    from coshard.report.blocks import Passage

_INTERRUPTED = 130
_BAD_INPUT = 2
_SECONDS_BETWEEN_LINES = 3


def run(command: Callable[[], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII locale is nearly always an unset one, on a terminal or a log that takes UTF-8.
        encoding = "utf-8" if codecs.lookup(sys.stdout.encoding).name == "ascii" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
                command()
        finally:
            sys.stdout.flush()
    except CoshardError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except OSError as error:
        # Python flushes stdout once more at exit, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        say(f"error: {error.filename or 'output'}: {error.strerror or error}")
        sys.exit(_BAD_INPUT)


def say(message: str) -> None:
    # One write, so that the lines of several ranks do not mingle.
    sys.stderr.write("".join(printable(line) + "\n" for line in message.split("\n")))
    sys.stderr.flush()


def emit(text: str, path: Path | None = None) -> None:
    """Writes a file's content to `path`, or to stdout."""
    if path is None or str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
    else:
        write_text(path, text)


def emit_json(data: object, path: Path | None = None) -> None:
    from coshard.files.document import format_json

    emit(format_json(data, depth=2) + "\n", path)


def show_blocks(blocks: Iterable[Passage]) -> None:
    from rich.console import Console

    from coshard.report.blocks import for_terminal

    text = for_terminal(blocks)
    if sys.stdout.isatty():
        Console().print(text, soft_wrap=True)
    else:
        print(text.plain)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Says how far a long run is: in place on a terminal, and now and then in a log."""
    live, last = sys.stderr.isatty(), time.monotonic()

    def report(message: str) -> None:
        nonlocal last
        if live or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(printable(message), end="\x1b[K\r" if live else "\n", file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        print("\x1b[K" * live, end="", file=sys.stderr)


def refuse_to_overwrite(output: Path | None, *inputs: Path | str) -> None:
    for source in map(Path, inputs):
        if output is not None and output.exists() and source.exists() and output.samefile(source):
            raise InputError(f"{output}: this is an input of the command; write to another file")
