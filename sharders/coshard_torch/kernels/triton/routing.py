"""`route`: one kernel checks the ids, and gives a key to each that is to be sorted. Then see `numbering`."""

import torch
import triton.language as tl
from torch import Tensor

from coshard.schedule import locator
from coshard.schedule.header import tally_edges
from coshard.schedule.wire import Signal
from coshard_torch.kernels.triton.hashing import bucket_start, mix, spot_of
from coshard_torch.kernels.triton.kernels import (
    LANE,
    LANE_TALLY,
    NODE,
    PART,
    PART_TALLY,
    SUMMARY,
    helper,
    kernel,
    last_at_most,
)
from coshard_torch.kernels.triton.launching import Launcher, blocks_of, record_and_turn
from coshard_torch.kernels.triton.numbering import Unsorted, number_entries
from coshard_torch.kernels.triton.sorting import FIRST_KEY, key_type
from coshard_torch.primitives.data import Batch, Lanes, Routed
from coshard_torch.primitives.routing import key_limit

_BAD_ID = tl.constexpr(int(Signal.BAD_ID))
_BAD_LENGTHS = tl.constexpr(int(Signal.BAD_LENGTHS))
_NO_ROOM = tl.constexpr(int(Signal.NO_ROOM))
_BAD_ID_LEAF = tl.constexpr(locator.BAD_ID_LEAF)
# The host does not know how the ids fall on the lanes, so it allows for one with this many times its share.
_UNEVENNESS = 8


