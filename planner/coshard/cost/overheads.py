"""Work that is done once in a step, however many tables need it: launches, host waits and collectives."""

from collections.abc import Hashable
from typing import NamedTuple


class Overhead(NamedTuple):
    """Tables that have equal overheads share one. `owner` tells apart those that are not shared.

    `calls` are what a calibration's `stack` rate is paid for. `headers` are the collectives among
    `collectives` that carry only counts, and so cost their latency alone.

    The device takes a fixed time over a call, however little it is given. `kernels` has the phase of each
    such call, and `sorts` that of each sort, which is a long chain of small kernels.

    It is paid for each micro-batch, except what is for the update. `is_for_update` says that all of it is.
    """

    name: str
    owner: Hashable
    launches: int = 0
    waits: int = 0
    collectives: int = 0
    headers: int = 0
    calls: int = 0
    kernels: tuple[str, ...] = ()
    sorts: tuple[str, ...] = ()
    is_for_update: bool = False
