"""How kernels are compiled, and how they are run on as many threads as torch uses.

A kernel's last two arguments are `share` and `shares`: it does that share of the work, and no two shares
write the same value. Numba's own threads are not used, because they are unsafe across a fork.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coshard import schedule
from coshard.numba_cache import compile_and_keep
from coshard.upstream import WITHOUT_RUNTIME
from coshard_torch import primitives
from coshard_torch.primitives.data import array_of

Function = TypeVar("Function", bound=Callable[..., Any])
Array = NDArray[Any]
# One record of a table in `coshard.schedule.records`, whose fields Numba reads as attributes.
Record = Any

# Waking a thread takes about as long as working through this many values.
_LEAST_FOR_A_THREAD = 500_000
NO_FLOATS = np.empty(0, dtype=np.float32)
# Kernels cannot allocate, so their callers do.
_OPTIONS = WITHOUT_RUNTIME | {"error_model": "numpy"}
_SOURCES = tuple(Path(file).parent for file in (__file__, primitives.__file__, schedule.__file__))


def kernel(function: Function) -> Function:
    return cast(Function, compile_and_keep(function, _SOURCES, nogil=True, no_cfunc_wrapper=True, **_OPTIONS))


def helper(function: Function) -> Function:
    """A part of kernels, which is compiled into each that calls it."""
    compiled = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, compiled(function))


def shares_for(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // _LEAST_FOR_A_THREAD))


def run(function: Callable[..., None], shares: int, *arguments: object) -> None:
    others = [_pool(os.getpid()).submit(function, *arguments, share, shares) for share in range(1, shares)]
    try:
        function(*arguments, 0, shares)
    finally:
        for other in others:
            other.result()


@lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork. They start only when they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="coshard")


def floats(tensor: Tensor | None) -> Array:
    """Numba has no fp16, so those values are passed as their bits. A missing tensor is an empty array."""
    if tensor is None:
        return NO_FLOATS
    array = array_of(tensor)
    return array.view(np.uint16) if tensor.dtype == torch.float16 else array


@helper
def share_of(count: int, share: int, shares: int) -> range:
    return range(count * share // shares, count * (share + 1) // shares)
