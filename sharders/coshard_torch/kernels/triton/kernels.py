"""How kernels are defined, and what all of them share."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from coshard.schedule import header, records, wire
from coshard_torch.primitives.data import UpdateRule


def _fields(names: Sequence[str] | None) -> Any:
    """The position of each field, and a record's length as `words`. Kernels can see a module's attributes."""
    found = ModuleType("fields")
    vars(found).update({name: tl.constexpr(at) for at, name in enumerate([*(names or ()), "words"])})
    _all_names.append(names)
    return found


_all_names: list[object] = []
LANE = _fields(records.LANE.names)
NODE = _fields(records.NODE.names)
PART = _fields(records.PART.names)
SENT = _fields(records.SENT_REQUEST.names)
RECEIVED = _fields(records.RECEIVED_REQUEST.names)
REPLY = _fields(records.REPLY.names)
TILE = _fields(records.TILE.names)
MAP_RULE = _fields(records.MAP_RULE.names)
MAP_TALLY = _fields(records.MAP_TALLY.names)
FIRST_VALUES = _fields(records.FIRST_VALUES.names)
PIECE = _fields(records.PIECE.names)
BLOCK = _fields(records.BLOCK.names)
LANE_TALLY = _fields(header.LANE_TALLY.names)
PART_TALLY = _fields(header.PART_TALLY.names)
SUMMARY = _fields(wire.SUMMARY.names)
RULE = _fields(UpdateRule._fields)
# Triton's cache does not see the fields above. It does see this, and so compiles again when they change.
FORMAT = tl.constexpr(zlib.crc32(repr(_all_names).encode()))


def kernel(function: Callable[..., Any]) -> Any:
    """Sizes change from step to step, so Triton must not compile a version for each kind of number."""
    numbers = [
        name for name, each in inspect.signature(function).parameters.items() if each.annotation is tl.int64
    ]
    return triton.jit(do_not_specialize=numbers)(function)


def helper(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


@helper
def truth(condition: tl.tensor) -> tl.tensor:
    """A single condition, to combine with a mask. Triton's interpreter would spread it as an integer."""
    return tl.where(condition, True, False)


@helper
def aligned(position: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The same number, in a form from which the compiler sees that it may move several values at once."""
    return position // ALIGNED * ALIGNED


@helper
def load_either(
    takes_first: tl.tensor, first: tl.tensor, second: tl.tensor, at: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    return tl.load(first + at, exists, other=0) if takes_first else tl.load(second + at, exists, other=0)


@helper
def last_at_most(rising: tl.tensor, count: tl.tensor, limits: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """For each limit, the last `i` below `count` for which `rising[i * STRIDE]` does not exceed it, or 0.

    Given a batch's offsets and the positions of ids, that is each id's bag. `rising[0]` is never read.
    """
    low = tl.zeros_like(limits).to(tl.int64)
    size = count
    while size > 1:
        half = size // 2
        low = tl.where(tl.load(rising + (low + half) * STRIDE) <= limits, low + half, low)
        size -= half
    return low
