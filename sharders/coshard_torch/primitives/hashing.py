"""The hash of `coshard.schedule.id_map`, in torch's signed integers."""

from torch import Tensor

from coshard.arrays import MIX_FACTORS, MIX_SHIFTS
from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import SPOTS


def signed(value: int, bits: int = 64) -> int:
    """The same bits, read as a signed number."""
    return value - (value >> (bits - 1) << bits)


def shifted(values: Tensor, bits: int) -> Tensor:
    """To the right, keeping the sign. An Ascend NPU divides on its vector cores, but cannot shift there."""
    return values.div(2**bits, rounding_mode="floor") if values.device.type == "npu" else values >> bits


def high_bits(values: Tensor, dropped: int) -> Tensor:
    """As `shifted`, for values that are read as unsigned."""
    return shifted(values, dropped) & (2 ** (8 * values.itemsize - dropped) - 1)


def mix(values: Tensor) -> Tensor:
    values = values ^ high_bits(values, MIX_SHIFTS[0])
    for factor, shift in zip(MIX_FACTORS, MIX_SHIFTS[1:], strict=True):
        values = values * signed(factor)
        values = values ^ high_bits(values, shift)
    return values


def spots_of(codes: Tensor) -> Tensor:
    return shifted(codes, 32) + SPOTS // 2


def bucket_starts(spots: Tensor, buckets: Tensor) -> Tensor:
    """The table's row at which each one's bucket begins."""
    return shifted(spots * buckets, 32) * BUCKET_ROWS


def tags_of(codes: Tensor) -> Tensor:
    return (codes & 0xFF).clamp(min=1).byte()
