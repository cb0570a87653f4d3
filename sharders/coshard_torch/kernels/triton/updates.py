"""`update`, and `apply`, which is its second half for replicas."""

import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.gradients import CHUNK, carried, gradients_at, sort_gradients, tile_of
from coshard_torch.kernels.triton.kernels import TILE, aligned, helper, kernel
from coshard_torch.kernels.triton.launching import (
    Launcher,
    blocks_of,
    record_and_turn,
    shape_for,
    span_of_program,
)
from coshard_torch.kernels.triton.optimizer import on_device, step_rows
from coshard_torch.kernels.triton.requests import Requests, row_alignment
from coshard_torch.kernels.triton.sorting import FIRST_KEY
from coshard_torch.primitives import tables as reference
from coshard_torch.primitives.data import Bags, Records, Storage, UpdateRule, Vectors

# An update holds whole rows in registers.
_WIDEST = 4096


def update(
    launcher: Launcher, storage: Storage, bags: Bags, replies: Records, gradients: Vectors, rule: UpdateRule
) -> None:
    if storage.shape.stacks[0].width > _WIDEST:
        reference.update(storage, bags, replies, gradients, rule)
        return
    requests = Requests.of(storage, bags, replies)
    if not requests.ids:
        return
    launcher.in_spans(
        _update,
        len(requests.ids),
        CHUNK.value,
        storage.weights,
        storage.momenta,
        storage.squares,
        on_device(rule, replies.device),
        *sort_gradients(launcher, storage, bags, requests, gradients),
        storage.tiles.tensor,
        len(storage.tiles),
        # Each id takes a load from both buffers, and so twice the registers.
        AHEAD=max(1, launcher.ids_ahead // 2),
        WEIGHTED=bags.weights is not None,
        ROWS_ALIGNED=row_alignment(storage),
        VECTORS_ALIGNED=requests.ALIGNED,
        **launcher.tiling(storage.tiles.host["width"], whole_rows=True)._asdict(),
    )


def apply(launcher: Launcher, storage: Storage, sums: Tensor, reads: Tensor, rule: UpdateRule) -> None:
    if storage.shape.stacks[0].width > _WIDEST:
        reference.apply(storage, sums, reads, rule)
        return
    tiles = storage.tiles.host
    tiling = launcher.tiling(tiles["width"], whole_rows=True)
    launcher.by_record(
        _apply,
        len(tiles),
        blocks_of(tiles["rows"].max(), tiling.rows),
        storage.weights,
        storage.momenta,
        storage.squares,
        on_device(rule, sums.device),
        storage.tiles.tensor,
        sums,
        reads,
        COUNTS_READS=len(reads) > 0,
        ALIGNED=row_alignment(storage),
        VALUES=tiling.VALUES,
        COLUMNS=tiling.COLUMNS,
    )


@kernel
def _update(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    rule: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.int64,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    carries: tl.tensor,
    widest: tl.int64,
    tiles: tl.tensor,
    tile_count: tl.int64,
    AHEAD: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
    VECTORS_ALIGNED: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHAPES: tl.constexpr,
) -> None:
    """A round is for one tile's ids in one chunk."""
    first, stop = span_of_program(count, CHUNK)
    while first < stop:
        tile = tile_of(tiles, tile_count, tl.load(keys + first))
        at = first + tl.arange(0, CHUNK)
        in_chunk = at < tl.minimum((first // CHUNK + 1) * CHUNK, count)
        key = tl.load(keys + at, in_chunk, other=0)
        in_tile = in_chunk & (key - FIRST_KEY < tl.load(tile + TILE.first_row) + tl.load(tile + TILE.rows))
        earlier = tl.load(keys + tl.maximum(at - 1, 0), in_chunk, other=0)
        begins_row = (in_tile & ((at == 0) | (key != earlier))).to(tl.int32)
        row_of_id = tl.where(in_tile, tl.cumsum(begins_row, 0) - 1, CHUNK)
        row_count = tl.sum(begins_row)
        end = first + tl.maximum(tl.sum(in_tile.to(tl.int32)), 1)
        own_shape = tl.where(row_count > 0, shape_for(tl.load(tile + TILE.width), COLUMNS, SHAPES), -1)
        for shape in tl.static_range(SHAPES):
            if own_shape == shape:
                _update_rows(
                    weights,
                    momenta,
                    squares,
                    rule,
                    keys,
                    order,
                    count,
                    places,
                    id_weights,
                    arena,
                    output,
                    carries,
                    widest,
                    tile,
                    first,
                    end,
                    row_of_id,
                    row_count,
                    AHEAD,
                    WEIGHTED,
                    ROWS_ALIGNED,
                    VECTORS_ALIGNED,
                    VALUES // (COLUMNS >> 2 * shape),
                    COLUMNS >> 2 * shape,
                )
        first = end


@helper
def _update_rows(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    rule: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    carries: tl.tensor,
    widest: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    row_of_id: tl.tensor,
    row_count: tl.tensor,
    AHEAD: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
    VECTORS_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows that begin between `first` and `stop` of the sorted order, where `row_of_id` numbers them."""
    column = tl.arange(0, COLUMNS)
    width = aligned(tl.load(tile + TILE.width), ROWS_ALIGNED)
    rest_of_last = carried(
        keys, count, carries, aligned(widest, ROWS_ALIGNED), stop, width, ROWS * 2 * AHEAD, COLUMNS
    )
    for start in range(0, row_count, ROWS):
        number = start + tl.arange(0, ROWS)
        is_row = number < row_count
        first_id = first + tl.sum((row_of_id[None, :] < number[:, None]).to(tl.int32), 1)
        length = tl.where(is_row, tl.sum((row_of_id[None, :] == number[:, None]).to(tl.int32), 1), 0)
        sums = tl.where((number == row_count - 1)[:, None], rest_of_last[None, :], 0.0)
        for term in range(0, tl.max(length), AHEAD):
            for ahead in tl.static_range(AHEAD):
                sums += gradients_at(
                    order,
                    places,
                    id_weights,
                    arena,
                    output,
                    first_id + term + ahead,
                    term + ahead < length,
                    column,
                    width,
                    WEIGHTED,
                    VECTORS_ALIGNED,
                )
        row = tl.load(keys + tl.where(is_row, first_id, first)).to(tl.int64) - FIRST_KEY
        at = aligned(tl.load(tile + TILE.origin) + row * width, ROWS_ALIGNED)
        step_rows(weights, momenta, squares, rule, row, at, width, is_row, is_row, sums, at, COLUMNS)


@kernel
def _apply(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    rule: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    reads: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    COUNTS_READS: tl.constexpr,
    ALIGNED: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = VALUES // COLUMNS
    number, turn = record_and_turn(first_program, turns)
    tile = tiles + number * TILE.words
    column = tl.arange(0, COLUMNS)[None, :]
    height = tl.load(tile + TILE.rows)
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    for first in range(turn * ROWS, height, turns * ROWS):
        in_tile = first + tl.arange(0, ROWS)
        row = tl.load(tile + TILE.first_row) + in_tile
        is_row = in_tile < height
        moves = is_row
        if COUNTS_READS:
            moves = tl.load(reads + row, is_row, other=0.0) != 0
        at = aligned(tl.load(tile + TILE.origin) + row * width, ALIGNED)
        gradient = tl.load(sums + at[:, None] + column, is_row[:, None] & (column < width), other=0.0)
        step_rows(
            weights, momenta, squares, rule, row, at, width, is_row, moves, gradient, in_tile * width, COLUMNS
        )
