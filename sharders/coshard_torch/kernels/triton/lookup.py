"""`look_up`: each program pools a few bags of one reply."""

import triton.language as tl

from coshard_torch.kernels.triton.kernels import (
    REPLY,
    TILE,
    aligned,
    kernel,
    launch,
    record_and_turn,
    turns_for,
)
from coshard_torch.kernels.triton.requests import requests_of, tiling_of, times_weights
from coshard_torch.primitives.data import Bags, Records, Storage, Vectors


def look_up(storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> None:
    span = storage.shape.replies
    tiling = tiling_of(storage, replies, whole_rows=False)
    turns = turns_for(len(span), replies.host["vectors"][span.start : span.stop].max(), tiling.ROWS)
    given = *requests_of(storage, bags, replies), *vectors, turns, bags.weights is not None
    launch(_look_up, len(span) * turns, replies.device, storage.weights, *given, *tiling)


@kernel
def _look_up(
    weights: tl.tensor,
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
    vectors = tl.load(reply + REPLY.vectors)
    origin = tl.load(tile + TILE.origin)
    width = aligned(tl.load(tile + TILE.width), ALIGNED)
    buffer = tl.where(tl.load(reply + REPLY.in_output) != 0, output, arena)
    for start in range(turn * ROWS, vectors, turns * ROWS):
        vector = start + tl.arange(0, ROWS)
        edge = offsets + tl.load(reply + REPLY.first_vector) + vector
        is_vector = vector < vectors
        first = tl.load(edge, is_vector, other=0)
        length = tl.load(edge + 1, is_vector, other=0) - first
        target = aligned(tl.load(reply + REPLY.at) + vector * tl.load(reply + REPLY.stride), ALIGNED)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for term in range(tl.max(length)):
                is_id = term < length
                source = aligned(origin + tl.load(rows + first + term, is_id, other=0) * width, ALIGNED)
                values = tl.load(
                    weights + source[:, None] + column, is_id[:, None] & (column < width), other=0.0
                )
                sums += times_weights(values.to(tl.float32), id_weights + first + term, is_id, WEIGHTED)
            tl.store(buffer + target[:, None] + column, sums, is_vector[:, None] & (column < width))