def route(launcher: Launcher, batch: Batch, lanes: Lanes, tally: Tensor) -> Routed:
    size = len(batch.ids)
    count = len(lanes.lanes)
    first_lane, first_part, _ = tally_edges(count, len(lanes.parts))
    # An Ascend leaves sums of int64 to its slow AI-CPU.
    offsets = batch.ids.new_empty(len(batch.lengths) + 1, dtype=torch.int32)
    torch.cumsum(batch.lengths, 0, dtype=torch.int32, out=offsets[1:])
    # Room that no entry takes keeps the key 0. One launch clears both the keys and the counts of lengths.
    kind = key_type(key_limit(lanes))
    key_words = lanes.room * kind.itemsize // 4
    make = offsets.new_zeros if lanes.layers else offsets.new_empty
    keys, counted = make(key_words + lanes.sorted_lengths).split([key_words, lanes.sorted_lengths])
    unsorted = Unsorted(
        keys=keys.view(kind),
        entry=offsets.new_empty(lanes.room),
        part=offsets.new_empty(lanes.room),
        row=batch.ids.new_empty(lanes.room),
        mark=batch.ids.new_empty(lanes.room),
    )
    part = offsets.new_empty(lanes.layers * size)
    vector = torch.empty_like(part)
    launcher.by_record(
        _locate,
        count,
        blocks_of(min(size, size * _UNEVENNESS // count), launcher.ids_at_once),
        batch.ids,
        batch.lengths,
        offsets,
        size,
        len(batch.lengths),
        lanes.lanes.tensor,
        lanes.parts.tensor,
        lanes.nodes.tensor,
        lanes.depth,
        tally[:first_lane].view(torch.int32),
        tally[first_lane:],
        tally[first_part:],
        lanes.room,
        *unsorted,
        part,
        vector,
        counted,
        AT_ONCE=launcher.ids_at_once,
    )
    rows, weights = number_entries(launcher, batch, lanes, unsorted, tally[first_part:], vector)
    return Routed(batch, offsets, part, vector, rows, weights, counted)


@kernel
def _locate(
    ids: tl.tensor,
    lengths: tl.tensor,
    offsets: tl.tensor,
    size: tl.int64,
    total_bags: tl.int64,
    lanes: tl.tensor,
    parts: tl.tensor,
    nodes: tl.tensor,
    depth: tl.int64,
    summary: tl.tensor,
    lane_tallies: tl.tensor,
    part_tallies: tl.tensor,
    room: tl.int64,
    keys: tl.tensor,
    entry_of_slot: tl.tensor,
    part_of_slot: tl.tensor,
    row_of_slot: tl.tensor,
    mark_of_slot: tl.tensor,
    part: tl.tensor,
    vector: tl.tensor,
    counted: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """`summary` has the halves of each word, of which the first is the low one. `Unsorted` explains slots."""
    number, turn = record_and_turn(first_program, turns)
    lane = lanes + number * LANE.words
    each = tl.arange(0, AT_ONCE)
    first_bag = tl.load(lane + LANE.first_bag)
    bags = tl.load(lane + LANE.bags)
    sorts = tl.load(lane + LANE.sorts)
    sends_lengths = tl.load(lane + LANE.sends_lengths)
    merges = tl.load(lane + LANE.merges_repeats)
    skips = tl.load(lane + LANE.skips_empty_bags)
    buckets = tl.load(lane + LANE.buckets)
    first = _offset(offsets, first_bag, size)
    stop = tl.maximum(_offset(offsets, first_bag + bags, size), first)
    first_slot = _entries_before(lanes, number * sorts, offsets, size, AT_ONCE)
    has_room = first_slot + (stop - first) * sorts <= room
    if turn == 0:
        _tally_lane(
            lane, lane_tallies + number * LANE_TALLY.words, part_tallies, first, stop - first, AT_ONCE
        )

    longest = tl.zeros((AT_ONCE,), tl.int32)
    for start in range(turn * AT_ONCE, bags * sends_lengths, turns * AT_ONCE):
        found = tl.load(lengths + first_bag + start + each, start + each < bags, other=0)
        longest = tl.maximum(longest, found.to(tl.int32))
    if tl.max(longest) > 0:
        tl.atomic_max(summary + 2 * SUMMARY.longest_bag, tl.max(longest))

    bad_ids = tl.zeros((AT_ONCE,), tl.int32)
    for start in range(first + turn * AT_ONCE, stop, turns * AT_ONCE):
        position = start + each
        is_id = position < stop
        asked = tl.load(ids + position, is_id, other=0)
        row = asked
        spot = asked
        if buckets != 0:
            spot = spot_of(mix(asked))
            row = bucket_start(spot, buckets)
        is_bad = (row < 0) | (row >= tl.load(lane + LANE.rows))
        bad_ids |= is_bad.to(tl.int32)
        if (sorts != 0) & has_room:
            root = tl.where(is_bad, _BAD_ID_LEAF, tl.load(lane + LANE.root))
            in_lane, row = _walk(nodes, depth, root, tl.where(is_bad, 0, row))
            entry = tl.load(lane + LANE.layer) * size + position
            tl.store(part + entry, in_lane.to(tl.int32), is_id)
            tl.store(vector + entry, -1, is_id)
            is_sent = is_id & (in_lane >= 0)
            in_lane = tl.maximum(in_lane, 0)
            own_part = tl.load(lane + LANE.first_part) + in_lane
            bag = last_at_most(offsets + first_bag, bags * sends_lengths, position, 1)
            key = tl.load(parts + own_part * PART.words + PART.first_key) + FIRST_KEY
            key += tl.where(buckets != 0, spot, row) * merges
            row = tl.where(buckets != 0, asked, row)
            slot = first_slot - first + position
            tl.store(keys + slot, tl.where(is_sent, key, 0).to(keys.dtype.element_ty), is_id)
            tl.store(entry_of_slot + slot, entry.to(tl.int32), is_id)
            tl.store(part_of_slot + slot, own_part.to(tl.int32), is_id)
            tl.store(row_of_slot + slot, row, is_id)
            tl.store(
                mark_of_slot + slot, tl.where(merges != 0, row, tl.where(skips != 0, bag, position)), is_id
            )
            if sends_lengths != 0:
                length = counted + tl.load(lane + LANE.first_length) + in_lane * bags + bag
                tl.atomic_add(length, 1, is_sent, sem="relaxed")

    flags = tl.max(bad_ids) * _BAD_ID + tl.where(has_room, 0, _NO_ROOM)
    flags += _has_bad_lengths(lengths, offsets, size, total_bags, AT_ONCE) * _BAD_LENGTHS
    if flags != 0:
        tl.atomic_or(summary + 2 * SUMMARY.flags, flags)


@helper
def _offset(offsets: tl.tensor, bag: tl.tensor, size: tl.tensor) -> tl.tensor:
    """It stays within the ids whatever the lengths are. The first offset may not be written yet."""
    return tl.minimum(tl.maximum(tl.where(bag > 0, tl.load(offsets + bag), 0).to(tl.int64), 0), size)


@helper
def _entries_before(
    lanes: tl.tensor, count: tl.tensor, offsets: tl.tensor, size: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """The ids of those that sort among the first `count` lanes."""
    total = count * 0
    for start in range(0, count, AT_ONCE):
        number = start + tl.arange(0, AT_ONCE)
        lane = lanes + tl.minimum(number, count - 1) * LANE.words
        first_bag = tl.load(lane + LANE.first_bag)
        ids = _offset(offsets, first_bag + tl.load(lane + LANE.bags), size) - _offset(
            offsets, first_bag, size
        )
        total += tl.sum(tl.where(number < count, tl.maximum(ids, 0) * tl.load(lane + LANE.sorts), 0))
    return total


@helper
def _has_bad_lengths(
    lengths: tl.tensor, offsets: tl.tensor, size: tl.tensor, bags: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """All programs share this, because it covers keys that no lane reads. A sum that overflows is bad too."""
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
    faults = tl.zeros((AT_ONCE,), tl.int32)
    for start in range(tl.program_id(0).to(tl.int64) * AT_ONCE, bags, tl.num_programs(0) * AT_ONCE):
        bag = start + tl.arange(0, AT_ONCE)
        length = tl.load(lengths + bag, bag < bags, other=0)
        end = tl.load(offsets + bag + 1, bag < bags, other=0)
        faults |= ((length < 0) | (length > size) | (end < 0) | (end > size)).to(tl.int32)
    return tl.max(faults) | (_offset(offsets, bags, size) != size).to(tl.int32)


@helper
def _tally_lane(
    lane: tl.tensor,
    tally: tl.tensor,
    part_tallies: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """All of the tally that does not wait for the sort."""
    tl.store(tally + LANE_TALLY.first_id, first)
    tl.store(tally + LANE_TALLY.ids, count)
    sends_lengths = tl.load(lane + LANE.sends_lengths)
    parts = tl.load(lane + LANE.parts)
    lengths = tl.load(lane + LANE.bags) * sends_lengths
    is_whole = 1 - tl.load(lane + LANE.sorts)
    vectors = tl.where(sends_lengths > tl.load(lane + LANE.skips_empty_bags), lengths, count * is_whole)
    for start in range(0, parts, AT_ONCE):
        each = start + tl.arange(0, AT_ONCE)
        counts = part_tallies + (tl.load(lane + LANE.first_part) + each) * PART_TALLY.words
        tl.store(counts + PART_TALLY.first_id, first * is_whole, each < parts)
        tl.store(counts + PART_TALLY.ids, count * is_whole, each < parts)
        tl.store(counts + PART_TALLY.lengths, lengths, each < parts)
        tl.store(counts + PART_TALLY.vectors, vectors, each < parts)


@helper
def _walk(nodes: tl.tensor, depth: tl.tensor, node: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Each id's part, and its row there. `coshard.schedule.locator` explains the step."""
    for _ in range(depth):
        record = nodes + node * NODE.words
        block = tl.load(record + NODE.block)
        fanout = tl.load(record + NODE.fanout)
        blocks = tl.minimum(row // block, tl.load(record + NODE.last_block))
        rounds = blocks // fanout
        node = tl.load(record + NODE.first_child) + blocks - rounds * fanout
        row = row - (blocks - rounds) * block
    return tl.load(nodes + node * NODE.words + NODE.part), row
