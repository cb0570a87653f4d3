"""Whole rows of a flat array: `width` values from `at` on."""

from coshard_torch.backends.numba.kernels import Array, helper
from coshard_torch.backends.numba.simd import LANES, load, prefetch, spread, store

_LINE_BYTES = 64


@helper
def clear_row(target: Array, at: int, width: int) -> None:
    for column in range(0, width, LANES):
        store(target, at + column, width - column, spread(0.0))


@helper
def put_row(target: Array, at: int, source: Array, source_at: int, width: int, factor: float, adds: bool) -> None:
    """Writes a row of `source`, times `factor`, over one of `target`; or, if it `adds`, on top of it."""
    factors = spread(factor)
    if adds:
        for column in range(0, width, LANES):
            left = width - column
            term = load(source, source_at + column, left) * factors
            store(target, at + column, left, load(target, at + column, left) + term)
    else:
        for column in range(0, width, LANES):
            store(target, at + column, width - column, load(source, source_at + column, width - column) * factors)


@helper
def prefetch_row(source: Array, at: int, width: int) -> None:
    for column in range(0, width, _LINE_BYTES // source.itemsize):
        prefetch(source, at + column)


@helper
def rows_ahead(width: int) -> int:
    """How early to prefetch, so that a few dozen cache lines are always on their way."""
    return min(32, max(4, 1024 // width))
