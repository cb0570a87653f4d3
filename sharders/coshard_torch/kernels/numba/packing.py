"""`pack` and `unpack`, request by request."""

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints
from coshard.schedule.wire import WEIGHT_BYTES
from coshard_torch.kernels.numba.kernels import Array, floats, helper, kernel, run, share_of, shares_for
from coshard_torch.kernels.numba.simd import read_float, read_int16, read_int32, read_int64, write_bytes
from coshard_torch.primitives.data import Bags, Records, Routed, array_of, tensor_of


def pack(routed: Routed, requests: Records, message: Tensor) -> None:
    as_given = array_of(routed.batch.ids), array_of(routed.offsets), floats(routed.batch.weights)
    as_sorted = array_of(routed.rows), array_of(routed.lengths), floats(routed.weights)
    run(_pack, shares_for(message.numel()), requests.host, *as_given, *as_sorted, array_of(message))


def unpack(message: Tensor, requests: Records, id_edges: Ints, weighted: bool) -> Bags:
    rows = np.empty(id_edges[-1], np.int64)
    offsets = np.empty(requests.host["vectors"].sum() + 1, np.int64)
    weights = message.new_empty(len(rows), dtype=torch.float32) if weighted else None
    offsets[-1] = len(rows)
    run(
        _unpack, shares_for(message.numel()), requests.host, array_of(message), rows, offsets, floats(weights)
    )
    return Bags(tensor_of(rows), tensor_of(offsets), weights, id_edges)


@kernel
def _pack(
    requests: Array,
    ids: Array,
    offsets: Array,
    weights: Array,
    sorted_rows: Array,
    sorted_lengths: Array,
    sorted_weights: Array,
    message: Array,
    share: int,
    shares: int,
) -> None:
    for number in share_of(len(requests), share, shares):
        request = requests[number]
        at = request.at
        size = request.id_bytes
        rows = (sorted_rows if request.sorts else ids)[request.first_id :]
        for index in range(request.ids):
            _write(message, at + index * size, size, rows[index])
        at = at + request.ids * size
        size = request.length_bytes
        if request.sorts:
            lengths = sorted_lengths[request.first_length :]
            for bag in range(request.lengths):
                _write(message, at + bag * size, size, np.int64(lengths[bag]))
        else:
            edges = offsets[request.first_length :]
            for bag in range(request.lengths):
                _write(message, at + bag * size, size, edges[bag + 1] - edges[bag])
        at += request.lengths * size
        own_weights = (sorted_weights if request.sorts else weights)[request.first_id :]
        for index in range(request.ids * request.weighted):
            write_bytes(message, at + index * WEIGHT_BYTES, own_weights[index])


@kernel
def _unpack(
    requests: Array, message: Array, rows: Array, offsets: Array, weights: Array, share: int, shares: int
) -> None:
    for number in share_of(len(requests), share, shares):
        request = requests[number]
        at = request.at
        size = request.id_bytes
        first_row = request.first_row
        own_rows = rows[request.first_id :]
        starts = offsets[request.first_vector :]
        for index in range(request.ids):
            own_rows[index] = first_row + _read(message, at + index * size, size)
        at = at + request.ids * size
        size = request.length_bytes
        start = request.first_id
        vector = 0
        keeps_all = not request.skips_empty_bags
        for bag in range(request.lengths):
            length = _read(message, at + bag * size, size)
            if length or keeps_all:
                starts[vector] = start
                start = start + length
                vector = vector + 1
        for index in range(0 if request.lengths else request.ids):
            starts[index] = start + index
        at += request.lengths * size
        for index in range(request.ids if len(weights) else 0):
            weight = read_float(message, at + index * WEIGHT_BYTES) if request.weighted else 1
            weights[request.first_id + index] = weight


@helper
def _write(message: Array, at: int, size: int, value: np.int64) -> None:
    if size == 1:
        write_bytes(message, at, np.uint8(value))
    elif size == 2:
        write_bytes(message, at, np.int16(value))
    elif size == 4:
        write_bytes(message, at, np.int32(value))
    else:
        write_bytes(message, at, value)


@helper
def _read(message: Array, at: int, size: int) -> np.int64:
    if size == 1:
        return np.int64(message[np.uint64(at)])
    if size == 2:
        return np.int64(read_int16(message, at))
    return np.int64(read_int32(message, at) if size == 4 else read_int64(message, at))
