"""`assemble` and `scatter`, as one kernel that runs either way.

Two sums use atomic additions, so their last bits can differ from run to run: the gradients of ids that share
a vector, and pieces that overlap. Under `torch.use_deterministic_algorithms` they are left to the references.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import BLOCK, PIECE, aligned, helper, kernel
from coshard_torch.kernels.triton.launching import (
    Launcher,
    alignment_of,
    blocks_of,
    record_and_turn,
    shape_for,
)
from coshard_torch.primitives import assembly as reference
from coshard_torch.primitives.data import DeviceAssembly, Routed


def assemble(
    launcher: Launcher,
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    overlaps = bool(pieces.pieces.host["overlaps"].any())
    if overlaps and torch.are_deterministic_algorithms_enabled():
        reference.assemble(arena, output, pieces, routed, scales)
    else:
        _run(launcher, arena, output, pieces, routed, scales, FORWARD=True, ATOMIC=overlaps)


def scatter(
    launcher: Launcher,
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    found = pieces.pieces.host
    shares_vectors = bool(found["merges_repeats"].any())
    if shares_vectors and torch.are_deterministic_algorithms_enabled():
        reference.scatter(arena, output, pieces, routed, scales)
        return
    if shares_vectors:
        launcher.by_record(
            _clear_shared,
            len(found),
            blocks_of(found["width"].max() * pieces.blocks.host["vectors"].max(), launcher.values_at_once),
            arena,
            pieces.pieces.tensor,
            pieces.blocks.tensor,
            AT_ONCE=launcher.values_at_once,
        )
    _run(launcher, arena, output, pieces, routed, scales, FORWARD=False, ATOMIC=shares_vectors)


def _run(
    launcher: Launcher,
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None,
    scales: Tensor | None,
    **constants: bool,
) -> None:
    found = pieces.pieces.host
    blocks = pieces.blocks.host
    if not len(found):
        return
    tiling = launcher.tiling(found["width"])
    # A kernel needs a pointer even for what it will not read.
    entries: tuple[object, ...] = (arena, arena, arena, arena, 0)
    weights = None
    if routed is not None and pieces.gathers:
        weights = routed.batch.weights
        size = len(routed.batch.ids)
        entries = (routed.offsets, routed.part, routed.vector, arena if weights is None else weights, size)
    launcher.by_record(
        _move,
        len(found),
        blocks_of(found["height"].max(), tiling.rows),
        arena,
        output,
        output if scales is None else scales,
        int(scales is not None),
        pieces.pieces.tensor,
        pieces.blocks.tensor,
        *entries,
        GATHERS=pieces.gathers,
        WEIGHTED=weights is not None,
        AHEAD=launcher.ids_ahead,
        ARENA_ALIGNED=pieces.blocks.derived(
            alignment_of, lambda: alignment_of(found["width"], blocks["at"], blocks["stride"])
        ),
        OUTPUT_ALIGNED=pieces.pieces.derived(
            alignment_of, lambda: alignment_of(found["at"], found["stride"])
        ),
        **tiling._asdict(),
        **constants,
    )


@kernel
def _move(
    arena: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    has_scales: tl.int64,
    pieces: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    part: tl.tensor,
    vector: tl.tensor,
    weights: tl.tensor,
    size: tl.int64,
    first_program: tl.int64,
    turns: tl.int64,
    FORWARD: tl.constexpr,
    ATOMIC: tl.constexpr,
    GATHERS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    AHEAD: tl.constexpr,
    ARENA_ALIGNED: tl.constexpr,
    OUTPUT_ALIGNED: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHAPES: tl.constexpr,
) -> None:
    number, turn = record_and_turn(first_program, turns)
    piece = pieces + number * PIECE.words
    layer = tl.load(piece + PIECE.layer) * size
    own_shape = shape_for(tl.load(piece + PIECE.width), COLUMNS, SHAPES)
    for shape in tl.static_range(SHAPES):
        if own_shape == shape:
            _move_piece(
                arena,
                output,
                scales,
                tl.where(has_scales != 0, tl.load(piece + PIECE.first_scale), -1),
                piece,
                blocks + tl.load(piece + PIECE.first_block) * BLOCK.words,
                offsets,
                part + layer,
                vector + layer,
                weights,
                turn,
                turns,
                FORWARD,
                ATOMIC,
                GATHERS,
                WEIGHTED,
                AHEAD,
                ARENA_ALIGNED,
                OUTPUT_ALIGNED,
                VALUES // (COLUMNS >> 2 * shape),
                COLUMNS >> 2 * shape,
            )


@helper
def _move_piece(
    arena: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    first_scale: tl.tensor,
    piece: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    part: tl.tensor,
    vector: tl.tensor,
    weights: tl.tensor,
    turn: tl.tensor,
    turns: tl.tensor,
    FORWARD: tl.constexpr,
    ATOMIC: tl.constexpr,
    GATHERS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    AHEAD: tl.constexpr,
    ARENA_ALIGNED: tl.constexpr,
    OUTPUT_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row has one term for each block or, if the piece gathers, for each of its ids."""
    width = aligned(tl.load(piece + PIECE.width), ARENA_ALIGNED)
    height = tl.load(piece + PIECE.height)
    gathers = tl.load(piece + PIECE.gathers)
    for first_row in range(turn * ROWS, height, turns * ROWS):
        row = first_row + tl.arange(0, ROWS)
        is_row = row < height
        scale = tl.full((ROWS,), 1.0, tl.float32)
        if first_scale >= 0:
            scale = tl.load(scales + first_scale + row, is_row, other=1.0)
        in_output = aligned(tl.load(piece + PIECE.at) + row * tl.load(piece + PIECE.stride), OUTPUT_ALIGNED)
        for first_column in range(0, width, COLUMNS):
            column = first_column + tl.arange(0, COLUMNS)[None, :]
            target = output + in_output[:, None] + column
            in_piece = is_row[:, None] & (column < width)
            values = tl.zeros((ROWS, COLUMNS), tl.float32)
            if not FORWARD:
                values = tl.load(target, in_piece, other=0.0) * scale[:, None]
            for number in range(tl.load(piece + PIECE.blocks) * (1 - gathers)):
                block = blocks + number * BLOCK.words
                in_arena = tl.load(block + BLOCK.at) + row * tl.load(block + BLOCK.stride)
                source = arena + aligned(in_arena, ARENA_ALIGNED)[:, None] + column
                if FORWARD:
                    values += tl.load(source, in_piece, other=0.0)
                else:
                    tl.store(source, values, in_piece)
            if GATHERS:  # noqa: SIM102 - the compiler decides the first, and the device the second
                if gathers != 0:
                    values = _move_gathered(
                        values,
                        arena,
                        piece,
                        blocks,
                        offsets,
                        part,
                        vector,
                        weights,
                        row,
                        column,
                        FORWARD,
                        ATOMIC,
                        WEIGHTED,
                        AHEAD,
                        ARENA_ALIGNED,
                    )
            if FORWARD:
                _put_in_output(piece, target, values * scale[:, None], in_piece, ATOMIC)


