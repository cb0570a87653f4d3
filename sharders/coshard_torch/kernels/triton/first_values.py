"""`renew`: each program looks at a few ids of one tile, and writes the rows of those that are new."""

import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.hashing import folded, mix
from coshard_torch.kernels.triton.kernels import FIRST_VALUES, MAP_RULE, TILE, aligned, helper, kernel
from coshard_torch.kernels.triton.launching import Launcher, blocks_of, record_and_turn
from coshard_torch.kernels.triton.requests import row_alignment
from coshard_torch.primitives import first_values as reference
from coshard_torch.primitives.data import FirstValues, Records, Resolved, Storage

_COLUMN_STRIDE = tl.constexpr(reference.COLUMN_STRIDE)
_FIRST_SHIFT, _SECOND_SHIFT = map(tl.constexpr, reference.DRAW_SHIFTS)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, reference.DRAW_FACTORS)
_DROPPED_BITS = tl.constexpr(32 - reference.FRACTION_BITS)
_FRACTIONS = tl.constexpr(2**reference.FRACTION_BITS)


def renew(
    launcher: Launcher, storage: Storage, first: FirstValues, rules: Records, ids: Tensor, resolved: Resolved
) -> None:
    tiling = launcher.tiling(storage.tiles.host["width"])
    launcher.by_record(
        _renew,
        len(rules) if len(ids) else 0,
        blocks_of(rules.host["ids"].max(), tiling.rows),
        storage.weights,
        storage.momenta,
        storage.squares,
        storage.tiles.tensor,
        rules.tensor,
        first.tiles.tensor,
        first.quantiles,
        ids,
        *resolved,
        ACCUMULATOR=float(first.accumulator),
        HAS_MOMENTA=len(storage.momenta) > 0,
        HAS_SQUARES=len(storage.squares) > 0,
        SQUARES_PER_ROW=0 < len(storage.squares) < len(storage.weights),
        ROWS=tiling.rows,
        COLUMNS=tiling.COLUMNS,
        ALIGNED=row_alignment(storage),
    )


@kernel
def _renew(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    tiles: tl.tensor,
    rules: tl.tensor,
    firsts: tl.tensor,
    quantiles: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    is_new: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    ACCUMULATOR: tl.constexpr,
    HAS_MOMENTA: tl.constexpr,
    HAS_SQUARES: tl.constexpr,
    SQUARES_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    number, turn = record_and_turn(first_program, turns)
    tile = tiles + number * TILE.words
    first = firsts + number * FIRST_VALUES.words
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    first_id = tl.load(rules + number * MAP_RULE.words + MAP_RULE.first_id)
    stop = first_id + tl.load(rules + number * MAP_RULE.words + MAP_RULE.ids)
    for start in range(first_id + turn * ROWS, stop, turns * ROWS):
        position = start + tl.arange(0, ROWS)
        is_row = tl.load(is_new + position, position < stop, other=0) != 0
        row = tl.load(rows + position, position < stop, other=tl.load(tile + TILE.first_row))
        bits = mix(tl.load(ids + position, position < stop, other=0) ^ tl.load(first + FIRST_VALUES.key))
        at = aligned(tl.load(tile + TILE.origin) + row * width, ALIGNED)
        if SQUARES_PER_ROW:
            tl.store(squares + row, ACCUMULATOR, is_row)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            here = at[:, None] + column
            exists = is_row[:, None] & (column < width)
            values = _drawn(first, quantiles, bits[:, None], column, exists)
            tl.store(weights + here, values.to(weights.dtype.element_ty), exists)
            if HAS_MOMENTA:
                tl.store(momenta + here, ACCUMULATOR, exists)
            if HAS_SQUARES and not SQUARES_PER_ROW:
                tl.store(squares + here, ACCUMULATOR, exists)


@helper
def _drawn(
    first: tl.tensor, quantiles: tl.tensor, bits: tl.tensor, column: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    in_table = (tl.load(first + FIRST_VALUES.first_column) + column).to(tl.int32)
    draws = bits.to(tl.int32) + in_table * _COLUMN_STRIDE
    draws = folded(draws, _FIRST_SHIFT, 32) * _FIRST_FACTOR
    draws = (folded(draws, _SECOND_SHIFT, 32) + (bits >> 32).to(tl.int32)) * _SECOND_FACTOR
    whole = (draws >> _DROPPED_BITS) & (_FRACTIONS - 1)
    intervals = tl.load(first + FIRST_VALUES.intervals).to(tl.float32)
    place = whole.to(tl.float32) / _FRACTIONS * intervals
    below = tl.floor(place)
    lower = quantiles + tl.load(first + FIRST_VALUES.first_quantile) + below.to(tl.int64)
    low = tl.load(lower, exists, other=0.0)
    return low + (tl.load(lower + 1, exists, other=0.0) - low) * (place - below)
