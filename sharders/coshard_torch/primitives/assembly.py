"""`assemble` and `scatter`: blocks of vectors into their places in an output, and its gradient back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints, starts_of
from coshard.schedule.records import RecordArray
from coshard_torch.primitives.data import DeviceAssembly, Routed
from coshard_torch.primitives.indexing import Rows, Runs, add_rows, dot_products, groups, owners


class MovesPieces(Protocol):
    def __call__(
        self,
        arena: Tensor,
        output: Tensor,
        pieces: DeviceAssembly,
        routed: Routed | None = None,
        scales: Tensor | None = None,
    ) -> None: ...


def assemble(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    """Makes each PIECE of `output` from its blocks in `arena`. The rest of the output is left alone.

    With the blocks [a0, a1] and [b0, b1], a piece is [a0 + b0, a1 + b1]. If it gathers, `routed` says which
    vector each id takes: for the bags [7, 2] and [8, 7] of `route`'s example, with the distinct ids'
    blocks [w2] and [w7, w8], the piece is [w7 + w2, w8 + w7].
    """
    fresh = pieces.pieces.host[pieces.pieces.host["adds"] == 0]
    for (width, grain), chosen in groups(fresh["width"], _grains(fresh, fresh["width"])):
        starts = Runs(fresh["height"] * chosen, output.device).positions(fresh["at"], fresh["stride"])
        Rows(output, starts, width, grain).clear()
    for terms in _terms(arena, output, pieces, routed, scales):
        add_rows(terms.in_output, terms.in_arena, terms.factors, terms.absent)


def scatter(
    arena: Tensor,
    output: Tensor,
    pieces: DeviceAssembly,
    routed: Routed | None = None,
    scales: Tensor | None = None,
) -> None:
    """The transpose of `assemble`: fills each block with its gradient, from the gradient in `output`.

    For the gradient [g0, g1], both blocks of the first example get [g0, g1]. The distinct ids' blocks get
    [g0] and [g0 + g1, g1].
    """
    blocks = _blocks(pieces)[1]
    width = np.repeat(pieces.pieces.host["width"], pieces.pieces.host["blocks"])
    for (each_width, grain), chosen in groups(width, _grains(blocks, width)):
        starts = Runs(blocks["vectors"] * chosen, arena.device).positions(blocks["at"], blocks["stride"])
        Rows(arena, starts, each_width, grain).clear()
    for terms in _terms(arena, output, pieces, routed, scales):
        add_rows(terms.in_arena, terms.in_output, terms.factors, terms.absent)


def add_weight_gradients(
    arena: Tensor, gradient: Tensor, pieces: DeviceAssembly, routed: Routed, into: Tensor
) -> None:
    """For the weights that `assemble` applied to the vectors in `arena`. It has only this reference."""
    for terms in _gathered_terms(arena, gradient, pieces, routed, None) if pieces.gathers else ():
        assert terms.position is not None and terms.is_weighted is not None and terms.absent is not None
        products = dot_products(terms.in_arena, terms.in_output)
        into.index_add_(0, terms.position, torch.where(terms.is_weighted & ~terms.absent, products, 0))


class _Terms(NamedTuple):
    """Pairs of rows of one width: the first, times its factor, is a term of the second.

    Terms that are gathered also give their id's position in the batch, and whether its weight is a factor.
    """

    in_arena: Rows
    in_output: Rows
    factors: Tensor | None
    absent: Tensor | None = None
    position: Tensor | None = None
    is_weighted: Tensor | None = None


def _terms(
    arena: Tensor, output: Tensor, pieces: DeviceAssembly, routed: Routed | None, scales: Tensor | None
) -> Iterator[_Terms]:
    owner, blocks = _blocks(pieces)
    in_order = owner[owner["gathers"] == 0]
    blocks = blocks[owner["gathers"] == 0]
    grains = _grains(in_order, in_order["width"]), _grains(blocks, in_order["width"])
    for (width, output_grain, arena_grain), chosen in groups(in_order["width"], *grains):
        by_row = Runs(in_order["height"] * chosen, output.device)
        yield _Terms(
            Rows(arena, by_row.positions(blocks["at"], blocks["stride"]), width, arena_grain),
            Rows(output, by_row.positions(in_order["at"], in_order["stride"]), width, output_grain),
            _scales(scales, in_order, by_row, by_row.positions(0 * in_order["at"])),
        )
    if routed is not None and pieces.gathers:
        yield from _gathered_terms(arena, output, pieces, routed, scales)


def _gathered_terms(
    arena: Tensor, output: Tensor, pieces: DeviceAssembly, routed: Routed, scales: Tensor | None
) -> Iterator[_Terms]:
    """One term for each id."""
    owner, blocks = _blocks(pieces)
    found = pieces.pieces.host
    batch = routed.batch
    firsts = starts_of(found["blocks"])
    is_used = found["gathers"] * (np.add.reduceat(blocks["vectors"], firsts) > 0)
    grains = _grains(found, found["width"]), np.gcd.reduceat(_grains(blocks, owner["width"]), firsts)
    bag_of_id = owners(routed.offsets, len(batch.ids))
    for (used, width, output_grain, arena_grain), chosen in groups(is_used, found["width"], *grains):
        if not used:
            continue
        by_id = Runs(found["ids"] * chosen, output.device)
        position = by_id.positions(found["first_id"])
        entry = position + by_id.repeat(found["layer"] * len(batch.ids))
        vector = routed.vector.index_select(0, entry).long()
        block = by_id.repeat(found["first_block"]) + routed.part.index_select(0, entry).clamp(min=0)
        source = (pieces.blocks.column("at").index_select(0, block) + vector * width) * (vector >= 0)
        if found["pools"].any():
            row = bag_of_id.index_select(0, position) - by_id.repeat(found["first_bag"])
        else:
            row = position - by_id.repeat(found["first_id"])
        factors = _scales(scales, found, by_id, row)
        is_weighted = None
        if batch.weights is not None:
            is_weighted = by_id.repeat(found["merges_repeats"] == 1)
            weights = torch.where(is_weighted, batch.weights[position], 1)
            factors = weights if factors is None else factors * weights
        target = by_id.repeat(found["at"]) + row * by_id.repeat(found["stride"])
        yield _Terms(
            Rows(arena, source, width, arena_grain),
            Rows(output, target, width, output_grain),
            factors,
            vector < 0,
            position,
            is_weighted,
        )


def _scales(scales: Tensor | None, pieces: RecordArray, runs: Runs, row: Tensor) -> Tensor | None:
    if scales is None:
        return None
    first = runs.repeat(pieces["first_scale"])
    return torch.where(first >= 0, scales.index_select(0, (first + row) * (first >= 0)), 1)


def _blocks(pieces: DeviceAssembly) -> tuple[RecordArray, RecordArray]:
    """The blocks that the pieces use, and before them the piece of each."""
    found = pieces.pieces.host
    shifts = np.repeat(found["first_block"] - starts_of(found["blocks"]), found["blocks"])
    return np.repeat(found, found["blocks"]), pieces.blocks.host[shifts + np.arange(len(shifts))]


def _grains(places: RecordArray, widths: Ints) -> Ints:
    """Each piece or block has its own, so that one odd width slows only those that it puts out of line."""
    return np.gcd(widths, np.gcd(places["at"], places["stride"]))
