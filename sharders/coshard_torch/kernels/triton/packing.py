"""`pack` and `unpack`. A message has no padding, so its numbers are written and read a byte at a time."""

import torch
import triton.language as tl
from torch import Tensor

from coshard.arrays import Ints
from coshard.schedule import wire
from coshard_torch.kernels.triton.kernels import (
    IDS_AT_ONCE,
    RECEIVED,
    SENT,
    helper,
    kernel,
    launch,
    record_and_turn,
    truth,
    turns_for,
)
from coshard_torch.primitives.data import Bags, Records, Routed

_WEIGHT_BYTES = tl.constexpr(wire.WEIGHT_BYTES)


def pack(routed: Routed, requests: Records, message: Tensor) -> None:
    batch = routed.batch
    turns = _turns(requests)
    is_weighted = routed.batch.weights is not None
    weights = (batch.weights, routed.weights) if is_weighted else (message, message)
    sources = batch.ids, routed.rows, routed.offsets, routed.lengths, *weights
    launch(
        _pack,
        len(requests) * turns,
        message.device,
        requests.tensor,
        *sources,
        message,
        turns,
        is_weighted,
        IDS_AT_ONCE,
    )


def unpack(message: Tensor, requests: Records, id_edges: Ints, weighted: bool) -> Bags:
    rows = message.new_empty(int(id_edges[-1]), dtype=torch.int64)
    weights = rows.new_empty(len(rows), dtype=torch.float32) if weighted else None
    if not len(requests):
        return Bags(rows, rows.new_zeros(1), weights, id_edges)
    offsets = rows.new_empty(int(requests.host["vectors"].sum()) + 1)
    turns = _turns(requests)
    targets = rows, offsets, rows if weights is None else weights
    launch(
        _unpack,
        len(requests) * turns,
        message.device,
        requests.tensor,
        message,
        *targets,
        turns,
        weighted,
        IDS_AT_ONCE,
    )
    return Bags(rows, offsets, weights, id_edges)


def _turns(requests: Records) -> int:
    return turns_for(
        len(requests), max(requests.host["ids"].max(), requests.host["lengths"].max()), IDS_AT_ONCE
    )


@kernel
def _pack(
    requests: tl.tensor,
    ids: tl.tensor,
    sorted_rows: tl.tensor,
    offsets: tl.tensor,
    sorted_lengths: tl.tensor,
    weights: tl.tensor,
    sorted_weights: tl.tensor,
    message: tl.tensor,
    turns: tl.int64,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    number, turn = record_and_turn(turns)
    request = requests + number * SENT.words
    count = tl.load(request + SENT.ids)
    lengths = tl.load(request + SENT.lengths)
    sorts = tl.load(request + SENT.sorts) != 0
    id_bytes = tl.load(request + SENT.id_bytes)
    length_bytes = tl.load(request + SENT.length_bytes)
    ids_at = message + tl.load(request + SENT.at)
    lengths_at = ids_at + count * id_bytes
    for start in range(turn * AT_ONCE, count, turns * AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        source = tl.load(request + SENT.first_id) + each
        exists = each < count
        row = tl.load(tl.where(sorts, sorted_rows, ids) + source, exists, other=0)
        _write(ids_at + each * id_bytes, id_bytes, row, exists)
        if WEIGHTED:
            exists = exists & truth(tl.load(request + SENT.weighted) != 0)
            weight = tl.load(tl.where(sorts, sorted_weights, weights) + source, exists, other=0)
            weights_at = lengths_at + lengths * length_bytes + each * _WEIGHT_BYTES
            _write(weights_at, _WEIGHT_BYTES, weight.to(tl.int32, bitcast=True).to(tl.int64), exists)
    for start in range(turn * AT_ONCE, lengths, turns * AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        source = tl.load(request + SENT.first_length) + each
        exists = each < lengths
        if sorts:
            length = tl.load(sorted_lengths + source, exists, other=0).to(tl.int64)
        else:
            length = tl.load(offsets + source + 1, exists, other=0) - tl.load(
                offsets + source, exists, other=0
            )
        _write(lengths_at + each * length_bytes, length_bytes, length, exists)


@kernel
def _unpack(
    requests: tl.tensor,
    message: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    turns: tl.int64,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each vector writes the offset at which it ends. One program adds up a request's lengths."""
    number, turn = record_and_turn(turns)
    request = requests + number * RECEIVED.words
    count = tl.load(request + RECEIVED.ids)
    lengths = tl.load(request + RECEIVED.lengths)
    id_bytes = tl.load(request + RECEIVED.id_bytes)
    length_bytes = tl.load(request + RECEIVED.length_bytes)
    ids_at = message + tl.load(request + RECEIVED.at)
    first_id = tl.load(request + RECEIVED.first_id)
    lengths_at = ids_at + count * id_bytes
    ends = offsets + tl.load(request + RECEIVED.first_vector) + 1
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
    for start in range(turn * AT_ONCE, count, turns * AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        exists = each < count
        row = tl.load(request + RECEIVED.first_row) + _read(ids_at + each * id_bytes, id_bytes, exists)
        tl.store(rows + first_id + each, row, exists)
        tl.store(ends + each, first_id + each + 1, exists & truth(lengths == 0))
        if WEIGHTED:
            is_sent = exists & truth(tl.load(request + RECEIVED.weighted) != 0)
            bits = _read(lengths_at + lengths * length_bytes + each * _WEIGHT_BYTES, _WEIGHT_BYTES, is_sent)
            weight = tl.where(is_sent, bits.to(tl.int32).to(tl.float32, bitcast=True), 1.0)
            tl.store(weights + first_id + each, weight, exists)
    end = first_id
    vectors = first_id * 0
    keeps_all = truth(tl.load(request + RECEIVED.skips_empty_bags) == 0)
    for start in range(0, tl.where(turn == 0, lengths, 0), AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        length = _read(lengths_at + each * length_bytes, length_bytes, each < lengths)
        is_kept = (each < lengths) & ((length > 0) | keeps_all)
        tl.store(ends + vectors + tl.cumsum(is_kept.to(tl.int32), 0) - 1, end + tl.cumsum(length, 0), is_kept)
        end = end + tl.sum(length)
        vectors = vectors + tl.sum(is_kept.to(tl.int32))


@helper
def _write(at: tl.tensor, size: tl.tensor, values: tl.tensor, exists: tl.tensor) -> None:
    for byte in range(size):
        tl.store(at + byte, (values >> (8 * byte)).to(tl.uint8), exists)


@helper
def _read(at: tl.tensor, size: tl.tensor, exists: tl.tensor) -> tl.tensor:
    values = tl.zeros_like(exists).to(tl.int64)
    for byte in range(size):
        values = values | tl.load(at + byte, exists, other=0).to(tl.int64) << (8 * byte)
    return values
