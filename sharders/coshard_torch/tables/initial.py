"""Initial weights as a function of seed, table, row and column, so that no layout changes them."""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from coshard_torch.primitives.first_values import DRAW_FACTORS
from coshard_torch.primitives.hashing import mix

_CHUNK_VALUES = {True: 2**17, False: 2**26}
# The inverse of erf is infinite at 1.
_BELOW_ONE = 1 - 2**-23


def fill_uniform(
    target: Tensor, rows: Sequence[range], columns: range, table: str, seed: int, low: float, high: float
) -> None:
    """Fills `target`, which holds these rows and columns of `table`, with values in [low, high]."""
    low, high = (_representable(low, high, target.dtype), _representable(high, low, target.dtype))
    for part, values in _uniform(target, rows, columns, f"{seed}/{table}", low, high):
        part.copy_(values)


def fill_normal(
    target: Tensor,
    rows: Sequence[range],
    columns: range,
    table: str,
    seed: int,
    mean: float,
    std: float,
    low: float = -math.inf,
    high: float = math.inf,
) -> None:
    """As `fill_uniform`, from a normal distribution that is cut off at `low` and `high`."""
    spread = max(std * math.sqrt(2), sys.float_info.min)
    first, last = (_BELOW_ONE * math.erf((bound - mean) / spread) for bound in (low, high))
    for part, values in _uniform(target, rows, columns, f"{seed}/{table}", first, last):
        part.copy_(values.erfinv_().mul_(spread).add_(mean).clamp_(low, high))


def _uniform(
    target: Tensor, rows: Sequence[range], columns: range, stream: str, low: float, high: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk of `target`, with fp32 values for it."""
    device = target.device
    key = key_of(stream)
    by_column = mix(torch.arange(columns.start, columns.stop, device=device) ^ ~key).int()
    chunk = max(1, _CHUNK_VALUES[device.type == "cpu"] // len(columns))
    at = 0
    for run in rows:
        for start in range(0, len(run), chunk):
            part = run[start : start + chunk]
            by_row = mix(torch.arange(part.start, part.stop, part.step, device=device) ^ key).unsqueeze(1)
            # Both halves of a row's hash go in, or billions of rows would share vectors.
            bits = (by_row.int() ^ by_column) * DRAW_FACTORS[0]
            bits = (bits ^ ((bits >> 15) & 0x1FFFF)).add_((by_row >> 32).int()).mul_(DRAW_FACTORS[1])
            bits = (bits ^ ((bits >> 13) & 0x7FFFF)).mul_(DRAW_FACTORS[0])
            values = (bits >> 8).float().mul_((high - low) / 2**24).add_((high + low) / 2)
            yield target[at : at + len(part)], values.clamp_(low, high)
            at += len(part)


def key_of(stream: str) -> int:
    return int.from_bytes(hashlib.sha256(stream.encode()).digest()[:8], "little", signed=True)


def _representable(bound: float, other: float, dtype: torch.dtype) -> float:
    """The value of `dtype` nearest to `bound` that does not lie outside the interval."""
    value = torch.tensor(bound, dtype=dtype)
    if (value.item() - bound) * (other - bound) < 0:
        value = torch.nextafter(value, torch.tensor(other, dtype=dtype))
    return float(value)
