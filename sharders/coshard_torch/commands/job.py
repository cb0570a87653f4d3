"""What every command under torchrun shares: its flags, joining the job, and ending without a traceback."""

from __future__ import annotations

import ctypes
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Option

from coshard.cli.console import run, say
from coshard_torch import comm
from coshard_torch.transport.post import LOST_PEER

DeviceName = Annotated[
    str | None, Option("--device", help="cpu, cuda, npu or a plug-in. [default: the best found]")
]
Timeout = Annotated[float, Option(min=1, help="Seconds to wait for a dead or frozen rank.")]

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LOST_RANK = re.compile(r"Timed out|timed out|Connection (closed|reset)|Broken pipe|Read error|[Tt]imeout")


def main(command: Callable[..., None], name: str, launcher: str = "torchrun ...") -> None:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(command)
    quiet_torchrec()
    run(lambda: app(prog_name=f"{launcher} -m coshard_torch.{name}"))


def quiet_torchrec() -> None:
    """TorchRec's warnings about its own use of torch are nothing that a user can act on."""
    warnings.filterwarnings("ignore", category=FutureWarning, module="torchrec")
    for logger in ("root", "torch.fx._symbolic_trace"):
        logging.getLogger(logger).setLevel(logging.ERROR)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and a CPU step then spends up to half of its
    time faulting its buffers in again. Accelerators' allocators cache their blocks already.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def joined(device: str | None, timeout: float) -> Iterator[comm.Group]:
    try:
        if comm.init(device, timeout=timeout).type == "cpu":
            keep_freed_memory()
        yield comm.world()
    except RuntimeError as error:
        if (cause := explain_failure(error, timeout)) is None:
            raise
        say(f"error: rank {os.environ.get('RANK', 0)}: {cause}")
        sys.stdout.flush()
        # An orderly exit would wait for the failed collective once more.
        os._exit(1)
    finally:
        comm.release()


def explain_failure(error: RuntimeError, timeout: float) -> str | None:
    """What to tell the user of a failed collective, with the library's own words.

    None for any other error.
    """
    text = re.sub(r"^\[.*?\] ", "", str(error).strip())
    if _LOST_RANK.search(text) or LOST_PEER in text:
        return f"another rank died, or was silent for {timeout:g} s ({text})"
    if library := re.search("NCCL|HCCL", text):
        return f"{library[0]} failed: {text}"
    return None


def local_world_size(group: comm.Group) -> int:
    return group.local_size if group.size % group.local_size == 0 else 1
