"""The hash of `coshard.schedule.id_map`."""

import numpy as np

from coshard.arrays import MIX_FACTORS, MIX_SHIFTS
from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import SPOTS
from coshard_torch.kernels.numba.kernels import helper

_FIRST_SHIFT, _SECOND_SHIFT, _LAST_SHIFT = map(np.uint64, MIX_SHIFTS)
_FIRST_FACTOR, _SECOND_FACTOR = map(np.uint64, MIX_FACTORS)


@helper
def mix(value: int) -> int:
    bits = np.uint64(value)
    bits = (bits ^ bits >> _FIRST_SHIFT) * _FIRST_FACTOR
    bits = (bits ^ bits >> _SECOND_SHIFT) * _SECOND_FACTOR
    return np.int64(bits ^ bits >> _LAST_SHIFT)  # type: ignore[return-value]


@helper
def spot_of(code: int) -> int:
    return (code >> 32) + SPOTS // 2


@helper
def bucket_start(spot: int, buckets: int) -> int:
    return (spot * buckets >> 32) * BUCKET_ROWS


@helper
def tag_of(code: int) -> int:
    return max(code & 0xFF, 1)
