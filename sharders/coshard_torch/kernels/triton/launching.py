"""How work is shared among programs, so that one launch serves any number of tables, of any sizes.

There are two ways. Where tables differ much in their work, all of it is numbered, and each program takes a
*span* of the numbers. Elsewhere each record gets `turns` programs, which take turns at its blocks of work.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from coshard.arrays import Ints
from coshard.schedule.stores import ALIGNMENT
from coshard_torch.kernels.triton.kernels import FORMAT, helper

_MOST_WARPS = 16
_WIDEST_LOAD_BYTES = 16
_FEWEST_COLUMNS = 16
_MOST_COLUMNS = 128


class Tiling(NamedTuple):
    """A program works on `VALUES` values at once, as rows of `COLUMNS`.

    So that narrow rows leave few threads idle, a kernel is compiled in several `SHAPES`, each with a quarter
    of the columns of the one before it.
    """

    VALUES: int
    COLUMNS: int
    SHAPES: int

    @property
    def rows(self) -> int:
        return self.VALUES // self.COLUMNS


@dataclass(frozen=True)
class Launcher:
    """The settings of all launches. The self-test times some others beside these.

    With `ids_ahead`, a program asks for the rows of that many ids of a bag before it waits for the first.
    NVIDIA's compiler keeps a lookup to that only if it is told how many registers to use.
    """

    warps: int = 4
    values_at_once: int = 1024
    ids_at_once: int = 512
    ids_ahead: int = 4
    lookup_registers: int = 96
    # triton-ascend refuses any more.
    most_programs: int = 2**16 - 1

    def tiling(self, widths: Ints, whole_rows: bool = False) -> Tiling:
        columns = max(_FEWEST_COLUMNS, 1 << (int(widths.max()) - 1).bit_length())
        columns = columns if whole_rows else min(columns, _MOST_COLUMNS)
        shapes = 1
        while columns >> 2 * shapes >= max(_FEWEST_COLUMNS, widths.min()):
            shapes += 1
        # triton-ascend cannot compile a block of one row.
        return Tiling(max(self.values_at_once, 2 * columns), columns, shapes)

    def in_spans(self, kernel: Any, total: int, at_once: int, *arguments: Any, **constants: object) -> None:
        """The kernel calls `span_of_program` with the same `total` and `at_once`."""
        if total:
            self._launch(kernel, min(blocks_of(total, at_once), self.most_programs), arguments, constants)

    def by_record(self, kernel: Any, records: int, blocks: int, *arguments: Any, **constants: object) -> None:
        """The largest record has that many `blocks`. The kernel calls `record_and_turn`."""
        turns = max(1, min(blocks, self.most_programs // max(records, 1)))
        for first in range(0, records * turns, self.most_programs):
            programs = min(records * turns - first, self.most_programs)
            self._launch(kernel, programs, (*arguments, first, turns), constants)

    def _launch(
        self, kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        device = arguments[0].device
        # triton-ascend has neither setting, and prints a warning if it is given one.
        if device.type != "npu":
            # Rows too wide for the usual block get more threads, and not more registers for each.
            warps = self.warps * options.get("VALUES", self.values_at_once) // self.values_at_once
            options = options | {"num_warps": min(warps, _MOST_WARPS), "enable_fp_fusion": True}
        with nullcontext() if device.type == "cpu" else torch.get_device_module(device.type).device(device):
            kernel[(programs,)](*arguments, **options)


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def blocks_of(count: int, at_once: int) -> int:
    return -(-int(count) // at_once)


def alignment_of(*positions: Ints, itemsize: int = 4) -> int:
    """What a kernel may assume to divide all of them, as far as that lets it move more values at once."""
    divisor = np.gcd.reduce(np.concatenate(positions))
    return next(each for each in (_WIDEST_LOAD_BYTES // itemsize, ALIGNMENT, 1) if divisor % each == 0)


@helper
def span_of_program(total: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    """Its first number and its stop. It begins at a multiple of `AT_ONCE`, and may be empty."""
    tl.static_assert(FORMAT >= 0)
    size = tl.cdiv(tl.cdiv(total, AT_ONCE), tl.num_programs(0)) * AT_ONCE
    first = tl.program_id(0).to(tl.int64) * size
    return first, tl.minimum(first + size, total)


@helper
def record_and_turn(first_program: tl.tensor, turns: tl.tensor) -> tl.tensor:
    tl.static_assert(FORMAT >= 0)
    program = first_program + tl.program_id(0).to(tl.int64)
    record = program // turns
    return record, program - record * turns


@helper
def shape_for(width: tl.tensor, COLUMNS: tl.constexpr, SHAPES: tl.constexpr) -> tl.tensor:
    """The narrowest shape that holds the width. Shape `n` has `COLUMNS >> 2 * n` columns."""
    found = width * 0
    for shape in tl.static_range(1, SHAPES):
        found += (width <= COLUMNS >> 2 * shape).to(tl.int64)
    return found
