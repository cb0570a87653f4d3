"""Sorts integers on any device. An Ascend sorts floats on its vector cores, and integers on its slow AI-CPU.

Positive floats rise with their bits, so keys that fit are sorted as the floats that they spell.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.primitives.indexing import ANY_INT64, stable_order

# Kernels add this to each key, since a chip may take all smaller bits for zero. 0 itself sorts first.
FIRST_KEY = tl.constexpr(2**23)
_INFINITY = 0x7F800000


def key_type(count: int) -> torch.dtype:
    """For that many different keys. Narrow keys also take half the passes to sort."""
    return torch.int32 if FIRST_KEY.value + count <= _INFINITY else torch.int64


def sort_keys(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rising keys, and where each was. Equal ones keep their order."""
    if keys.dtype == torch.int32:
        rising, order = keys.view(torch.float32).sort(stable=True)
        return rising.view(torch.int32), order
    if keys.device.type == "npu":
        order = stable_order(keys, min(FIRST_KEY.value + count, ANY_INT64))
        return keys.index_select(0, order), order
    rising, order = keys.sort(stable=True)
    return rising, order
