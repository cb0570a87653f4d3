"""The hash of `coshard.schedule.id_map`, in signed integers."""

import triton.language as tl

from coshard.arrays import MIX_FACTORS, MIX_SHIFTS
from coshard.placement import buckets
from coshard.schedule.id_map import SPOTS
from coshard_torch.kernels.triton.kernels import helper
from coshard_torch.primitives.hashing import signed

BUCKET_ROWS = tl.constexpr(buckets.BUCKET_ROWS)
_ONE = tl.constexpr(1)
_SPOTS = tl.constexpr(SPOTS)
_FIRST_SHIFT, _SECOND_SHIFT, _LAST_SHIFT = map(tl.constexpr, MIX_SHIFTS)
_FIRST_FACTOR, _SECOND_FACTOR = (tl.constexpr(signed(each)) for each in MIX_FACTORS)


@helper
def folded(values: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """`values ^ values >> SHIFT`, as if they were unsigned."""
    return values ^ ((values >> SHIFT) & ((_ONE << (BITS - SHIFT)) - 1))


@helper
def mix(values: tl.tensor) -> tl.tensor:
    values = folded(values, _FIRST_SHIFT, 64) * _FIRST_FACTOR
    values = folded(values, _SECOND_SHIFT, 64) * _SECOND_FACTOR
    return folded(values, _LAST_SHIFT, 64)


@helper
def spot_of(codes: tl.tensor) -> tl.tensor:
    return (codes >> 32) + _SPOTS // 2


@helper
def bucket_start(spots: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    return (spots * buckets >> 32) * BUCKET_ROWS


@helper
def tag_of(codes: tl.tensor) -> tl.tensor:
    return tl.maximum(codes & 0xFF, 1).to(tl.uint8)
