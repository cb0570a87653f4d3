"""`pack` and `unpack`. A message has no padding, so its numbers are written and read a byte at a time."""

import torch
import triton.language as tl
from torch import Tensor

from coshard.arrays import Ints
from coshard.schedule import wire
from coshard_torch.kernels.triton.kernels import RECEIVED, SENT, helper, kernel, load_either, truth
from coshard_torch.kernels.triton.launching import Launcher, blocks_of, record_and_turn
from coshard_torch.primitives.data import Bags, Records, Routed

_WEIGHT_BYTES = tl.constexpr(wire.WEIGHT_BYTES)


def pack(launcher: Launcher, routed: Routed, requests: Records, message: Tensor) -> None:
    batch = routed.batch
    is_weighted = batch.weights is not None
    launcher.by_record(
        _pack,
        len(requests),
        _most_blocks(launcher, requests),
        requests.tensor,
        batch.ids,
        routed.rows,
        routed.offsets,
        routed.lengths,
        *((batch.weights, routed.weights) if is_weighted else (message, message)),
        message,
        WEIGHTED=is_weighted,
        AT_ONCE=launcher.ids_at_once,
    )


def unpack(launcher: Launcher, message: Tensor, requests: Records, id_edges: Ints, weighted: bool) -> Bags:
    rows = message.new_empty(int(id_edges[-1]), dtype=torch.int64)
    weights = rows.new_empty(len(rows), dtype=torch.float32) if weighted else None
    if not len(requests):
        return Bags(rows, rows.new_zeros(1), weights, id_edges)
    offsets = rows.new_empty(int(requests.host["vectors"].sum()) + 1)
    launcher.by_record(
        _unpack,
        len(requests),
        _most_blocks(launcher, requests),
        requests.tensor,
        message,
        rows,
        offsets,
        rows if weights is None else weights,
        WEIGHTED=weighted,
        AT_ONCE=launcher.ids_at_once,
    )
    return Bags(rows, offsets, weights, id_edges)


def _most_blocks(launcher: Launcher, requests: Records) -> int:
    return blocks_of(max(requests.host["ids"].max(), requests.host["lengths"].max()), launcher.ids_at_once)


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
    first_program: tl.int64,
    turns: tl.int64,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    number, turn = record_and_turn(first_program, turns)
    request = requests + number * SENT.words
    count = tl.load(request + SENT.ids)
    lengths = tl.load(request + SENT.lengths)
    sorts = tl.load(request + SENT.sorts) != 0
    id_bytes = tl.load(request + SENT.id_bytes)
    length_bytes = tl.load(request + SENT.length_bytes)
    ids_at = message + tl.load(request + SENT.at)
    lengths_at = ids_at + count * id_bytes
    weights_at = lengths_at + lengths * length_bytes
    for start in range(turn * AT_ONCE, count, turns * AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        row = load_either(sorts, sorted_rows, ids, tl.load(request + SENT.first_id) + each, each < count)
        _write(ids_at + each * id_bytes, id_bytes, row, each < count)
    if WEIGHTED:
        for start in range(turn * AT_ONCE, count * tl.load(request + SENT.weighted), turns * AT_ONCE):
            each = start + tl.arange(0, AT_ONCE)
            source = tl.load(request + SENT.first_id) + each
            bits = load_either(sorts, sorted_weights, weights, source, each < count).to(
                tl.int32, bitcast=True
            )
            _write(weights_at + each * _WEIGHT_BYTES, _WEIGHT_BYTES, bits, each < count)
    for start in range(turn * AT_ONCE, lengths, turns * AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        source = tl.load(request + SENT.first_length) + each
        exists = each < lengths
        if sorts:
            length = tl.load(sorted_lengths + source, exists, other=0).to(tl.int64)
        else:
            length = tl.load(offsets + source + 1, exists, other=0).to(tl.int64)
            length -= tl.load(offsets + source, exists, other=0)
        _write(lengths_at + each * length_bytes, length_bytes, length, exists)


@kernel
def _unpack(
    requests: tl.tensor,
    message: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each vector writes the offset at which it ends. One program adds up a request's lengths."""
    number, turn = record_and_turn(first_program, turns)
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
        if lengths == 0:
            tl.store(ends + each, first_id + each + 1, exists)
        if WEIGHTED:
            weight = tl.full((AT_ONCE,), 1.0, tl.float32)
            if tl.load(request + RECEIVED.weighted) != 0:
                bits = _read(
                    lengths_at + lengths * length_bytes + each * _WEIGHT_BYTES, _WEIGHT_BYTES, exists
                )
                weight = bits.to(tl.int32).to(tl.float32, bitcast=True)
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
