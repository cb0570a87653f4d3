"""Adds up each row's gradients, in a fixed order and without atomics.

A store's ids are sorted by row, and the sorted order is cut into *chunks*. A row belongs to the chunk that
has its first id. Each later chunk sums its share of the row into a *carry* beforehand, all at once, so that
a row that is read a million times is not left to one program:

    sorted rows   │ 2 5 5 5 │ 5 5 5 5 │ 5 5 7 8 │
    summed in       ▲ └─┬─┘   └──┬──┘   └┬┘ ▲ ▲
                    chunk 0   carry 1  carry 2, chunk 2
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import REPLY, TILE, aligned, helper, kernel, last_at_most
from coshard_torch.kernels.triton.launching import Launcher, blocks_of, span_of_program
from coshard_torch.kernels.triton.requests import (
    Requests,
    buffers_of,
    row_alignment,
    times_weights,
    weights_of,
)
from coshard_torch.kernels.triton.sorting import FIRST_KEY, key_type, sort_keys
from coshard_torch.primitives.data import Bags, Storage, Vectors

CHUNK = tl.constexpr(64)


class SortedGradients(NamedTuple):
    """`keys` rise, and `order` says which id each is for. That id's gradient is at `places[id] >> 1`, in
    the output if the lowest bit is set, and else in the arena. Each carry has room for the `widest` row.
    """

    keys: Tensor
    order: Tensor
    count: int  # type: ignore[assignment]
    places: Tensor
    id_weights: Tensor
    arena: Tensor
    output: Tensor
    carries: Tensor
    widest: int


def sort_gradients(
    launcher: Launcher, storage: Storage, bags: Bags, requests: Requests, gradients: Vectors
) -> SortedGradients:
    count = len(requests.ids)
    keys = bags.rows.new_empty(count, dtype=key_type(storage.shape.rows))
    places = bags.rows.new_empty(count)
    launcher.in_spans(
        _list,
        count,
        launcher.ids_at_once,
        requests.replies,
        len(requests.replies),
        len(requests.vectors),
        bags.rows,
        bags.offsets,
        count,
        keys,
        places,
        AT_ONCE=launcher.ids_at_once,
    )
    widest = storage.shape.stacks[0].width
    found = SortedGradients(
        *sort_keys(launcher, keys, storage.shape.rows),
        count,
        places,
        weights_of(bags)[requests.ids.start :],
        *buffers_of(gradients),
        gradients.arena.new_empty(blocks_of(count, CHUNK.value) * widest),
        widest,
    )
    tiling = launcher.tiling(storage.tiles.host["width"])
    launcher.in_spans(
        _carry,
        count,
        CHUNK.value,
        *found,
        storage.tiles.tensor,
        len(storage.tiles),
        WEIGHTED=bags.weights is not None,
        ROWS_ALIGNED=row_alignment(storage),
        VECTORS_ALIGNED=requests.ALIGNED,
        ROWS=min(tiling.rows * launcher.ids_ahead, CHUNK.value),
        COLUMNS=tiling.COLUMNS,
    )
    return found


@kernel
def _list(
    replies: tl.tensor,
    reply_count: tl.int64,
    vector_count: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    count: tl.int64,
    keys: tl.tensor,
    places: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    first, stop = span_of_program(count, AT_ONCE)
    first_vector = tl.load(replies + REPLY.first_vector)
    first_id = tl.load(offsets + first_vector)
    for start in range(first, stop, AT_ONCE):
        at = start + tl.arange(0, AT_ONCE)
        is_id = at < stop
        vector = first_vector + last_at_most(offsets + first_vector, vector_count, first_id + at, 1)
        reply = (
            replies
            + last_at_most(replies + REPLY.first_vector, reply_count, vector, REPLY.words) * REPLY.words
        )
        in_reply = vector - tl.load(reply + REPLY.first_vector)
        place = tl.load(reply + REPLY.at) + in_reply * tl.load(reply + REPLY.stride)
        row = tl.load(rows + first_id + at, is_id, other=0)
        tl.store(keys + at, (row + FIRST_KEY).to(keys.dtype.element_ty), is_id)
        tl.store(places + at, 2 * place + tl.load(reply + REPLY.in_output), is_id)


@kernel
def _carry(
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
    WEIGHTED: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
    VECTORS_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, stop = span_of_program(count, CHUNK)
    for chunk in range(tl.maximum(first, CHUNK), stop, CHUNK):
        key = tl.load(keys + chunk)
        if tl.load(keys + chunk - 1) == key:
            in_chunk = chunk + tl.arange(0, CHUNK)
            end = chunk + tl.sum((tl.load(keys + in_chunk, in_chunk < count, other=0) == key).to(tl.int32))
            width = aligned(tl.load(tile_of(tiles, tile_count, key) + TILE.width), ROWS_ALIGNED)
            carry = aligned(chunk // CHUNK * widest, ROWS_ALIGNED)
            for first_column in range(0, width, COLUMNS):
                column = first_column + tl.arange(0, COLUMNS)
                sums = tl.zeros((COLUMNS,), tl.float32)
                for start in range(chunk, end, ROWS):
                    at = start + tl.arange(0, ROWS)
                    values = gradients_at(
                        order,
                        places,
                        id_weights,
                        arena,
                        output,
                        at,
                        at < end,
                        column,
                        width,
                        WEIGHTED,
                        VECTORS_ALIGNED,
                    )
                    sums += tl.sum(values, 0)
                tl.store(carries + carry + column, sums, column < width)


@helper
def tile_of(tiles: tl.tensor, tile_count: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tiles + last_at_most(tiles + TILE.first_row, tile_count, key - FIRST_KEY, TILE.words) * TILE.words


@helper
def gradients_at(
    order: tl.tensor,
    places: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    at: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    WEIGHTED: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The weighted gradients of the ids at these places of the sorted order, and zeros for the others."""
    position = tl.load(order + tl.where(exists, at, 0), exists, other=0)
    place = tl.load(places + position, exists, other=0)
    in_output = (place & 1) == 1
    is_value = exists[:, None] & (column < width)[None, :]
    in_arena = aligned(tl.where(in_output, 0, place >> 1), ALIGNED)[:, None] + column[None, :]
    beside_it = aligned(tl.where(in_output, place >> 1, 0), ALIGNED)[:, None] + column[None, :]
    values = tl.load(arena + in_arena, is_value & ~in_output[:, None], other=0.0)
    values += tl.load(output + beside_it, is_value & in_output[:, None], other=0.0)
    return times_weights(values, id_weights + position, exists, WEIGHTED)


@helper
def carried(
    keys: tl.tensor,
    count: tl.tensor,
    carries: tl.tensor,
    widest: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What later chunks hold for the row of the id before `first`: nothing, unless a chunk ends there."""
    column = tl.arange(0, COLUMNS)[None, :]
    key = tl.load(keys + first - 1)
    sums = tl.zeros((COLUMNS,), tl.float32)
    while (first < count) & (tl.load(keys + tl.minimum(first, count - 1)) == key):
        at = first + tl.arange(0, ROWS) * CHUNK
        goes_on = (at < count) & (tl.load(keys + tl.minimum(at, count - 1)) == key)
        carry = tl.where(goes_on, at // CHUNK, 0) * widest
        sums += tl.sum(
            tl.load(carries + carry[:, None] + column, goes_on[:, None] & (column < width), other=0.0), 0
        )
        first += ROWS * CHUNK
    return sums
