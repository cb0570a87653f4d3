"""Whole rows of a flat array: `width` values from `at` on."""

from typing import Any

import numpy as np

from coshard_torch.kernels.numba.kernels import Array, helper
from coshard_torch.kernels.numba.simd import LANES, address, load, prefetch, spread, store, stream

_LINE_BYTES = 64
# The fp32 values of a cache line.
LINE = 2 * LANES
# A larger buffer has left the caches before it is read.
_MOST_CACHED_BYTES = 8 * 2**20


@helper
def clear_row(target: Array, at: int, width: int) -> None:
    for column in range(0, width, LANES):
        store(target, at + column, width - column, spread(0.0))


@helper
def put_row(
    target: Array,
    at: int,
    source: Array,
    source_at: int,
    width: int,
    factor: np.float32,
    adds: bool,
    coming: Array,
    coming_at: int,
) -> None:
    """Writes a row of `source`, times `factor`, over one of `target`; or, if it `adds`, on top of it.

    Meanwhile it prefetches a row of `coming`. A burst of prefetches would fill the processor's queue and
    stall.
    """
    factors = spread(factor)
    whole_lines = width & -LINE
    for column in range(0, whole_lines, LINE):
        prefetch(coming, coming_at + column)
        _put_values(target, at + column, source, source_at + column, LANES, factors, adds)
        _put_values(target, at + column + LANES, source, source_at + column + LANES, LANES, factors, adds)
    for column in range(whole_lines, width, LANES):
        prefetch(coming, coming_at + column)
        _put_values(target, at + column, source, source_at + column, width - column, factors, adds)


@helper
def _put_values(
    target: Array, at: int, source: Array, source_at: int, left: int, factors: Any, adds: bool
) -> None:
    values = load(source, source_at, left) * factors
    store(target, at, left, values + load(target, at, left) if adds else values)


@helper
def can_stream(target: Array, at: int, stride: int, width: int) -> bool:
    """Whether these rows are whole cache lines of a large buffer."""
    spans = address(target, at) | stride * target.itemsize | width * target.itemsize
    return spans % _LINE_BYTES == 0 and len(target) * target.itemsize > _MOST_CACHED_BYTES


@helper
def stream_row(
    target: Array, at: int, source: Array, source_at: int, width: int, factor: np.float32, coming_at: int
) -> None:
    """As `put_row`, but the processor does not first read the lines that it is about to overwrite."""
    factors = spread(factor)
    for column in range(0, width, LINE):
        prefetch(source, coming_at + column)
        stream(target, at + column, load(source, source_at + column, LANES) * factors)
        stream(target, at + column + LANES, load(source, source_at + column + LANES, LANES) * factors)


@helper
def prefetch_row(source: Array, at: int, width: int) -> None:
    for column in range(0, width, _LINE_BYTES // source.itemsize):
        prefetch(source, at + column)


@helper
def rows_ahead(width: int) -> int:
    """How early to prefetch, so that a few dozen cache lines are always on their way."""
    return min(32, max(4, 1024 // width))
