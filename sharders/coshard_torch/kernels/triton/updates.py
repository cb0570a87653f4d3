"""`update`, and its two halves for replicas, `sum_gradients` and `apply`.

The update sorts a store's ids by row, and cuts the sorted order into *chunks*. The first id of each row adds
up the row's gradients within its own chunk. Later chunks add theirs to a *carry* beforehand, all at once, so
that a table of three rows is not left to three threads:

    sorted rows   │ 2 5 5 5 │ 5 5 5 5 │ 5 5 7 8 │
    summed by       ▲ └─┬─┘   └──────┬────┘ ▲ ▲
                    own own   the carry of chunk 0
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import (
    IDS_AT_ONCE,
    REPLY,
    TILE,
    Tiling,
    aligned,
    helper,
    kernel,
    last_at_most,
    launch,
    record_and_turn,
    turns_for,
)
from coshard_torch.kernels.triton.optimizer import on_device, step_rows
from coshard_torch.kernels.triton.requests import (
    gradient_at,
    ids_of,
    requests_of,
    tiling_of,
    times_weights,
    turns_at_ids,
)
from coshard_torch.primitives import tables as reference
from coshard_torch.primitives.data import Bags, Records, Storage, UpdateRule, Vectors

_CHUNK = 32
# An update holds whole rows in registers.
_WIDEST = 4096


def update(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, rule: UpdateRule) -> None:
    if storage.shape.stacks[0].width > _WIDEST:
        return reference.update(storage, bags, replies, gradients, rule)
    span = storage.shape.replies
    device = replies.device
    tiling = tiling_of(storage, replies, whole_rows=True)
    first, stop = bags.id_edges[[span.start, span.stop]].tolist()
    if first == stop:
        return None
    count = stop - first
    chunks = -(-(stop - first) // _CHUNK)
    turns = turns_at_ids(storage, bags, IDS_AT_ONCE)
    keys = bags.rows.new_empty(count, dtype=torch.int32 if storage.shape.rows <= 2**31 else torch.int64)
    tile_of_id = keys.new_empty(count, dtype=torch.int32)
    places = bags.rows.new_empty(count)
    tiles, own_replies, rows, offsets, weights = requests_of(storage, bags, replies)
    launch(
        _list,
        len(span) * turns,
        device,
        own_replies,
        rows,
        offsets,
        first,
        keys,
        tile_of_id,
        places,
        turns,
        IDS_AT_ONCE,
    )
    keys, order = keys.sort(stable=True)
    carries = gradients.arena.new_zeros(chunks * tiling.COLUMNS)
    given = keys, order, count, tiles, tile_of_id, places, weights[first:], *gradients, carries
    constants = bags.weights is not None, _CHUNK, *tiling
    launch(_carry, chunks - 1, device, *given, *constants)
    state = storage.weights, storage.momenta, storage.squares, on_device(rule, device)
    return launch(_update, -(-count // tiling.ROWS), device, *state, *given, *constants)


def sum_gradients(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor) -> None:
    tiling = tiling_of(storage, replies, whole_rows=False)
    turns = turns_at_ids(storage, bags, tiling.ROWS)
    given = *requests_of(storage, bags, replies), *gradients, turns, bags.weights is not None
    launch(_sum_gradients, len(storage.shape.replies) * turns, replies.device, sums, *given, *tiling)


def apply(storage: Storage, sums: Tensor, reads: Tensor, rule: UpdateRule) -> None:
    if storage.shape.stacks[0].width > _WIDEST:
        return reference.apply(storage, sums, reads, rule)
    tiles = storage.tiles.host
    tiling = storage.tiles.derived(
        Tiling, lambda: Tiling.of(tiles["width"], tiles["origin"], whole_rows=True)
    )
    turns = turns_for(len(tiles), tiles["rows"].max(), tiling.ROWS)
    state = storage.weights, storage.momenta, storage.squares, on_device(rule, sums.device)
    given = storage.tiles.tensor, sums, reads, turns, len(reads) > 0
    return launch(_apply, len(tiles) * turns, sums.device, *state, *given, *tiling)


@kernel
def _list(
    replies: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    first_of_store: tl.int64,
    keys: tl.tensor,
    tile_of_id: tl.tensor,
    places: tl.tensor,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """For each id: its row, its tile, and its gradient's place, which has the buffer in bit 0."""
    number, turn = record_and_turn(turns)
    reply = replies + number * REPLY.words
    first, stop = ids_of(reply, offsets)
    for start in range(first + turn * AT_ONCE, stop, turns * AT_ONCE):
        position = start + tl.arange(0, AT_ONCE)
        is_id = position < stop
        at = position - first_of_store
        tl.store(keys + at, tl.load(rows + position, is_id, other=0).to(keys.dtype.element_ty), is_id)
        tl.store(tile_of_id + at, tl.load(reply + REPLY.tile).to(tl.int32), is_id)
        tl.store(
            places + at, 2 * gradient_at(reply, offsets, position) + tl.load(reply + REPLY.in_output), is_id
        )


