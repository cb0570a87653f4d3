"""`look_up` and `update`: reading a store's rows, and training them. The references go stack by stack."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from coshard.schedule.stores import Stack
from coshard_torch.primitives.assembly import assemble, scatter
from coshard_torch.primitives.data import (
    EXPONENT_BITS,
    HALF_PRECISION,
    NOISE_LEVELS,
    NOISE_STRIDE,
    SMALLEST_HALF,
    Bags,
    Records,
    Storage,
    UpdateRule,
    Vectors,
)
from coshard_torch.primitives.indexing import (
    Rows,
    Runs,
    add_rows,
    changes,
    chunk_rows,
    owners,
    running_sum,
    stable_order,
)
from coshard_torch.primitives.staging import Staging


def look_up(storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> None:
    """Writes each vector of the store's replies at its place in `vectors`, in fp32.

    For the rows 2 3 2 and the offsets 0 1 1 3, the vectors are w2, zeros, and w3 + w2.
    """
    for ids in _ids_by_stack(storage, bags, replies):
        stack = ids.staging.stack
        sums = torch.zeros(
            len(ids.staging.vectors), stack.width, dtype=torch.float32, device=bags.rows.device
        )
        add_rows(rows_of(sums, ids.vector), rows_of(matrix_of(storage.weights, stack), ids.row), ids.weights)
        ids.staging.place(sums, vectors, assemble)


def update(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, rule: UpdateRule) -> None:
    """Takes one step of `rule` on each row that was read, with the sum of its gradients.

    For `look_up`'s example and the gradients g0, g1 and g2, row 2 gets g0 + g2, and row 3 gets g2.
    The reference makes the host wait, to learn how many rows are distinct.
    """
    for ids in _ids_by_stack(storage, bags, replies):
        stack = ids.staging.stack
        by_vector = ids.staging.collect(gradients, scatter)
        order = stable_order(ids.row, len(stack.rows))
        row = ids.row.index_select(0, order)
        vector = ids.vector.index_select(0, order)
        weights = None if ids.weights is None else ids.weights.index_select(0, order)
        is_first = changes(row)
        firsts = is_first.nonzero().squeeze(1)
        number = running_sum(is_first) - 1
        step = chunk_rows(stack.width, row.device)
        edges = [0, *(firsts[step::step].tolist() if len(firsts) > step else []), len(row)]
        for start, ids_of_chunk in zip(
            range(0, len(firsts), step), map(slice, edges, edges[1:]), strict=False
        ):
            distinct = row.index_select(0, firsts[start : start + step])
            sums = torch.zeros(len(distinct), stack.width, dtype=torch.float32, device=row.device)
            add_rows(
                rows_of(sums, number[ids_of_chunk] - start),
                rows_of(by_vector, vector[ids_of_chunk]),
                None if weights is None else weights[ids_of_chunk],
            )
            _step(storage, stack, distinct, sums, rule, stack.values.start + distinct * stack.width)


def mark(marks: Tensor, rows: Tensor) -> None:
    """Sets these rows' flags, by which an incremental save knows what has been updated."""
    marks.index_fill_(0, rows, True)


def sum_gradients(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor) -> None:
    """The first half of `update`: adds each row's gradients to `sums`, which is laid out as the weights
    are.
    """
    for ids in _ids_by_stack(storage, bags, replies):
        by_vector = ids.staging.collect(gradients, scatter)
        add_rows(
            rows_of(matrix_of(sums, ids.staging.stack), ids.row), rows_of(by_vector, ids.vector), ids.weights
        )


def apply(storage: Storage, sums: Tensor, reads: Tensor, rule: UpdateRule) -> None:
    """The second half: a step on every row or, unless `reads` is empty, on each whose count there is not 0.

    fp16 is rounded by a value's position within its tile, so that all copies of the tile stay equal.
    """
    for stack in storage.shape.stacks:
        heights = storage.shape.tiles["rows"][stack.tiles.start : stack.tiles.stop]
        in_tile = Runs(heights, sums.device).positions(0 * heights, stack.width)
        for start, stop in pairwise(
            [*range(0, len(stack.rows), chunk_rows(stack.width, sums.device)), len(stack.rows)]
        ):
            unread = reads[stack.rows.start + start : stack.rows.start + stop] == 0 if len(reads) else None
            rows = torch.arange(start, stop, device=sums.device)
            _step(storage, stack, rows, matrix_of(sums, stack)[start:stop], rule, in_tile[start:stop], unread)


def matrix_of(flat: Tensor, stack: Stack, per_row: bool = False) -> Tensor:
    """A stack's view of a buffer that has a value for each weight of the store, or one for each row."""
    span = stack.rows if per_row else stack.values
    return flat[span.start : span.stop].view(len(stack.rows), -1)


def round_at_random(values: Tensor, first_positions: Tensor, salt: int) -> Tensor:
    """To one of the two nearest fp16 values, with chances that keep the mean.

    `UpdateRule` gives the draws.
    """
    positions = first_positions.unsqueeze(1) + torch.arange(values.shape[1], device=values.device)
    draws = ((salt + positions * NOISE_STRIDE) & (NOISE_LEVELS - 1)).float() / NOISE_LEVELS
    power_of_two = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    gap = (power_of_two * HALF_PRECISION).clamp(min=SMALLEST_HALF)
    return ((values / gap + draws).floor() * gap).half()


class _Ids(NamedTuple):
    """For each id of a stack: its row, its vector and its weight."""

    staging: Staging
    row: Tensor
    vector: Tensor
    weights: Tensor | None


def _ids_by_stack(storage: Storage, bags: Bags, replies: Records) -> Iterator[_Ids]:
    for stack in storage.shape.stacks:
        staging = Staging.of(replies, stack)
        rows, offsets, weights = staging.bags(bags)
        yield _Ids(staging, rows, owners(offsets, len(rows)), weights)


def rows_of(matrix: Tensor, rows: Tensor) -> Rows:
    width = matrix.shape[1]
    return Rows(matrix.view(-1), rows * width, width, width)


def _step(
    storage: Storage,
    stack: Stack,
    rows: Tensor,
    gradient: Tensor,
    rule: UpdateRule,
    first_positions: Tensor,
    unread: Tensor | None = None,
) -> None:
    """`rows` are distinct. Those that are marked `unread` keep their values."""

    def write(matrix: Tensor, values: Tensor) -> None:
        if unread is not None:
            values = torch.where(unread.unsqueeze(1), matrix.index_select(0, rows), values)
        matrix.index_copy_(0, rows, values)

    matrix = matrix_of(storage.weights, stack)
    weights = matrix.index_select(0, rows).float()
    change = gradient = (
        rule.scale * gradient + rule.l2_decay * weights if rule.l2_decay else rule.scale * gradient
    )
    if rule.has_momenta:
        momenta = matrix_of(storage.momenta, stack)
        change = rule.momenta_kept * momenta.index_select(0, rows) + (1 - rule.momenta_kept) * gradient
        write(momenta, change)
    if rule.has_squares:
        squares = matrix_of(storage.squares, stack, rule.squares_per_row)
        new = gradient.square().mean(dim=1, keepdim=True) if rule.squares_per_row else gradient.square()
        total = rule.squares_kept * squares.index_select(0, rows) + rule.squares_gain * new
        write(squares, total)
        change = change / ((rule.squares_correction * total).sqrt() + rule.eps)
    weights = rule.weights_kept * weights - rule.rate * change
    at_random = matrix.dtype == torch.float16 and rule.salt >= 0
    write(
        matrix,
        round_at_random(weights, first_positions, rule.salt) if at_random else weights.to(matrix.dtype),
    )
