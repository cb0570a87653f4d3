"""`pack` and `unpack`: requests into the bytes of a message, and out again as one list of bags."""

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints, starts_of
from coshard.schedule.records import RecordArray
from coshard_torch.primitives.data import Bags, Records, Routed
from coshard_torch.primitives.indexing import Runs, count_by, groups, offsets_of, running_sum

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pack(routed: Routed, requests: Records, message: Tensor) -> None:
    """Writes each SENT_REQUEST at its place in `message`, in the format that `coshard.schedule.wire` draws.

    The rows 2 3 2 of a small tile, in bags of lengths 1 and 2, become the five bytes 2 3 2 1 2.
    """
    sent = requests.host
    batch = routed.batch
    device = message.device
    lengths_at, weights_at = sections(sent)

    def write(source: Tensor, first: Ints, counts: Ints, at: Ints, dtype: torch.dtype) -> None:
        if counts.any():
            values = source.index_select(0, Runs(counts, device).positions(first)).to(dtype)
            message.index_copy_(
                0, Runs(counts * dtype.itemsize, device).positions(at), values.view(torch.uint8)
            )

    for (sorts, size), chosen in groups(sent["sorts"], sent["id_bytes"]):
        source = routed.rows if sorts else batch.ids
        write(source, sent["first_id"], sent["ids"] * chosen, sent["at"], _INTEGERS[size])
    for (sorts, size), chosen in groups(sent["sorts"], sent["length_bytes"]):
        source = routed.lengths if sorts else batch.lengths
        write(source, sent["first_length"], sent["lengths"] * chosen, lengths_at, _INTEGERS[size])
        if (weights := routed.weights if sorts else batch.weights) is not None:
            write(
                weights, sent["first_id"], sent["ids"] * sent["weighted"] * chosen, weights_at, torch.float32
            )


def unpack(message: Tensor, requests: Records, id_edges: Ints, weighted: bool) -> Bags:
    """Reads each RECEIVED_REQUEST, with one bag for each vector that is to be returned.

    If its tile starts at row 100 of the store, the request 2 3 2 with the lengths 1 0 2 becomes the rows
    102 103 102. The offsets are 0 1 1 3, or 0 1 3 if empty bags are skipped. Without lengths they are 0 1 2
    3.
    """
    received = requests.host
    device = message.device
    lengths_at, weights_at = sections(received)

    def read(into: Tensor, first: Ints, counts: Ints, at: Ints, dtype: torch.dtype) -> None:
        if counts.any():
            values = message.index_select(0, Runs(counts * dtype.itemsize, device).positions(at)).view(dtype)
            into.index_copy_(0, Runs(counts, device).positions(first), values.to(into.dtype))

    by_id = Runs(received["ids"], device)
    by_length = Runs(received["lengths"], device)
    rows = torch.empty(by_id.total, dtype=torch.int64, device=device)
    for (size,), chosen in groups(received["id_bytes"]):
        read(rows, received["first_id"], received["ids"] * chosen, received["at"], _INTEGERS[size])
    lengths = torch.empty(by_length.total, dtype=torch.int64, device=device)
    for (size,), chosen in groups(received["length_bytes"]):
        read(
            lengths, starts_of(received["lengths"]), received["lengths"] * chosen, lengths_at, _INTEGERS[size]
        )
    weights = torch.ones(by_id.total, dtype=torch.float32, device=device) if weighted else None
    if weights is not None:
        read(weights, received["first_id"], received["ids"] * received["weighted"], weights_at, torch.float32)

    # A skipped bag adds its length of 0 to the vector before it. Counting from 1 gives the first a place too.
    has_no_lengths = received["lengths"] == 0
    is_returned = (lengths > 0) | by_length.repeat(received["skips_empty_bags"] == 0)
    vector = running_sum(is_returned) + by_length.repeat(np.cumsum(received["vectors"] * has_no_lengths))
    by_vector = Runs(received["vectors"], device)
    sizes = count_by(vector, lengths, by_vector.total + 1)[1:] + by_vector.repeat(has_no_lengths)
    return Bags(rows + by_id.repeat(received["first_row"]), offsets_of(sizes), weights, id_edges)


def sections(requests: RecordArray) -> tuple[Ints, Ints]:
    """The bytes at which each request's lengths and its weights begin."""
    lengths_at = requests["at"] + requests["ids"] * requests["id_bytes"]
    return lengths_at, lengths_at + requests["lengths"] * requests["length_bytes"]
