"""The index arithmetic that the references share.

It keeps to operators that run on an Ascend NPU's vector cores: sums of int32, `index_select`, `index_add_`
and floor division. None makes the host wait, and none gives one long run to a single warp of a GPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coshard.arrays import Ints, Mask, edges_of
from coshard_torch.primitives.data import upload

# float32 holds every integer below this.
_EXACT_IN_FLOAT = 2**24
# The `limit` for keys that may be negative too.
ANY_INT64 = 2**63


def chunk_rows(width: int, device: torch.device) -> int:
    """How many rows to work on at once: what stays in a CPU's cache, or 64 MiB on an accelerator."""
    return max(1, (2**18 if device.type == "cpu" else 2**24) // width)


def running_sum(counts: Tensor) -> Tensor:
    """The totals must be below 2³¹."""
    return counts.int().cumsum(0, dtype=torch.int32).long()


def offsets_of(counts: Tensor) -> Tensor:
    return running_sum(torch.cat([counts.new_zeros(1), counts]))


def count_by(index: Tensor, amounts: Tensor, size: int) -> Tensor:
    """`bincount`, without its two waits for the device."""
    return (
        torch.zeros(size, dtype=torch.int32, device=index.device).index_add_(0, index, amounts.int()).long()
    )


def owners(offsets: Tensor, total: int) -> Tensor:
    """The run that each of `total` positions is in.

    >>> owners(torch.tensor([0, 2, 2, 3]), 3)
    tensor([0, 0, 2])
    """
    inner = offsets[1:-1]
    return running_sum(count_by(inner, torch.ones_like(inner), total + 1)[:total])


class Runs:
    """Runs whose lengths the host knows, laid end to end.

    >>> runs = Runs(np.array([2, 0, 3]), torch.device("cpu"))
    >>> runs.repeat(np.array([7, 8, 9])).tolist(), runs.positions(np.array([10, 0, 20]), step=2).tolist()
    ([7, 7, 9, 9, 9], [10, 12, 20, 22, 24])
    """

    def __init__(self, counts: Ints, device: torch.device) -> None:
        self._edges = edges_of(counts)
        self._device = device
        self.total = int(self._edges[-1])
        self._owner = owners(upload(self._edges, device), self.total)

    def repeat(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self._device).index_select(0, self._owner)

    def positions(self, starts: Ints, step: Ints | int = 1) -> Tensor:
        counted = torch.arange(self.total, device=self._device)
        steps = step if isinstance(step, int) else self.repeat(step)
        return self.repeat(starts - self._edges[:-1] * step) + counted * steps


def stable_order(keys: Tensor, limit: int) -> Tensor:
    """The positions of `keys`, which are below `limit`, by rising key along the last dim."""
    if keys.device.type != "npu":
        return (keys.int() if limit <= 2**31 else keys).argsort(stable=True)
    # An NPU sorts only floats on its vector cores, so it sorts by one exact digit at a time.
    order = torch.arange(keys.shape[-1], device=keys.device).expand_as(keys)
    place = 1
    while place < limit:
        digit = keys.gather(-1, order).div(place, rounding_mode="floor")
        place = place * _EXACT_IN_FLOAT
        if place < limit:
            digit = digit - digit.div(_EXACT_IN_FLOAT, rounding_mode="floor") * _EXACT_IN_FLOAT
        order = order.gather(-1, digit.float().argsort(stable=True))
    return order


def worth_visiting(is_needed: Tensor) -> Tensor:
    """Rising positions that include the needed ones. To pick just those would make a device's host wait."""
    if is_needed.device.type == "cpu":
        return is_needed.nonzero().squeeze(1)
    return torch.arange(len(is_needed), device=is_needed.device)


def changes(values: Tensor) -> Tensor:
    """Whether each value differs from the one before it. The first does."""
    return torch.cat([torch.ones_like(values[:1], dtype=torch.bool), values[1:] != values[:-1]])


def groups(*columns: Ints) -> Iterator[tuple[list[int], Mask]]:
    """Each distinct combination of the columns' values, and the records that have it."""
    table = np.stack(columns, axis=1)
    for values in np.unique(table, axis=0):
        yield values.tolist(), (table == values).all(axis=1)


class Rows(NamedTuple):
    """Rows of `width` values that start at `starts` in a flat buffer.

    torch can index only equal slices of a buffer, so a row is addressed as slices of `grain` values, which
    must divide the width and every start. Where it is the width itself, rows move whole.
    """

    flat: Tensor
    starts: Tensor
    width: int
    grain: int

    def slices(self) -> Tensor:
        return self.flat[: len(self.flat) // self.grain * self.grain].view(-1, self.grain)

    def slice_numbers(self, rows: slice) -> Tensor:
        first = self.starts[rows].div(self.grain, rounding_mode="floor")
        if self.grain == self.width:
            return first
        return (first.unsqueeze(1) + torch.arange(self.width // self.grain, device=first.device)).flatten()

    def read(self, rows: slice) -> Tensor:
        return self.slices().index_select(0, self.slice_numbers(rows)).view(-1, self.width).float()

    def clear(self) -> None:
        self.slices().index_fill_(0, self.slice_numbers(slice(None)), 0)


def add_rows(target: Rows, source: Rows, factors: Tensor | None = None, absent: Tensor | None = None) -> None:
    """Adds each row of `source`, times its factor, to the same row of `target`, unless it is `absent`."""
    step = chunk_rows(source.width, source.flat.device)
    for start in range(0, len(source.starts), step):
        rows = slice(start, start + step)
        values = source.read(rows)
        if factors is not None:
            values *= factors[rows].unsqueeze(1)
        if absent is not None:
            values.masked_fill_(absent[rows].unsqueeze(1), 0)
        target.slices().index_add_(0, target.slice_numbers(rows), values.view(-1, target.grain))


def dot_products(first: Rows, second: Rows) -> Tensor:
    """Of each pair of rows, on the device of the second."""
    step = chunk_rows(first.width, second.flat.device)
    device = second.flat.device
    chunks = (slice(start, start + step) for start in range(0, max(len(first.starts), 1), step))
    return torch.cat([(first.read(rows).to(device) * second.read(rows)).sum(dim=1) for rows in chunks])
