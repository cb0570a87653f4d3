"""One step of an `UpdateRule` on one row."""

from coshard_torch.kernels.numba.kernels import Array, helper
from coshard_torch.kernels.numba.rows import LINE
from coshard_torch.kernels.numba.simd import (
    LANES,
    load,
    prefetch,
    round_at_random,
    spread,
    square_root,
    store,
    total,
)
from coshard_torch.primitives.data import UpdateRule


@helper
def step_row(
    weights: Array,
    momenta: Array,
    squares: Array,
    row: int,
    at: int,
    width: int,
    gradient: Array,
    gradient_at: int,
    rule: UpdateRule,
    position: int,
    soon_at: int,
) -> None:
    """The row starts at `at`. `position` draws the rounding.

    Meanwhile the row that starts at `soon_at` is prefetched.
    """
    scale = spread(rule.scale)
    l2_decay = spread(rule.l2_decay)
    rate = spread(rule.rate)
    if rule.squares_per_row:
        sums = spread(0.0)
        for column in range(0, width, LANES):
            change = scale * load(gradient, gradient_at + column, width - column)
            if rule.l2_decay:
                change = change + l2_decay * load(weights, at + column, width - column)
            sums = sums + change * change
        squares[row] = rule.squares_kept * squares[row] + rule.squares_gain * total(sums) / width
        rate = rate / (square_root(spread(rule.squares_correction * squares[row])) + spread(rule.eps))
    first_column = 0
    if weights.itemsize == 4 and not (rule.has_momenta or rule.l2_decay or rule.weights_kept != 1):
        # The usual optimizers take their whole cache lines without the tests that the general rule needs.
        first_column = width & -LINE
        is_adagrad = rule.has_squares and not rule.squares_per_row
        eps = spread(rule.eps)
        for line in range(0, first_column, LINE):
            prefetch(weights, soon_at + line)
            if is_adagrad:
                prefetch(squares, soon_at + line)
            for column in (line, line + LANES):
                change = scale * load(gradient, gradient_at + column, LANES)
                if is_adagrad:
                    sums = load(squares, at + column, LANES) + change * change
                    store(squares, at + column, LANES, sums)
                    change = change / (square_root(sums) + eps)
                store(weights, at + column, LANES, load(weights, at + column, LANES) - rate * change)
    for column in range(first_column, width, LANES):
        here = at + column
        left = width - column
        prefetch(weights, soon_at + column)
        old = load(weights, here, left)
        change = own = scale * load(gradient, gradient_at + column, left)
        if rule.l2_decay:
            change = own = own + l2_decay * old
        if rule.has_momenta:
            change = (
                spread(rule.momenta_kept) * load(momenta, here, left) + spread(1 - rule.momenta_kept) * own
            )
            store(momenta, here, left, change)
            prefetch(momenta, soon_at + column)
        if rule.has_squares and not rule.squares_per_row:
            sums = (
                spread(rule.squares_kept) * load(squares, here, left) + spread(rule.squares_gain) * own * own
            )
            store(squares, here, left, sums)
            prefetch(squares, soon_at + column)
            change = change / (square_root(spread(rule.squares_correction) * sums) + spread(rule.eps))
        new = spread(rule.weights_kept) * old - rate * change
        if weights.itemsize == 2 and rule.salt >= 0:
            new = round_at_random(new, position + column, rule.salt)
        store(weights, here, left, new)
