"""One step of an `UpdateRule` on a block of whole rows.

The rule comes as floats, so one kernel serves every optimizer.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import RULE, helper
from coshard_torch.primitives import data
from coshard_torch.primitives.data import UpdateRule, upload

_NOISE_LEVELS = tl.constexpr(data.NOISE_LEVELS)
_NOISE_STRIDE = tl.constexpr(data.NOISE_STRIDE)
_EXPONENT_BITS = tl.constexpr(data.EXPONENT_BITS)
_HALF_PRECISION = tl.constexpr(data.HALF_PRECISION)
_SMALLEST_HALF = tl.constexpr(data.SMALLEST_HALF)


def on_device(rule: UpdateRule, device: torch.device) -> Tensor:
    return upload(np.array(rule, dtype=np.float32), device)


@helper
def step_rows(
    weights: tl.tensor,
    momenta: tl.tensor,
    squares: tl.tensor,
    rule: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    width: tl.tensor,
    is_row: tl.tensor,
    moves: tl.tensor,
    gradient: tl.tensor,
    first_position: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Row `i` starts at `at[i]`, and is written back as it was unless it `moves`.

    The gradient is zero past the width. `first_position` draws the rounding.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    here = at[:, None] + column
    exists = is_row[:, None] & (column < width)
    old = tl.load(weights + here, exists, other=0.0).to(tl.float32)
    gradient = tl.load(rule + RULE.scale) * gradient + tl.load(rule + RULE.l2_decay) * old
    change = gradient
    if tl.load(rule + RULE.has_momenta) != 0:
        momenta_kept = tl.load(rule + RULE.momenta_kept)
        old_momenta = tl.load(momenta + here, exists, other=0.0)
        change = momenta_kept * old_momenta + (1 - momenta_kept) * gradient
        tl.store(momenta + here, tl.where(moves[:, None], change, old_momenta), exists)
    kept = tl.load(rule + RULE.squares_kept)
    gain = tl.load(rule + RULE.squares_gain)
    correction = tl.load(rule + RULE.squares_correction)
    eps = tl.load(rule + RULE.eps)
    if tl.load(rule + RULE.squares_per_row) != 0:
        mean = tl.sum(gradient * gradient, 1) / width.to(tl.float32)
        old_of_row = tl.load(squares + row, is_row, other=1.0)
        of_row = kept * old_of_row + gain * mean
        # All threads of a row read its one value, and only one of them writes it.
        tl.debug_barrier()
        tl.store(squares + row, tl.where(moves, of_row, old_of_row), is_row)
        change = change / (tl.sqrt(correction * of_row) + eps)[:, None]
    elif tl.load(rule + RULE.has_squares) != 0:
        old_of_value = tl.load(squares + here, exists, other=1.0)
        of_value = kept * old_of_value + gain * gradient * gradient
        tl.store(squares + here, tl.where(moves[:, None], of_value, old_of_value), exists)
        change = change / (tl.sqrt(correction * of_value) + eps)
    new = tl.load(rule + RULE.weights_kept) * old - tl.load(rule + RULE.rate) * change
    if weights.dtype.element_ty == tl.float16:
        salt = tl.load(rule + RULE.salt).to(tl.int64)
        new = tl.where(salt >= 0, _round_at_random(new, first_position[:, None] + column, salt), new)
    tl.store(weights + here, tl.where(moves[:, None], new, old).to(weights.dtype.element_ty), exists)


@helper
def _round_at_random(values: tl.tensor, position: tl.tensor, salt: tl.tensor) -> tl.tensor:
    draws = ((salt + position * _NOISE_STRIDE) & (_NOISE_LEVELS - 1)).to(tl.float32) / _NOISE_LEVELS
    power_of_two = (values.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    gap = tl.maximum(power_of_two * _HALF_PRECISION, _SMALLEST_HALF)
    return tl.floor(values / gap + draws) * gap
