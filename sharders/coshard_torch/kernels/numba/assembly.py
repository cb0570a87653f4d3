"""`assemble` and `scatter`."""

import numpy as np
from torch import Tensor

from coshard_torch.kernels.numba.kernels import Array, Record, floats, helper, kernel, run, shares_for
from coshard_torch.kernels.numba.rows import (
    can_stream,
    clear_row,
    prefetch_row,
    put_row,
    rows_ahead,
    stream_row,
)
from coshard_torch.kernels.numba.simd import finish_streaming
from coshard_torch.primitives.data import DeviceAssembly, Routed, array_of

# Pieces lie side by side in the output, so all of them are made for this many rows before the next rows.
# That keeps the output's pages and cache lines at hand while each is filled.
_ROWS_AT_ONCE = 32
_ROWS_AHEAD = 4
# In `scatter`, shares take turns at the vectors of a block in runs of this many.
_VECTORS_AT_ONCE = 64


def assemble(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    arguments = array_of(arena), array_of(output), pieces.pieces.host, pieces.blocks.host, floats(scales)
    run(_move_in_order, shares_for(arena.numel()), *arguments, True)
    if routed is not None and pieces.gathers:
        run(_gather, shares_for(output.numel()), *arguments, *_entries(routed))


def scatter(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    arguments = array_of(arena), array_of(output), pieces.pieces.host, pieces.blocks.host, floats(scales)
    run(_move_in_order, shares_for(arena.numel()), *arguments, False)
    if routed is not None and pieces.gathers:
        run(_spread_gathered, shares_for(output.numel()), *arguments, *_entries(routed))


def _entries(routed: Routed) -> tuple[Array, Array, Array, Array]:
    return (
        array_of(routed.offsets),
        array_of(routed.part),
        array_of(routed.vector),
        floats(routed.batch.weights),
    )


@kernel
def _move_in_order(
    arena: Array,
    output: Array,
    pieces: Array,
    blocks: Array,
    scales: Array,
    forward: bool,
    share: int,
    shares: int,
) -> None:
    tallest = 0
    for piece in pieces:
        tallest = max(tallest, 0 if piece.gathers else piece.height)
    for first in range(share * _ROWS_AT_ONCE, tallest, shares * _ROWS_AT_ONCE):
        for piece in pieces:
            width = piece.width
            rows = range(first, min(first + _ROWS_AT_ONCE, piece.height))
            for term in range(0 if piece.gathers else piece.blocks):
                block_at = blocks[piece.first_block + term].at
                block_stride = blocks[piece.first_block + term].stride
                adds = piece.adds or term
                if forward:
                    streams = (
                        piece.blocks == 1 and not adds and can_stream(output, piece.at, piece.stride, width)
                    )
                else:
                    streams = can_stream(arena, block_at, block_stride, width)
                for row in rows:
                    in_output = piece.at + row * piece.stride
                    in_arena = block_at + row * block_stride
                    scale = _scale(scales, piece, row)
                    soon = in_output + _ROWS_AHEAD * piece.stride
                    if forward and streams:
                        soon_in_arena = in_arena + _ROWS_AHEAD * block_stride
                        stream_row(output, in_output, arena, in_arena, width, scale, soon_in_arena)
                    elif forward:
                        put_row(output, in_output, arena, in_arena, width, scale, adds != 0, output, soon)
                    elif streams:
                        stream_row(arena, in_arena, output, in_output, width, scale, soon)
                    else:
                        put_row(arena, in_arena, output, in_output, width, scale, False, output, soon)
    finish_streaming()


@kernel
def _gather(
    arena: Array,
    output: Array,
    pieces: Array,
    blocks: Array,
    scales: Array,
    offsets: Array,
    part: Array,
    vector: Array,
    weights: Array,
    share: int,
    shares: int,
) -> None:
    for piece in pieces:
        if not piece.gathers:
            continue
        width = piece.width
        layer = piece.layer * offsets[-1]
        own = blocks[piece.first_block :]
        ahead = rows_ahead(width)
        last = layer + piece.first_id + piece.ids - 1
        streams = not piece.adds and can_stream(output, piece.at, piece.stride, width)
        for first in range(share * _ROWS_AT_ONCE, piece.height, shares * _ROWS_AT_ONCE):
            for row in range(first, min(first + _ROWS_AT_ONCE, piece.height)):
                at = piece.at + row * piece.stride
                adds = piece.adds != 0
                ids = _ids_of(offsets, piece, row)
                for position in ids:
                    entry = layer + position
                    soon = min(layer + position + ahead, last)
                    if vector[entry] >= 0:
                        source = own[part[entry]].at + vector[entry] * width
                        soon_at = own[part[soon]].at + vector[soon] * width if vector[soon] >= 0 else source
                        factor = _scale(scales, piece, row) * _weight(weights, piece, position)
                        if streams and ids.stop == ids.start + 1:
                            stream_row(output, at, arena, source, width, factor, soon_at)
                        else:
                            put_row(output, at, arena, source, width, factor, adds, arena, soon_at)
                        adds = True
                if not adds:
                    clear_row(output, at, width)
    finish_streaming()


@kernel
def _spread_gathered(
    arena: Array,
    output: Array,
    pieces: Array,
    blocks: Array,
    scales: Array,
    offsets: Array,
    part: Array,
    vector: Array,
    weights: Array,
    share: int,
    shares: int,
) -> None:
    for piece in pieces:
        if not piece.gathers:
            continue
        width = piece.width
        layer = piece.layer * offsets[-1]
        own = blocks[piece.first_block :]
        ahead = rows_ahead(width)
        last = layer + piece.first_id + piece.ids - 1
        adds = piece.merges_repeats != 0
        for block in own[: piece.blocks * adds]:
            for first in range(share * _VECTORS_AT_ONCE, block.vectors, shares * _VECTORS_AT_ONCE):
                clear_row(
                    arena, block.at + first * width, min(_VECTORS_AT_ONCE, block.vectors - first) * width
                )
        for row in range(piece.height):
            at = piece.at + row * piece.stride
            prefetch_row(output, at + ahead * piece.stride, width)
            for position in _ids_of(offsets, piece, row):
                entry = layer + position
                soon = min(layer + position + ahead, last)
                if _is_mine(vector[entry], share, shares):
                    target = own[part[entry]].at + vector[entry] * width
                    is_next = _is_mine(vector[soon], share, shares)
                    soon_at = own[part[soon]].at + vector[soon] * width if is_next else target
                    factor = _scale(scales, piece, row) * _weight(weights, piece, position)
                    put_row(arena, target, output, at, width, factor, adds, arena, soon_at)


@helper
def _is_mine(vector: int, share: int, shares: int) -> bool:
    return vector >= 0 and (shares == 1 or vector // _VECTORS_AT_ONCE % shares == share)


@helper
def _ids_of(offsets: Array, piece: Record, row: int) -> range:
    if piece.pools:
        return range(offsets[piece.first_bag + row], offsets[piece.first_bag + row + 1])
    return range(piece.first_id + row, piece.first_id + row + 1)


@helper
def _scale(scales: Array, piece: Record, row: int) -> np.float32:
    return scales[piece.first_scale + row] if piece.first_scale >= 0 and len(scales) else np.float32(1)


@helper
def _weight(weights: Array, piece: Record, position: int) -> np.float32:
    return weights[position] if piece.merges_repeats and len(weights) else np.float32(1)