@helper
def _gradients(
    order: tl.tensor,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    at: tl.tensor,
    in_row: tl.tensor,
    exists: tl.tensor,
    WEIGHTED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The weighted gradients of the ids at these places of the sorted order."""
    position = tl.load(order + at, exists, other=0)
    place = tl.load(places + position, exists, other=0)
    source = aligned(place // 2, ALIGNED)[:, None] + tl.arange(0, COLUMNS)[None, :]
    in_output = place % 2 == 1
    values = tl.load(output + source, (exists & in_output)[:, None] & in_row, other=0.0)
    values += tl.load(arena + source, (exists & ~in_output)[:, None] & in_row, other=0.0)
    return times_weights(values, id_weights + position, exists, WEIGHTED)


@kernel
def _carry(
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.int64,
    tiles: tl.tensor,
    tile_of_id: tl.tensor,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    carries: tl.tensor,
    WEIGHTED: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    first = (tl.program_id(0).to(tl.int64) + 1) * CHUNK
    row = tl.load(keys + first)
    if tl.load(keys + first - 1) == row:
        tile = tiles + tl.load(tile_of_id + tl.load(order + first)) * TILE.words
        in_row = tl.arange(0, COLUMNS)[None, :] < aligned(tl.load(tile + TILE.width), ALIGNED)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, CHUNK, ROWS):
            at = first + start + tl.arange(0, ROWS)
            exists = tl.load(keys + at, at < tl.minimum(first + CHUNK, count), other=-1) == row
            sums += _gradients(
                order, places, id_weights, arena, output, at, in_row, exists, WEIGHTED, COLUMNS, ALIGNED
            )
        # Counted from -1, the last place with a smaller row is the place of this row's first id.
        head = last_at_most(keys, -1, first + 1, row - 1)
        tl.atomic_add(
            carries + head // CHUNK * COLUMNS + tl.arange(0, COLUMNS), tl.sum(sums, 0), sem="relaxed"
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
    tiles: tl.tensor,
    tile_of_id: tl.tensor,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    carries: tl.tensor,
    WEIGHTED: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    row = tl.load(keys + at, at < count, other=-1).to(tl.int64)
    is_head = (at < count) & (row != tl.load(keys + at - 1, (at > 0) & (at < count), other=-1))
    tile = tiles + tl.load(tile_of_id + tl.load(order + at, is_head, other=0), is_head, other=0) * TILE.words
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    next_chunk = (at // CHUNK + 1) * CHUNK
    in_row = column < width[:, None]
    goes_on = tl.load(keys + next_chunk, is_head & (next_chunk < count), other=-2) == row
    sums = tl.load(carries + (at // CHUNK * COLUMNS)[:, None] + column, goes_on[:, None] & in_row, other=0.0)
    exists = is_head
    while tl.max(exists.to(tl.int32)) > 0:
        sums += _gradients(
            order, places, id_weights, arena, output, at, in_row, exists, WEIGHTED, COLUMNS, ALIGNED
        )
        at += 1
        exists = tl.load(keys + at, exists & (at < tl.minimum(next_chunk, count)), other=-2) == row
    start = aligned(tl.load(tile + TILE.origin) + tl.maximum(row, 0) * width, ALIGNED)
    step_rows(weights, momenta, squares, rule, row, start, width, is_head, sums, start, COLUMNS)


@kernel
def _sum_gradients(
    sums: tl.tensor,
    tiles: tl.tensor,
    replies: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    turns: tl.int64,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    number, turn = record_and_turn(turns)
    reply = replies + number * REPLY.words
    tile = tiles + tl.load(reply + REPLY.tile) * TILE.words
    buffer = tl.where(tl.load(reply + REPLY.in_output) != 0, output, arena)
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    first, stop = ids_of(reply, offsets)
    for start in range(first + turn * ROWS, stop, turns * ROWS):
        position = start + tl.arange(0, ROWS)
        is_id = position < stop
        source = aligned(gradient_at(reply, offsets, position), ALIGNED)
        target = aligned(
            tl.load(tile + TILE.origin) + tl.load(rows + position, is_id, other=0) * width, ALIGNED
        )
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            exists = is_id[:, None] & (column < width)
            values = times_weights(
                tl.load(buffer + source[:, None] + column, exists, other=0.0),
                id_weights + position,
                is_id,
                WEIGHTED,
            )
            tl.atomic_add(sums + target[:, None] + column, values, exists, sem="relaxed")


@kernel
def _apply(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    rule: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    reads: tl.tensor,
    turns: tl.int64,
    COUNTS_READS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    number, turn = record_and_turn(turns)
    tile = tiles + number * TILE.words
    column = tl.arange(0, COLUMNS)[None, :]
    height = tl.load(tile + TILE.rows)
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    for first in range(turn * ROWS, height, turns * ROWS):
        in_tile = first + tl.arange(0, ROWS)
        row = tl.load(tile + TILE.first_row) + in_tile
        is_row = in_tile < height
        if COUNTS_READS:
            is_row = tl.load(reads + row, is_row, other=0.0) != 0
        start = aligned(tl.load(tile + TILE.origin) + row * width, ALIGNED)
        gradient = tl.load(sums + start[:, None] + column, is_row[:, None] & (column < width), other=0.0)
        step_rows(
            weights,
            momenta,
            squares,
            rule,
            row,
            start,
            row * 0 + width,
            is_row,
            gradient,
            in_tile * width,
            COLUMNS,
        )
