"""`renew`, row by row."""

from typing import Any

import numpy as np
from torch import Tensor

from coshard_torch.kernels.numba.hashing import mix
from coshard_torch.kernels.numba.kernels import Array, floats, helper, kernel, run, share_of, shares_for
from coshard_torch.kernels.numba.rows import put_row, rows_ahead
from coshard_torch.kernels.numba.simd import (
    FLOATS,
    INT,
    INTS,
    LANES,
    SIMD,
    in_all_lanes,
    operation,
    prefetch,
    spread,
    store,
)
from coshard_torch.primitives.data import FirstValues, Records, Resolved, Storage
from coshard_torch.primitives.first_values import COLUMN_STRIDE, DRAW_FACTORS, DRAW_SHIFTS, FRACTION_BITS


def renew(storage: Storage, first: FirstValues, rules: Records, ids: Tensor, resolved: Resolved) -> None:
    positions = np.flatnonzero(resolved.is_new.numpy())
    edges = np.append(positions.searchsorted(rules.host["first_id"]), len(positions))
    widest = storage.shape.stacks[0].width
    shares = shares_for(len(positions) * widest)
    state = floats(storage.weights), storage.momenta.numpy(), storage.squares.numpy()
    described = storage.tiles.host, first.tiles.host, first.quantiles.numpy(), float(first.accumulator)
    new = ids.numpy()[positions], resolved.rows.numpy()[positions], edges
    run(_renew, shares, *state, *described, *new, np.empty((shares, widest), np.float32))


@kernel
def _renew(
    weights: Array,
    momenta: Array,
    squares: Array,
    tiles: Array,
    firsts: Array,
    quantiles: Array,
    accumulator: float,
    ids: Array,
    rows: Array,
    edges: Array,
    scratch: Array,
    share: int,
    shares: int,
) -> None:
    """Tile `t` has the `ids` and `rows` from `edges[t]` to the next edge."""
    values = scratch[share]
    squares_per_row = 0 < len(squares) < len(weights)
    for number in range(len(tiles)):
        first = firsts[number]
        origin = tiles[number].origin
        width = tiles[number].width
        own = quantiles[first.first_quantile :]
        low = spread(own[0])
        span = spread(own[1] - own[0])
        for counted in share_of(edges[number + 1] - edges[number], share, shares):
            index = edges[number] + counted
            bits = mix(ids[index] ^ first.key)
            soon_row = rows[min(index + rows_ahead(width), edges[number + 1] - 1)]
            at = origin + rows[index] * width
            soon_at = origin + soon_row * width
            if first.intervals == 1:
                for column in range(0, width, LANES):
                    prefetch(weights, soon_at + column)
                    drawn = low + span * _fractions(bits, first.first_column + column)
                    store(weights, at + column, width - column, drawn)
            else:
                _draw(values, width, bits, first.first_column, own, first.intervals)
                put_row(weights, at, values, 0, width, np.float32(1), False, weights, soon_at)
            _fill(momenta, at, width if len(momenta) else 0, accumulator, soon_at)
            if squares_per_row:
                _fill(squares, rows[index], 1, accumulator, soon_row)
            elif len(squares):
                _fill(squares, at, width, accumulator, soon_at)


@helper
def _draw(values: Array, width: int, bits: int, first_column: int, quantiles: Array, intervals: int) -> None:
    for column in range(0, width, LANES):
        store(
            values, column, width - column, _fractions(bits, first_column + column) * spread(float(intervals))
        )
    for column in range(width):
        below = np.int32(values[column])
        rise = quantiles[below + 1] - quantiles[below]
        values[column] = quantiles[below] + rise * (values[column] - np.float32(below))


@helper
def _fill(state: Array, at: int, width: int, value: float, soon_at: int) -> None:
    for column in range(0, width, LANES):
        prefetch(state, soon_at + column)
        store(state, at + column, width - column, spread(value))


@operation(SIMD)
def _fractions(builder: Any, bits: Any, first_column: Any) -> Any:
    """`_fractions(bits, first column)`, for eight columns, as `primitives.first_values` defines them."""
    low = in_all_lanes(builder, builder.trunc(bits, INT))
    high = in_all_lanes(builder, builder.trunc(builder.lshr(bits, bits.type(32)), INT))
    column = in_all_lanes(builder, builder.trunc(first_column, INT))

    def folded(draws: Any, shift: int) -> Any:
        return builder.xor(draws, builder.lshr(draws, INTS(shift)))

    columns = builder.add(column, INTS(list(range(LANES))))
    draws = builder.add(low, builder.mul(columns, INTS(COLUMN_STRIDE)))
    draws = builder.mul(folded(draws, DRAW_SHIFTS[0]), INTS(DRAW_FACTORS[0]))
    draws = builder.mul(builder.add(folded(draws, DRAW_SHIFTS[1]), high), INTS(DRAW_FACTORS[1]))
    whole = builder.sitofp(builder.lshr(draws, INTS(32 - FRACTION_BITS)), FLOATS)
    return builder.fmul(whole, FLOATS(2.0**-FRACTION_BITS))
