"""`route`: checks a batch's ids, and sorts them by the part that they fall in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.schedule.header import tally_edges
from coshard.schedule.locator import BAD_ID_LEAF, NO_PART, NO_PART_LEAF
from coshard.schedule.records import RecordArray
from coshard.schedule.wire import Signal
from coshard_torch.primitives.data import Batch, Lanes, Records, Routed, upload
from coshard_torch.primitives.hashing import bucket_starts, mix, spots_of
from coshard_torch.primitives.indexing import changes, count_by, offsets_of, owners, running_sum, stable_order

_UNCHECKED = -1


def route(batch: Batch, lanes: Lanes, tally: Tensor) -> Routed:
    """Fills in `tally`, which starts as zeros. The host waits for nothing.

    Take the bags [7, 2] and [8, 7], of a table whose rows 0-4 are part 0 and rows 5-9 part 1:

                        part        vector         rows sent      lengths sent   vectors
        EVERY_BAG       1 0 1 1     (not used)     2 | 2 3 2      1 0 | 1 2      2 | 2
        FILLED_BAGS     1 0 1 1     0 0 1 -1       2 | 2 3 2      1 0 | 1 2      1 | 2
        DISTINCT_IDS    1 0 1 1     0 0 1 0        2 | 2 3                       1 | 2

    A dynamic table is sent its raw ids, each to the part that has its bucket. Repeats are found by sorting
    on the ids' spots, so an id may go twice if another has the same spot. That changes no result.

    Bad ids and lengths are flagged in the tally. After bad lengths nothing else in it may be used, and
    after NO_ROOM nothing of the parts'.
    """
    ids = batch.ids
    lengths = batch.lengths
    size = len(batch.ids)
    by_bag = lanes.lanes.derived("by bag", lambda: _ByBag.of(lanes, len(lengths)))
    offsets = offsets_of(lengths.clamp(0, size)).clamp(0, size)
    flags = ((lengths.sum() != size) | (lengths < 0).any()) * int(Signal.BAD_LENGTHS)
    bag = owners(offsets, size if len(lengths) else 0)
    limit = by_bag.rows.index_select(0, bag)
    is_bad = ((ids[: len(bag)] < 0) | (ids[: len(bag)] >= limit)) & (limit != _UNCHECKED)
    longest = torch.cat([lengths * by_bag.sends_length, lengths.new_zeros(1)]).max()

    of_lane = lanes.lanes.column
    lane = lanes.parts.column("lane")
    lane_first = offsets.index_select(0, of_lane("first_bag"))
    lane_ids = offsets.index_select(0, of_lane("first_bag") + of_lane("bags")) - lane_first
    first = lane_first[lane]
    sent = lane_ids[lane]
    vectors = sent
    nothing = torch.empty(0, dtype=torch.int32, device=ids.device)
    routed = Routed(batch, offsets, nothing, nothing, ids[:0], batch.weights, nothing)
    if lanes.layers:
        routed, counts = _sort(routed, lanes, by_bag.lane.index_select(1, bag).flatten(), bag)
        flags = flags + ((lane_ids * of_lane("sorts")).sum() > lanes.room) * int(Signal.NO_ROOM)
        sorts = of_lane("sorts")[lane] == 1
        first, sent, vectors = (
            torch.where(sorts, *pair) for pair in zip(counts, (first, sent, vectors), strict=True)
        )
    bags = (of_lane("bags") * of_lane("sends_lengths"))[lane]
    every_bag = (of_lane("sends_lengths") - of_lane("skips_empty_bags"))[lane] == 1
    words = [
        torch.stack([longest.long(), flags + is_bad.any() * int(Signal.BAD_ID)]),
        torch.stack([lane_first, lane_ids], dim=1).flatten(),
        torch.stack([first, sent, bags, torch.where(every_bag, bags, vectors)], dim=1).flatten(),
    ]
    tally[: tally_edges(len(lanes.lanes), len(lanes.parts))[-1]] = torch.cat(words)
    return routed


class _ByBag(NamedTuple):
    """For each bag of a batch: the fewest rows of the fixed tables that read it, whether its length is sent,
    and in each layer the lane that sorts it, or -1.
    """

    rows: Tensor
    sends_length: Tensor
    lane: Tensor

    @classmethod
    def of(cls, lanes: Lanes, bags: int) -> _ByBag:
        found: RecordArray = lanes.lanes.host
        rows = np.full(bags, _UNCHECKED)
        sends_length = np.zeros(bags, dtype=bool)
        lane = np.full((lanes.layers, bags), -1)
        for number in np.argsort(-found["rows"]).tolist():
            each = found[number]
            own = slice(each["first_bag"], each["first_bag"] + each["bags"])
            if not each["buckets"]:
                rows[own] = each["rows"]
            sends_length[own] |= bool(each["sends_lengths"])
            if each["sorts"]:
                lane[each["layer"], own] = number
        return cls(*(upload(array, lanes.lanes.device) for array in (rows, sends_length, lane)))


def locate(nodes: Records, depth: int, node: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's part and its row there, from the roots `node`. `coshard.schedule.locator` explains the step.

    Division rounds down, never toward zero: an Ascend 910B does the latter in float32, even for int64.
    """
    for _ in range(depth):
        block = nodes.column("block")[node]
        fanout = nodes.column("fanout")[node]
        blocks = ids.div(block, rounding_mode="floor").minimum(nodes.column("last_block")[node])
        rounds = blocks.div(fanout, rounding_mode="floor")
        node = nodes.column("first_child")[node] + blocks - rounds * fanout
        ids = ids - (blocks - rounds) * block
    return nodes.column("part")[node], ids


