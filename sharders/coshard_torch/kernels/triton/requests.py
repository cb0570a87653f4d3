"""What the kernels on tables share: the requests that a store was sent, and the places of their vectors."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import helper
from coshard_torch.kernels.triton.launching import alignment_of
from coshard_torch.primitives.data import Bags, Records, Storage, Vectors


class Requests(NamedTuple):
    """A store's replies, and its ids among the rank's. `ALIGNED` divides the place of every vector."""

    replies: Tensor
    vectors: range
    ids: range
    ALIGNED: int

    @classmethod
    def of(cls, storage: Storage, bags: Bags, replies: Records) -> "Requests":
        span = storage.shape.replies
        own = replies.host[span.start : span.stop]
        return cls(
            replies.tensor[span.start : span.stop],
            range(own["first_vector"][0], own["first_vector"][-1] + own["vectors"][-1]),
            range(bags.id_edges[span.start], bags.id_edges[span.stop]),
            replies.derived((Requests, span), lambda: alignment_of(own["at"], own["stride"])),
        )


def row_alignment(storage: Storage) -> int:
    """What divides the place and the width of each of the store's rows."""
    tiles = storage.tiles.host
    return storage.tiles.derived(
        row_alignment,
        lambda: alignment_of(tiles["width"], tiles["origin"], itemsize=storage.weights.itemsize),
    )


def weights_of(bags: Bags) -> Tensor:
    """Without weights, the rows stand in for them, and are not read as such."""
    return bags.rows if bags.weights is None else bags.weights


def buffers_of(vectors: Vectors) -> Vectors:
    """An empty buffer has no address, so the other stands in for it."""
    arena, output = vectors
    return Vectors(arena if len(arena) else output, output if len(output) else arena)


@helper
def times_weights(
    values: tl.tensor, weights: tl.tensor, exists: tl.tensor, WEIGHTED: tl.constexpr
) -> tl.tensor:
    if WEIGHTED:
        values = values * tl.load(weights, exists, other=0.0)[:, None]
    return values
