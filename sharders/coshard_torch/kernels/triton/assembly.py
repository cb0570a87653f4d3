"""`assemble` and `scatter`, as one kernel that runs either way."""

import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import (
    BLOCK,
    PIECE,
    Tiling,
    aligned,
    helper,
    kernel,
    launch,
    record_and_turn,
    truth,
    turns_for,
)
from coshard_torch.primitives.data import DeviceAssembly, Routed

_CLEARED_AT_ONCE = 2048


def assemble(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    _run(arena, output, pieces, routed, scales, forward=True)


def scatter(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    found = pieces.pieces.host
    if found["merges_repeats"].any():
        turns = turns_for(
            len(found), found["width"].max() * pieces.blocks.host["vectors"].max(), _CLEARED_AT_ONCE
        )
        tables = pieces.pieces.tensor, pieces.blocks.tensor
        launch(_clear_shared, len(found) * turns, arena.device, arena, *tables, turns, _CLEARED_AT_ONCE)
    _run(arena, output, pieces, routed, scales, forward=False)


def _run(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None,
    scales: Tensor | None,
    forward: bool,
) -> None:
    found = pieces.pieces.host
    tables = (pieces.pieces.tensor, pieces.blocks.tensor)
    if not len(found):
        return
    tiling = pieces.pieces.derived(
        Tiling, lambda: Tiling.of(found["width"], found["at"], found["stride"], pieces.blocks.host["at"])
    )
    turns = turns_for(len(found), found["height"].max(), tiling.ROWS)
    # A kernel needs a pointer even for what it will not read.
    entries: tuple[object, ...] = (arena, arena, arena, arena, 0)
    weights = None
    if routed is not None and pieces.gathers:
        weights = routed.batch.weights
        entries = (
            routed.offsets,
            routed.part,
            routed.vector,
            arena if weights is None else weights,
            len(routed.batch.ids),
        )
    buffers = (arena, output, arena if scales is None else scales)
    kinds = (forward, pieces.gathers, weights is not None)
    launch(_move, len(found) * turns, arena.device, *buffers, *tables, *entries, turns, *kinds, *tiling)


@kernel
def _move(
    arena: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    pieces: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    part: tl.tensor,
    vector: tl.tensor,
    weights: tl.tensor,
    size: tl.int64,
    turns: tl.int64,
    FORWARD: tl.constexpr,
    GATHERS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A row has one term for each block or, if the piece gathers, for each of its ids."""
    number, turn = record_and_turn(turns)
    piece = pieces + number * PIECE.words
    width = aligned(tl.load(piece + PIECE.width), ALIGNED)
    height = tl.load(piece + PIECE.height)
    own_blocks = blocks + tl.load(piece + PIECE.first_block) * BLOCK.words
    gathers = truth(tl.load(piece + PIECE.gathers) != 0)
    first_scale = tl.load(piece + PIECE.first_scale)
    merges = truth(tl.load(piece + PIECE.merges_repeats) != 0)
    for first_row in range(turn * ROWS, height, turns * ROWS):
        row = first_row + tl.arange(0, ROWS)
        is_row = row < height
        scale = tl.load(scales + first_scale + row, is_row & truth(first_scale >= 0), other=1.0)[:, None]
        in_output = aligned(tl.load(piece + PIECE.at) + row * tl.load(piece + PIECE.stride), ALIGNED)
        first_id = row
        terms = tl.where(is_row, tl.load(piece + PIECE.blocks), 0)
        if GATHERS:
            first_id, ids = _ids_of(offsets, piece, row, is_row & gathers)
            terms = tl.where(gathers, ids, terms)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            target = output + in_output[:, None] + column
            in_piece = is_row[:, None] & (column < width)
            values = tl.zeros((ROWS, COLUMNS), tl.float32)
            if not FORWARD:
                values = tl.load(target, in_piece, other=0.0) * scale
            for term in range(tl.max(terms)):
                block = row * 0 + term
                index = tl.where(term < terms, row, -1)
                factor = tl.full((ROWS,), 1.0, tl.float32)
                if GATHERS:
                    is_id = gathers & (term < terms)
                    entry = tl.load(piece + PIECE.layer) * size + first_id + term
                    block = tl.where(gathers, tl.load(part + entry, is_id, other=0), block)
                    index = tl.where(gathers, tl.load(vector + entry, is_id, other=-1), index)
                    if WEIGHTED:
                        factor = tl.load(weights + first_id + term, is_id & merges, other=1.0)
                in_arena = (
                    tl.load(own_blocks + block * BLOCK.words + BLOCK.at, index >= 0, other=0) + index * width
                )
                source = arena + aligned(in_arena, ALIGNED)[:, None] + column
                is_term = (index >= 0)[:, None] & (column < width)
                if FORWARD:
                    values += tl.load(source, is_term, other=0.0) * factor[:, None]
                else:
                    _put(source, values * factor[:, None], is_term, merges)
            if FORWARD:
                _put(target, values * scale, in_piece, tl.load(piece + PIECE.adds) != 0)


@helper
def _ids_of(offsets: tl.tensor, piece: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The position of each row's first id, and how many it has."""
    pools = truth(tl.load(piece + PIECE.pools) != 0)
    bag = offsets + tl.load(piece + PIECE.first_bag) + row
    first = tl.load(bag, exists & pools, other=0)
    stop = tl.load(bag + 1, exists & pools, other=0)
    return tl.where(pools, first, tl.load(piece + PIECE.first_id) + row), tl.where(
        pools, stop - first, exists.to(tl.int64)
    )


@helper
def _put(target: tl.tensor, values: tl.tensor, exists: tl.tensor, adds: tl.tensor) -> None:
    if adds:
        tl.atomic_add(target, values, exists, sem="relaxed")
    else:
        tl.store(target, values, exists)


@kernel
def _clear_shared(
    arena: tl.tensor, pieces: tl.tensor, blocks: tl.tensor, turns: tl.int64, AT_ONCE: tl.constexpr
) -> None:
    """Vectors that several ids share start at zero, since their gradients are added up."""
    number, turn = record_and_turn(turns)
    piece = pieces + number * PIECE.words
    for each in range(tl.load(piece + PIECE.blocks) * tl.load(piece + PIECE.merges_repeats)):
        block = blocks + (tl.load(piece + PIECE.first_block) + each) * BLOCK.words
        size = tl.load(block + BLOCK.vectors) * tl.load(piece + PIECE.width)
        for start in range(turn * AT_ONCE, size, turns * AT_ONCE):
            at = start + tl.arange(0, AT_ONCE)
            tl.store(arena + tl.load(block + BLOCK.at) + at, 0.0, at < size)
