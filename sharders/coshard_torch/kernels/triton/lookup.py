"""`look_up`: each program pools a span of a store's bags, several at once and several ids ahead."""

import triton.language as tl

from coshard_torch.kernels.triton.kernels import REPLY, TILE, aligned, helper, kernel, last_at_most
from coshard_torch.kernels.triton.launching import Launcher, shape_for, span_of_program
from coshard_torch.kernels.triton.requests import Requests, row_alignment, times_weights, weights_of
from coshard_torch.primitives.data import Bags, Records, Storage, Vectors


def look_up(launcher: Launcher, storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> None:
    requests = Requests.of(storage, bags, replies)
    tiling = launcher.tiling(storage.tiles.host["width"])
    # The narrowest shape has the most rows, and a span must be able to fill it.
    at_once = tiling.rows << 2 * (tiling.SHAPES - 1)
    launcher.in_spans(
        _look_up,
        len(requests.vectors),
        at_once,
        storage.weights,
        storage.tiles.tensor,
        requests.replies,
        len(requests.replies),
        len(requests.vectors),
        bags.rows,
        bags.offsets,
        weights_of(bags),
        *vectors,
        AT_ONCE=at_once,
        AHEAD=launcher.ids_ahead,
        WEIGHTED=bags.weights is not None,
        ROWS_ALIGNED=row_alignment(storage),
        VECTORS_ALIGNED=requests.ALIGNED,
        **tiling._asdict(),
    )


@kernel
def _look_up(
    weights: tl.tensor,
    tiles: tl.tensor,
    replies: tl.tensor,
    reply_count: tl.int64,
    vector_count: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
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
                    weights,
                    tile,
                    reply,
                    first,
                    end,
                    rows,
                    offsets,
                    id_weights,
                    arena,
                    output,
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
    weights: tl.tensor,
    tile: tl.tensor,
    reply: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    id_weights: tl.tensor,
    arena: tl.tensor,
    output: tl.tensor,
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
    in_output = tl.load(reply + REPLY.in_output)
    for start in range(first, stop, ROWS):
        vector = start + tl.arange(0, ROWS)
        is_vector = vector < stop
        first_id = tl.load(offsets + vector, is_vector, other=0)
        length = tl.load(offsets + vector + 1, is_vector, other=0) - first_id
        longest = tl.max(length)
        target = aligned(vectors_origin + vector * stride, VECTORS_ALIGNED)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for term in range(0, longest, AHEAD):
                for ahead in tl.static_range(AHEAD):
                    is_id = term + ahead < length
                    position = tl.where(is_id, first_id + term + ahead, 0)
                    row = tl.load(rows + position, is_id, other=first_row)
                    source = aligned(origin + row * width, ROWS_ALIGNED)[:, None] + column
                    values = tl.load(weights + source, is_id[:, None] & (column < width), other=0.0)
                    sums += times_weights(values.to(tl.float32), id_weights + position, is_id, WEIGHTED)
            exists = is_vector[:, None] & (column < width)
            if in_output != 0:
                tl.store(output + target[:, None] + column, sums, exists)
            else:
                tl.store(arena + target[:, None] + column, sums, exists)
