"""Whole rows of a flat array: `width` values from `at` on."""

import numpy as np

from coshard_torch.backends.numba.kernels import Array, helper
from coshard_torch.backends.numba.simd import LANES, load, prefetch, spread, store

_LINE_BYTES = 64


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
    for column in range(0, width, LANES):
        prefetch(coming, coming_at + column)
        values = load(source, source_at + column, width - column) * factors
        if adds:
            values = values + load(target, at + column, width - column)
        store(target, at + column, width - column, values)


@helper
def prefetch_row(source: Array, at: int, width: int) -> None:
    for column in range(0, width, _LINE_BYTES // source.itemsize):
        prefetch(source, at + column)


@helper
def rows_ahead(width: int) -> int:
    """How early to prefetch, so that a few dozen cache lines are always on their way."""
    return min(32, max(4, 1024 // width))
