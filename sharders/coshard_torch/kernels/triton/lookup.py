"""`look_up` and `sum_gradients`, as one kernel that runs either way.

Each program takes a span of a store's bags, several at once and several ids ahead. Replicas are small and
many, so their gradients are added atomically, which spares them a sort. The last bits of those sums can
differ from run to run, so under `torch.use_deterministic_algorithms` they are left to the reference.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import (
    REPLY,
    TILE,
    aligned,
    helper,
    kernel,
    last_at_most,
    load_either,
)
from coshard_torch.kernels.triton.launching import Launcher, is_nvidia, shape_for, span_of_program
from coshard_torch.kernels.triton.requests import Requests, row_alignment, times_weights, weights_of
from coshard_torch.primitives import tables as reference
from coshard_torch.primitives.data import Bags, Records, Storage, Vectors


def look_up(launcher: Launcher, storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> None:
    _run(launcher, storage, bags, replies, vectors, storage.weights, forward=True)


def sum_gradients(
    launcher: Launcher, storage: Storage, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor
) -> None:
    if torch.are_deterministic_algorithms_enabled():
        reference.sum_gradients(storage, bags, replies, gradients, sums)
    else:
        _run(launcher, storage, bags, replies, gradients, sums, forward=False)


def _run(
    launcher: Launcher,
    storage: Storage,
    bags: Bags,
    replies: Records,
    vectors: Vectors,
    table: Tensor,
    forward: bool,
) -> None:
    requests = Requests.of(storage, bags, replies)
    tiling = launcher.tiling(storage.tiles.host["width"])
    # The narrowest shape has the most rows, and a span must be able to fill it.
    at_once = tiling.rows << 2 * (tiling.SHAPES - 1)
    alignment = row_alignment(storage)
    # Rows that are out of line need an address for each value, and so more registers.
    is_limited = forward and alignment > 1 and is_nvidia(table.device)
    launcher.in_spans(
        _look_up,
        len(requests.vectors),
        at_once,
        table,
        storage.tiles.tensor,
        requests.replies,
        len(requests.replies),
        len(requests.vectors),
        bags.rows,
        bags.offsets,
        weights_of(bags),
        *vectors,
        FORWARD=forward,
        AT_ONCE=at_once,
        AHEAD=launcher.ids_ahead,
        WEIGHTED=bags.weights is not None,
        ROWS_ALIGNED=alignment,
        VECTORS_ALIGNED=requests.ALIGNED,
        **tiling._asdict(),
        **({"maxnreg": launcher.lookup_registers} if is_limited else {}),
    )


@kernel
def _look_up(
    table: tl.tensor,
    tiles: tl.tensor,
    replies: tl.tensor,
    reply_count: tl.int64,
    vector_count: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    FORWARD: tl.constexpr,
    AT_ONCE: tl.constexpr,
    AHEAD: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
    VECTORS_ALIGNED: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHAPES: tl.constexpr,
) -> None:
    first, stop = span_of_program(vector_count, AT_ONCE)
    first += tl.load(replies + REPLY.first_vector)
    stop += tl.load(replies + REPLY.first_vector)
    number = last_at_most(replies + REPLY.first_vector, reply_count, first, REPLY.words)
    while first < stop:
        reply = replies + number * REPLY.words
        tile = tiles + tl.load(reply + REPLY.tile) * TILE.words
        end = tl.minimum(stop, tl.load(reply + REPLY.first_vector) + tl.load(reply + REPLY.vectors))
        own_shape = shape_for(tl.load(tile + TILE.width), COLUMNS, SHAPES)
        for shape in tl.static_range(SHAPES):
            if own_shape == shape:
                _pool(
                    table,
                    tile,
                    reply,
                    first,
                    end,
                    rows,
                    offsets,
                    id_weights,
                    arena,
                    output,
                    FORWARD,
                    AHEAD,
                    WEIGHTED,
                    ROWS_ALIGNED,
                    VECTORS_ALIGNED,
                    VALUES // (COLUMNS >> 2 * shape),
                    COLUMNS >> 2 * shape,
                )
        first = end
        number += 1


@helper
def _pool(
    table: tl.tensor,
    tile: tl.tensor,
    reply: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
    FORWARD: tl.constexpr,
    AHEAD: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS_ALIGNED: tl.constexpr,
    VECTORS_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rank's vectors from `first` to `stop`, which are all in this reply."""
    origin = tl.load(tile + TILE.origin)
    width = aligned(tl.load(tile + TILE.width), ROWS_ALIGNED)
    first_row = tl.load(tile + TILE.first_row)
    stride = tl.load(reply + REPLY.stride)
    vectors_origin = tl.load(reply + REPLY.at) - tl.load(reply + REPLY.first_vector) * stride
    in_output = tl.load(reply + REPLY.in_output) != 0
    for start in range(first, stop, ROWS):
        vector = start + tl.arange(0, ROWS)
        is_vector = vector < stop
        first_id = tl.load(offsets + vector, is_vector, other=0)
        length = tl.load(offsets + vector + 1, is_vector, other=0) - first_id
        longest = tl.max(length)
        target = aligned(vectors_origin + vector * stride, VECTORS_ALIGNED)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            place = target[:, None] + column
            exists = is_vector[:, None] & (column < width)
            values = tl.zeros((ROWS, COLUMNS), tl.float32)
            if not FORWARD:
                values = load_either(in_output, output, arena, place, exists)
            for term in range(0, longest, AHEAD):
                for ahead in tl.static_range(AHEAD):
                    is_id = term + ahead < length
                    position = tl.where(is_id, first_id + term + ahead, 0)
                    row = tl.load(rows + position, is_id, other=first_row)
                    in_table = table + aligned(origin + row * width, ROWS_ALIGNED)[:, None] + column
                    is_value = is_id[:, None] & (column < width)
                    if FORWARD:
                        found = tl.load(in_table, is_value, other=0.0).to(tl.float32)
                        values += times_weights(found, id_weights + position, is_id, WEIGHTED)
                    else:
                        gradients = times_weights(values, id_weights + position, is_id, WEIGHTED)
                        tl.atomic_add(in_table, gradients, is_value, sem="relaxed")
            if FORWARD:
                if in_output:
                    tl.store(output + place, values, exists)
                else:
                    tl.store(arena + place, values, exists)
