"""The second half of `route`: torch sorts the entries' keys, and two kernels number their vectors."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from coshard_torch.kernels.triton.kernels import LANE, PART, PART_TALLY, helper, kernel
from coshard_torch.kernels.triton.launching import Launcher, span_of_program
from coshard_torch.kernels.triton.sorting import sort_keys
from coshard_torch.primitives.data import Batch, Lanes
from coshard_torch.primitives.routing import key_limit


class Unsorted(NamedTuple):
    """The entries of the lanes that sort, end to end, each in a *slot*. One that is not sent has the key 0.

    `part` counts through all lanes. Entries with one key share a vector if they have one `mark`.
    """

    keys: Tensor
    entry: Tensor
    part: Tensor
    row: Tensor
    mark: Tensor


def number_entries(
    launcher: Launcher, batch: Batch, lanes: Lanes, unsorted: Unsorted, part_tallies: Tensor, vector: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Completes `part_tallies` and `vector`, and gives the rows and the weights that are to be sent."""
    room = lanes.room
    rows = torch.empty_like(unsorted.row)
    weights = None if batch.weights is None else batch.weights.new_empty(room)
    if not room:
        return rows, weights
    at_once = launcher.ids_at_once
    in_order = (*sort_keys(launcher, unsorted.keys, key_limit(lanes)), room, unsorted.part, part_tallies)
    starts = torch.empty_like(unsorted.part)
    launcher.in_spans(_mark, room, at_once, *in_order, unsorted.mark, starts, AT_ONCE=at_once)
    launcher.in_spans(
        _number,
        room,
        at_once,
        *in_order,
        lanes.lanes.tensor,
        lanes.parts.tensor,
        starts,
        starts.cumsum(0, dtype=torch.int32),
        unsorted.entry,
        unsorted.row,
        rows if batch.weights is None else batch.weights,
        len(batch.ids),
        vector,
        rows,
        rows if weights is None else weights,
        WEIGHTED=weights is not None,
        AT_ONCE=at_once,
    )
    return rows, weights


@helper
def _in_order(
    keys: tl.tensor, order: tl.tensor, part_of_slot: tl.tensor, at: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """The key, the slot and the part at these places of the sorted order. The part is -1 if none is sent."""
    inside = tl.minimum(tl.maximum(at, 0), room - 1)
    key = tl.where(at == inside, tl.load(keys + inside), 0)
    slot = tl.load(order + inside)
    return key, slot, tl.load(part_of_slot + slot, key > 0, other=-1).to(tl.int64)


@kernel
def _mark(
    keys: tl.tensor,
    order: tl.tensor,
    room: tl.int64,
    part_of_slot: tl.tensor,
    part_tallies: tl.tensor,
    mark_of_slot: tl.tensor,
    starts: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """Notes where each part begins in the sorted order, and which entries start a vector."""
    first, stop = span_of_program(room, AT_ONCE)
    for start in range(first, stop, AT_ONCE):
        at = start + tl.arange(0, AT_ONCE)
        key, slot, part = _in_order(keys, order, part_of_slot, at, room)
        last_key, last_slot, last_part = _in_order(keys, order, part_of_slot, at - 1, room)
        has_same_key = (key > 0) & (key == last_key)
        mark = tl.load(mark_of_slot + slot, has_same_key, other=0)
        last_mark = tl.load(mark_of_slot + last_slot, has_same_key, other=1)
        tl.store(starts + at, (mark != last_mark).to(tl.int32), at < room)
        counts = part_tallies + part * PART_TALLY.words
        tl.store(counts + PART_TALLY.first_id, at, (key > 0) & (part != last_part))


@kernel
def _number(
    keys: tl.tensor,
    order: tl.tensor,
    room: tl.int64,
    part_of_slot: tl.tensor,
    part_tallies: tl.tensor,
    lanes: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    numbers: tl.tensor,
    entry_of_slot: tl.tensor,
    row_of_slot: tl.tensor,
    id_weights: tl.tensor,
    size: tl.int64,
    vector: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`numbers` counts the vectors that have started. Each part's last entry completes its tally."""
    first_place, stop = span_of_program(room, AT_ONCE)
    for start in range(first_place, stop, AT_ONCE):
        at = start + tl.arange(0, AT_ONCE)
        key, slot, part = _in_order(keys, order, part_of_slot, at, room)
        _, _, next_part = _in_order(keys, order, part_of_slot, at + 1, room)
        is_sent = key > 0
        is_last = is_sent & (next_part != part)
        part = tl.maximum(part, 0)
        counts = part_tallies + part * PART_TALLY.words
        lane = lanes + tl.load(parts + part * PART.words + PART.lane) * LANE.words
        first = tl.load(counts + PART_TALLY.first_id, is_sent, other=0)
        merges = tl.load(lane + LANE.merges_repeats) != 0
        number = tl.load(numbers + at, at < room, other=0) - tl.load(numbers + first)
        starts_vector = tl.load(starts + at, at < room, other=0) != 0
        entry = tl.load(entry_of_slot + slot, is_sent, other=0).to(tl.int64)
        tl.store(vector + entry, number, is_sent & (starts_vector | merges))
        position = tl.where(merges, first + number, at)
        tl.store(rows + position, tl.load(row_of_slot + slot, is_sent), is_sent & (starts_vector | ~merges))
        if WEIGHTED:
            tl.store(weights + at, tl.load(id_weights + entry - entry // size * size), at < room)
        has_every_bag = tl.load(lane + LANE.sends_lengths) > tl.load(lane + LANE.skips_empty_bags)
        tl.store(counts + PART_TALLY.ids, position - first + 1, is_last)
        tl.store(counts + PART_TALLY.vectors, number.to(tl.int64) + 1, is_last & ~has_every_bag)
