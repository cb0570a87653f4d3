"""What the kernels on tables share: reading the ids that a store was asked for, and their weights."""

import numpy as np
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import (
    REPLY,
    Tiling,
    helper,
    last_at_most,
    turns_for,
)
from coshard_torch.primitives.data import Bags, Records, Storage


def requests_of(
    storage: Storage, bags: Bags, replies: Records
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Without weights, the rows stand in for them, and are not read as such."""
    own_replies = replies.tensor[storage.shape.replies.start :]
    return (
        storage.tiles.tensor,
        own_replies,
        bags.rows,
        bags.offsets,
        bags.rows if bags.weights is None else bags.weights,
    )


def tiling_of(storage: Storage, replies: Records, whole_rows: bool) -> Tiling:
    tiles = storage.tiles.host
    found = replies.host
    return replies.derived(
        (storage.shape, whole_rows),
        lambda: Tiling.of(
            tiles["width"], tiles["origin"], found["at"], found["stride"], whole_rows=whole_rows
        ),
    )


def turns_at_ids(storage: Storage, bags: Bags, at_once: int) -> int:
    span = storage.shape.replies
    return turns_for(len(span), np.diff(bags.id_edges[span.start : span.stop + 1]).max(), at_once)


@helper
def times_weights(
    values: tl.tensor, weights: tl.tensor, exists: tl.tensor, WEIGHTED: tl.constexpr
) -> tl.tensor:
    if WEIGHTED:
        values = values * tl.load(weights, exists, other=0.0)[:, None]
    return values


@helper
def ids_of(reply: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    edges = offsets + tl.load(reply + REPLY.first_vector)
    return tl.load(edges), tl.load(edges + tl.load(reply + REPLY.vectors))


@helper
def gradient_at(reply: tl.tensor, offsets: tl.tensor, position: tl.tensor) -> tl.tensor:
    vector = last_at_most(
        offsets, tl.load(reply + REPLY.first_vector), tl.load(reply + REPLY.vectors), position
    )
    return tl.load(reply + REPLY.at) + vector * tl.load(reply + REPLY.stride)
