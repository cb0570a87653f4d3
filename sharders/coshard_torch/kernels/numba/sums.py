"""The sum of many rows. It is kept in registers, so each row costs only its loads."""

from typing import Any

import numpy as np

from coshard_torch.kernels.numba.kernels import Array, helper
from coshard_torch.kernels.numba.rows import LINE
from coshard_torch.kernels.numba.simd import LANES, load, prefetch, spread, store, stream

# A cache line of fp32, as two vectors.
Line = tuple[Any, Any]


@helper
def sum_rows(
    target: Array,
    at: int,
    width: int,
    streams: bool,
    source: Array,
    origin: int,
    stride: int,
    rows: Array,
    factors: Array,
    first: int,
    stop: int,
    ahead: int,
) -> None:
    """Of `rows[first:stop]`, times their `factors` if there are any. Row r starts at `origin + r * stride`.

    Meanwhile it prefetches the rows that stand `ahead` places later. The columns are summed a few at a time.
    """
    last = len(rows) - 1
    zeros = spread(0.0), spread(0.0)
    column = 0
    while column + 4 * LINE <= width:
        a = b = c = d = zeros
        for index in range(first, stop):
            here = origin + column + rows[index] * stride
            soon = origin + column + rows[min(index + ahead, last)] * stride
            factor = spread(factor_of(factors, index))
            a = _plus(a, source, here, factor, soon)
            b = _plus(b, source, here + LINE, factor, soon + LINE)
            c = _plus(c, source, here + 2 * LINE, factor, soon + 2 * LINE)
            d = _plus(d, source, here + 3 * LINE, factor, soon + 3 * LINE)
        _put(target, at + column, a, streams)
        _put(target, at + column + LINE, b, streams)
        _put(target, at + column + 2 * LINE, c, streams)
        _put(target, at + column + 3 * LINE, d, streams)
        column += 4 * LINE
    while column + LINE <= width:
        a = zeros
        for index in range(first, stop):
            soon = origin + column + rows[min(index + ahead, last)] * stride
            a = _plus(
                a, source, origin + column + rows[index] * stride, spread(factor_of(factors, index)), soon
            )
        _put(target, at + column, a, streams)
        column += LINE
    while column < width:
        rest = spread(0.0)
        for index in range(first, stop):
            prefetch(source, origin + column + rows[min(index + ahead, last)] * stride)
            values = load(source, origin + column + rows[index] * stride, width - column)
            rest = rest + values * spread(factor_of(factors, index))
        store(target, at + column, width - column, rest)
        column += LANES


@helper
def factor_of(factors: Array, index: int) -> np.float32:
    return factors[index] if len(factors) else np.float32(1)


@helper
def _plus(line: Line, source: Array, at: int, factor: Any, soon_at: int) -> Line:
    prefetch(source, soon_at)
    return line[0] + load(source, at, LANES) * factor, line[1] + load(source, at + LANES, LANES) * factor


@helper
def _put(target: Array, at: int, line: Line, streams: bool) -> None:
    if streams:
        stream(target, at, line[0])
        stream(target, at + LANES, line[1])
    else:
        store(target, at, LANES, line[0])
        store(target, at + LANES, LANES, line[1])