@helper
def _move_gathered(
    values: tl.tensor,
    arena: tl.tensor,
    piece: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    part: tl.tensor,
    vector: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    FORWARD: tl.constexpr,
    ATOMIC: tl.constexpr,
    WEIGHTED: tl.constexpr,
    AHEAD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Adds the vectors of these rows' ids to `values`, or else hands `values` out to them."""
    width = aligned(tl.load(piece + PIECE.width), ALIGNED)
    merges = tl.load(piece + PIECE.merges_repeats)
    is_row = row < tl.load(piece + PIECE.height)
    first_id = tl.load(piece + PIECE.first_id) + row
    length = is_row.to(tl.int64)
    if tl.load(piece + PIECE.pools) != 0:
        bag = offsets + tl.load(piece + PIECE.first_bag) + row
        first_id = tl.load(bag, is_row, other=0).to(tl.int64)
        length = tl.load(bag + 1, is_row, other=0) - first_id
    for term in range(0, tl.max(length), AHEAD):
        for ahead in tl.static_range(AHEAD):
            is_id = term + ahead < length
            position = tl.where(is_id, first_id + term + ahead, 0)
            index = tl.load(vector + position, is_id, other=-1)
            block = blocks + tl.maximum(tl.load(part + position, is_id, other=0), 0) * BLOCK.words
            in_arena = tl.where(index >= 0, tl.load(block + BLOCK.at) + index * width, 0)
            source = arena + aligned(in_arena, ALIGNED)[:, None] + column
            is_term = (index >= 0)[:, None] & (column < width)
            moved = values
            if FORWARD:
                moved = tl.load(source, is_term, other=0.0)
            if WEIGHTED:
                moved *= tl.where(merges != 0, tl.load(weights + position, is_id, other=1.0), 1.0)[:, None]
            if FORWARD:
                values += moved
            else:
                _put_in_arena(source, moved, is_term, merges, ATOMIC)
    return values


@helper
def _put_in_output(
    piece: tl.tensor, target: tl.tensor, values: tl.tensor, exists: tl.tensor, ATOMIC: tl.constexpr
) -> None:
    if tl.load(piece + PIECE.adds) == 0:
        tl.store(target, values, exists)
    elif ATOMIC:
        tl.atomic_add(target, values, exists, sem="relaxed")
    else:
        tl.store(target, tl.load(target, exists, other=0.0) + values, exists)


@helper
def _put_in_arena(
    target: tl.tensor, values: tl.tensor, exists: tl.tensor, is_shared: tl.tensor, ATOMIC: tl.constexpr
) -> None:
    if is_shared == 0:
        tl.store(target, values, exists)
    elif ATOMIC:
        tl.atomic_add(target, values, exists, sem="relaxed")


@kernel
def _clear_shared(
    arena: tl.tensor,
    pieces: tl.tensor,
    blocks: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """Vectors that several ids share start at zero, since their gradients are added up."""
    number, turn = record_and_turn(first_program, turns)
    piece = pieces + number * PIECE.words
    for each in range(tl.load(piece + PIECE.blocks) * tl.load(piece + PIECE.merges_repeats)):
        block = blocks + (tl.load(piece + PIECE.first_block) + each) * BLOCK.words
        size = tl.load(block + BLOCK.vectors) * tl.load(piece + PIECE.width)
        for start in range(turn * AT_ONCE, size, turns * AT_ONCE):
            at = start + tl.arange(0, AT_ONCE)
            tl.store(arena + tl.load(block + BLOCK.at) + at, 0.0, at < size)
