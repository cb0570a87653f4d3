"""The memory in which a rank keeps its messages, so that the other ranks of its host can read them there."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from bisect import insort

import numpy as np
from numpy.typing import NDArray

from coshard.errors import CoshardError

Bytes = NDArray[np.uint8]
_ALIGNMENT = mmap.PAGESIZE
_ALLOCATIONS_BETWEEN_TRIMS = 1024


class Pool:
    """One file that has no name and lies in no file system, so nothing limits it and nothing outlives it.

    It is as large as the host's memory, and only the pages that have been written take any.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("coshard")
        weakref.finalize(self, os.close, self.descriptor)
        os.fchmod(self.descriptor, 0o600)
        os.ftruncate(self.descriptor, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._mapping = map_pool(self.descriptor, mmap.PROT_READ | mmap.PROT_WRITE)
        self._address = np.frombuffer(self._mapping, np.uint8).ctypes.data
        self._lock = threading.Lock()
        self._in_use: list[tuple[int, int]] = []
        # The garbage collector may add to this at any moment, even while the lock is held.
        self._freed: list[tuple[int, int]] = []
        self._allocations = 0
        self._recent_end = 0

    def allocate(self, size: int) -> Bytes:
        """The lowest gap that is large enough. It is taken until the array and all views of it are gone."""
        with self._lock:
            self._take_back_freed()
            start = 0
            for first, stop in self._in_use:
                if first - start >= size:
                    break
                start = stop
            block = start, start + size + -size % _ALIGNMENT
            if block[1] > len(self._mapping):
                raise CoshardError(
                    f"a message of {size:,} bytes does not fit in the host; use a smaller batch"
                )
            insort(self._in_use, block)
            self._recent_end = max(self._recent_end, block[1])
            self._allocations += 1
            if self._allocations % _ALLOCATIONS_BETWEEN_TRIMS == 0:
                # One large batch must not cost memory for the rest of the job.
                self._release_from(self._recent_end)
        array = np.frombuffer(self._mapping, np.uint8, size, start)
        weakref.finalize(array, self._freed.append, block).atexit = False
        return array

    def offset_of(self, array: Bytes) -> int | None:
        offset: int = array.ctypes.data - self._address
        return offset if 0 <= offset < len(self._mapping) else None

    def trim(self) -> None:
        """Gives back to the system what lies past the blocks in use, unless the pool is busy."""
        if self._lock.acquire(blocking=False):
            self._take_back_freed()
            self._release_from(0)
            self._lock.release()

    def _take_back_freed(self) -> None:
        while self._freed:
            self._in_use.remove(self._freed.pop())

    def _release_from(self, least: int) -> None:
        self._recent_end = self._in_use[-1][1] if self._in_use else 0
        if (start := max(least, self._recent_end)) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_REMOVE, start)


def map_pool(descriptor: int, access: int = mmap.PROT_READ) -> mmap.mmap:
    mapping = mmap.mmap(descriptor, 0, prot=access)
    # A core dump would otherwise touch every page.
    mapping.madvise(mmap.MADV_DONTDUMP)
    return mapping
