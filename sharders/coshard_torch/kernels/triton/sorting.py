"""Sorts integers on any device. An Ascend sorts floats on its vector cores, and integers on its slow AI-CPU.

Positive floats rise with their bits, so keys that fit are sorted as the floats that they spell. On an Ascend,
wider ones are sorted so by one digit after another.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import kernel
from coshard_torch.kernels.triton.launching import Launcher, span_of_program

# Kernels add this to each key, since a chip may take all smaller bits for zero. 0 itself sorts first.
FIRST_KEY = tl.constexpr(2**23)
_INFINITY = 0x7F800000
_DIGIT_BITS = tl.constexpr(30)
_DIGITS = tl.constexpr(2**_DIGIT_BITS.value)


def key_type(count: int) -> torch.dtype:
    """For that many different keys. Narrow keys also take half the passes to sort."""
    return torch.int32 if FIRST_KEY.value + count <= _INFINITY else torch.int64


def sort_keys(launcher: Launcher, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rising keys, and where each was. Equal ones keep their order. For any int64, `count` is 2⁶³."""
    if keys.dtype == torch.int32:
        rising, order = keys.view(torch.float32).sort(stable=True)
        return rising.view(torch.int32), order
    if keys.device.type == "npu":
        order = order_by_digits(launcher, keys, count)
        return keys.index_select(0, order), order
    rising, order = keys.sort(stable=True)
    return rising, order


def order_by_digits(launcher: Launcher, keys: Tensor, count: int) -> Tensor:
    # The highest digit has a bit for the sign.
    places = (FIRST_KEY.value + count).bit_length() // _DIGIT_BITS.value + 1
    digits = keys.new_empty(places, len(keys), dtype=torch.int32)
    at_once = launcher.ids_at_once
    launcher.in_spans(_split, len(keys), at_once, keys, len(keys), digits, PLACES=places, AT_ONCE=at_once)
    lowest, *others = digits.view(torch.float32)
    order = lowest.sort(stable=True).indices
    for digit in others:
        order = order.index_select(0, digit.index_select(0, order).sort(stable=True).indices)
    return order


@kernel
def _split(
    keys: tl.tensor, count: tl.int64, digits: tl.tensor, PLACES: tl.constexpr, AT_ONCE: tl.constexpr
) -> None:
    first, stop = span_of_program(count, AT_ONCE)
    for start in range(first, stop, AT_ONCE):
        at = start + tl.arange(0, AT_ONCE)
        rest = tl.load(keys + at, at < stop, other=0)
        for place in tl.static_range(PLACES):
            digit = rest + _DIGITS // 2 if place == PLACES - 1 else rest & (_DIGITS - 1)
            tl.store(digits + count * place + at, (digit + FIRST_KEY).to(tl.int32), at < stop)
            rest >>= _DIGIT_BITS
