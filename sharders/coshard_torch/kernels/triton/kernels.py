"""How kernels are defined and launched, and what all of them share.

Most kernels work through a table of records. Each record gets `turns` programs, which take turns at its
blocks of work, so that one launch serves any number of tables, of any sizes.
"""

import inspect
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from coshard.arrays import Ints
from coshard.schedule import header, records, wire
from coshard_torch.primitives.data import UpdateRule

# Ascend starts at most 65,535 programs at once.
_MOST_PROGRAMS = 2**15
# A program of 4 warps holds 8 values in each thread.
_VALUES_AT_ONCE = 1024
_MOST_COLUMNS = 128
IDS_AT_ONCE = 512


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
_FORMAT = tl.constexpr(zlib.crc32(repr(_all_names).encode()))


def kernel(function: Callable[..., Any]) -> Any:
    """Sizes change from step to step, so Triton must not compile a version for each kind of number."""
    numbers = [
        name for name, each in inspect.signature(function).parameters.items() if each.annotation is tl.int64
    ]
    return triton.jit(do_not_specialize=numbers)(function)


def helper(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def launch(function: Any, programs: int, device: torch.device, *arguments: object) -> None:
    if programs:
        with nullcontext() if device.type == "cpu" else torch.get_device_module(device.type).device(device):
            function[(programs,)](*arguments, enable_fp_fusion=True)


def turns_for(count: int, longest: int, at_once: int) -> int:
    """How many programs each of `count` records gets, if the largest has `longest` items."""
    return max(1, min(-(-int(longest) // at_once), _MOST_PROGRAMS // max(count, 1)))


class Tiling(NamedTuple):
    """A program works on `ROWS` vectors at once, `COLUMNS` at a time. `ALIGNED` divides every position."""

    ROWS: int
    COLUMNS: int
    ALIGNED: int

    @classmethod
    def of(cls, widths: Ints, *positions: Ints, whole_rows: bool = False) -> "Tiling":
        columns = max(16, 1 << (int(widths.max()) - 1).bit_length())
        columns = columns if whole_rows else min(columns, _MOST_COLUMNS)
        is_aligned = not (np.concatenate([widths, *positions]) % 4).any()
        return cls(max(1, _VALUES_AT_ONCE // columns), columns, 4 if is_aligned else 1)


@helper
def record_and_turn(turns: tl.tensor) -> tl.tensor:
    tl.static_assert(_FORMAT >= 0)
    program = tl.program_id(0).to(tl.int64)
    return program // turns, program % turns


@helper
def truth(condition: tl.tensor) -> tl.tensor:
    """A single condition, to combine with a mask. Triton's interpreter would spread it as an integer."""
    return tl.where(condition, True, False)


@helper
def aligned(position: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The same number, in a form from which the compiler sees that it may move four values at once."""
    return position // ALIGNED * ALIGNED


@helper
def last_at_most(rising: tl.tensor, first: tl.tensor, count: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """For each limit, the last `i` below `count` for which `rising[first + i]` does not exceed it, or 0.

    Given a batch's offsets and the positions of ids, that is each id's bag. `rising[first]` is never read.
    """
    low = tl.zeros_like(limits).to(tl.int64)
    size = count
    while size > 1:
        half = size // 2
        low = tl.where(tl.load(rising + first + low + half) <= limits, low + half, low)
        size -= half
    return low