def _sort(
    routed: Routed, lanes: Lanes, lane: Tensor, bag: Tensor
) -> tuple[Routed, tuple[Tensor, Tensor, Tensor]]:
    """Takes each entry's lane. Gives, for each part, where its run starts, and its ids and its vectors."""
    batch = routed.batch
    parts = len(lanes.parts)
    nothing = torch.full_like(lane, -1, dtype=torch.int32)
    entry = _entries_to_sort(lane >= 0, lanes.room)
    in_batch = entry - entry.div(max(len(bag), 1), rounding_mode="floor") * len(bag)
    ids = batch.ids.index_select(0, in_batch)
    bag = bag.index_select(0, in_batch)
    lane = lane.index_select(0, entry)
    in_a_lane = lane >= 0
    lane = lane.clamp(min=0)

    def of_lane(field: str) -> Tensor:
        return lanes.lanes.column(field).index_select(0, lane)

    # An id is located by its `place`, sent as its `row`, and sorted by its `likeness` to find repeats.
    place = ids
    if has_raw_ids := lanes.lanes.host["buckets"].any():
        is_raw = of_lane("buckets") > 0
        spots = spots_of(mix(ids))
        place = torch.where(is_raw, bucket_starts(spots, of_lane("buckets")), ids)
    in_range = (place >= 0) & (place < of_lane("rows"))
    root = torch.where(in_a_lane, torch.where(in_range, of_lane("root"), BAD_ID_LEAF), NO_PART_LEAF)
    part_in_lane, row = locate(lanes.nodes, lanes.depth, root, place * in_range)
    likeness = row
    if has_raw_ids:
        likeness = torch.where(is_raw, spots, row)
        row = torch.where(is_raw, ids, row)
    is_sent = part_in_lane > NO_PART
    merges = of_lane("merges_repeats") == 1
    # Entries that are not sent count toward one more part and one more length, which are then dropped.
    part = torch.where(is_sent, of_lane("first_part") + part_in_lane, parts)
    length = of_lane("first_length") + part_in_lane * of_lane("bags") + bag - of_lane("first_bag")
    length = torch.where(is_sent & (of_lane("sends_lengths") == 1), length, lanes.sorted_lengths)
    lengths = count_by(length, is_sent, lanes.sorted_lengths + 1)[:-1]

    past_keys = key_limit(lanes)
    first_key = lanes.parts.column("first_key").index_select(0, part.clamp(max=parts - 1))
    key = torch.where(is_sent, first_key + likeness * merges, past_keys)
    order = stable_order(key, past_keys + 1)
    skips = of_lane("skips_empty_bags")[order] == 1
    key, part, row, bag, merges = (each.index_select(0, order) for each in (key, part, row, bag, merges))

    starts_vector = changes(key) | torch.where(merges, changes(row), changes(bag) | ~skips)
    entries = count_by(part, torch.ones_like(part), parts + 1)
    vectors = count_by(part, starts_vector, parts + 1)
    first = offsets_of(entries)[:-1]
    number = running_sum(starts_vector) - 1 - offsets_of(vectors).index_select(0, part)
    vector = torch.where((starts_vector | merges) & (part < parts), number, -1)
    position = torch.where(
        merges & (part < parts), first[part] + number, torch.arange(len(order), device=ids.device)
    )
    routed = routed._replace(
        part=nothing.index_copy(0, entry, part_in_lane.int()),
        vector=nothing.index_copy(0, entry[order], vector.int()),
        rows=torch.empty_like(row).index_copy_(0, position, row),
        weights=None if batch.weights is None else batch.weights.index_select(0, in_batch[order]),
        lengths=lengths.int(),
    )
    part_merges = lanes.lanes.column("merges_repeats")[lanes.parts.column("lane")] == 1
    return routed, (first[:-1], torch.where(part_merges, vectors[:-1], entries[:-1]), vectors[:-1])


def _entries_to_sort(in_a_lane: Tensor, room: int) -> Tensor:
    """Those that are in a lane that sorts. Any room that is left over goes to one that is not.

    >>> _entries_to_sort(torch.tensor([1, 0, 1, 1, 1]).bool(), room=5).tolist()
    [0, 1, 2, 3, 4]
    >>> _entries_to_sort(torch.tensor([0, 0, 1, 1, 0]).bool(), room=3).tolist()
    [2, 3, 4]
    """
    entry = torch.arange(len(in_a_lane), device=in_a_lane.device)
    if room >= len(entry):
        return entry
    slot = running_sum(in_a_lane) - 1
    chosen = entry.new_empty(room + 1).index_copy_(
        0, torch.where(in_a_lane, slot, room).clamp(max=room), entry
    )
    return torch.where(entry[:room] <= slot[-1], chosen[:room], chosen[room])


def key_limit(lanes: Lanes) -> int:
    """Every entry that is sent has a sort key below this."""
    last = lanes.parts.host[-1]
    return int(last["first_key"] + last["keys"])
