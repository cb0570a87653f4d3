"""`route`: one kernel checks the ids and gives each a key, torch sorts the keys, and two more number them."""

import torch
import triton.language as tl
from torch import Tensor

from coshard.schedule import locator
from coshard.schedule.header import tally_edges
from coshard.schedule.wire import Signal
from coshard_torch.kernels.triton.hashing import bucket_start, mix, spot_of
from coshard_torch.kernels.triton.kernels import (
    IDS_AT_ONCE,
    LANE,
    LANE_TALLY,
    NODE,
    PART,
    PART_TALLY,
    SUMMARY,
    helper,
    kernel,
    last_at_most,
    launch,
    record_and_turn,
    turns_for,
)
from coshard_torch.primitives.data import Batch, Lanes, Routed
from coshard_torch.primitives.routing import key_limit

_BAD_ID = tl.constexpr(int(Signal.BAD_ID))
_BAD_LENGTHS = tl.constexpr(int(Signal.BAD_LENGTHS))
_BAD_ID_LEAF = tl.constexpr(locator.BAD_ID_LEAF)
# The host does not know how the ids fall on the lanes, so it allows for one with this many times its share.
_UNEVENNESS = 8


def route(batch: Batch, lanes: Lanes, tally: Tensor) -> Routed:
    ids = batch.ids
    lengths = batch.lengths
    device = batch.ids.device
    size = len(ids)
    count = len(lanes.lanes)
    entries = lanes.layers * len(ids)
    first_lane, first_part, _ = tally_edges(count, len(lanes.parts))
    offsets = ids.new_empty(len(lengths) + 1)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    # An entry that is not sent keeps the key 0. Narrow keys take half the passes to sort.
    key_type = torch.int32 if key_limit(lanes) < 2**31 else torch.int64
    key_words = entries * key_type.itemsize // 4
    make = torch.zeros if lanes.layers else torch.empty
    zeros = make(key_words + lanes.sorted_lengths, dtype=torch.int32, device=device)
    keys = zeros[:key_words].view(key_type)
    counted = zeros[key_words:]
    part, vector, whole_part = (zeros.new_empty(entries) for _ in range(3))
    located, mark, rows = (ids.new_empty(entries) for _ in range(3))
    weights = None if batch.weights is None else batch.weights.new_empty(entries)

    tables = (lanes.lanes.tensor, lanes.parts.tensor)
    part_tallies = tally[first_part:]
    turns = turns_for(count, min(size, size * _UNEVENNESS // count), IDS_AT_ONCE)
    given = (ids, lengths, offsets, size, len(lengths))
    tallies = (tally, tally[first_lane:], part_tallies)
    made = keys, part, whole_part, located, mark, counted
    launch(
        _locate,
        count * turns,
        device,
        *given,
        *tables,
        lanes.nodes.tensor,
        lanes.depth,
        *tallies,
        *made,
        turns,
        IDS_AT_ONCE,
    )
    if entries:
        keys, order = keys.sort(stable=True)
        programs = -(-entries // IDS_AT_ONCE)
        starts = zeros.new_empty(entries)
        in_order = keys, order, entries, whole_part, part_tallies
        launch(_mark, programs, device, *in_order, mark, starts, IDS_AT_ONCE)
        numbers = starts.cumsum(0, dtype=torch.int32)
        sources = (located, ids if weights is None else batch.weights, size)
        targets = vector, rows, rows if weights is None else weights
        launch(
            _number,
            programs,
            device,
            *in_order,
            *tables,
            starts,
            numbers,
            *sources,
            *targets,
            weights is not None,
            IDS_AT_ONCE,
        )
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
    keys: tl.tensor,
    part: tl.tensor,
    whole_part: tl.tensor,
    located: tl.tensor,
    mark: tl.tensor,
    counted: tl.tensor,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """`whole_part` counts through all lanes. Entries with one key share a vector if they have one `mark`."""
    number, turn = record_and_turn(turns)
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
    stop = _offset(offsets, first_bag + bags, size)
    _check_lengths(lengths, offsets, size, total_bags, summary, AT_ONCE)
    for start in range(turn * AT_ONCE, bags * sends_lengths, turns * AT_ONCE):
        found = tl.load(lengths + first_bag + start + each, start + each < bags, other=0)
        tl.atomic_max(summary + SUMMARY.longest_bag, tl.max(found).to(tl.int64))
    if turn == 0:
        _tally_lane(
            lane, lane_tallies + number * LANE_TALLY.words, part_tallies, first, stop - first, AT_ONCE
        )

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
        if tl.max(is_bad.to(tl.int32)) > 0:
            tl.atomic_or(summary + SUMMARY.flags, _BAD_ID)
        if sorts != 0:
            root = tl.where(is_bad, _BAD_ID_LEAF, tl.load(lane + LANE.root))
            in_lane, row = _walk(nodes, depth, root, tl.where(is_bad, 0, row))
            entry = tl.load(lane + LANE.layer) * size + position
            is_sent = is_id & (in_lane >= 0)
            own_part = tl.load(lane + LANE.first_part) + in_lane
            bag = last_at_most(offsets, first_bag, bags * sends_lengths, position)
            key = 1 + tl.load(parts + own_part * PART.words + PART.first_key, is_sent, other=0)
            key += tl.where(buckets != 0, spot, row) * merges
            row = tl.where(buckets != 0, asked, row)
            tl.store(part + entry, in_lane.to(tl.int32), is_id)
            tl.store(keys + entry, key.to(keys.dtype.element_ty), is_sent)
            tl.store(whole_part + entry, own_part.to(tl.int32), is_sent)
            tl.store(located + entry, row, is_sent)
            tl.store(mark + entry, tl.where(merges != 0, row, tl.where(skips != 0, bag, position)), is_sent)
            if sends_lengths != 0:
                length = counted + tl.load(lane + LANE.first_length) + in_lane * bags + bag
                tl.atomic_add(length, 1, is_sent, sem="relaxed")


@helper
def _offset(offsets: tl.tensor, bag: tl.tensor, size: tl.tensor) -> tl.tensor:
    """It stays within the ids whatever the lengths are. The first offset may not be written yet."""
    return tl.minimum(tl.maximum(tl.load(offsets + bag, bag > 0, other=0), 0), size)


@helper
def _check_lengths(
    lengths: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    bags: tl.tensor,
    summary: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """All programs share this, because it covers keys that no lane reads."""
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        if tl.load(offsets + bags, bags > 0, other=0) != size:
            tl.atomic_or(summary + SUMMARY.flags, _BAD_LENGTHS)
    for start in range(tl.program_id(0).to(tl.int64) * AT_ONCE, bags, tl.num_programs(0) * AT_ONCE):
        bag = start + tl.arange(0, AT_ONCE)
        if tl.min(tl.load(lengths + bag, bag < bags, other=0)) < 0:
            tl.atomic_or(summary + SUMMARY.flags, _BAD_LENGTHS)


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


@helper
def _in_order(
    keys: tl.tensor, order: tl.tensor, whole_part: tl.tensor, at: tl.tensor, entries: tl.tensor
) -> tl.tensor:
    """The key, the entry and the part at these places of the sorted order. The part is -1 if none is sent."""
    exists = (at >= 0) & (at < entries)
    key = tl.load(keys + at, exists, other=0)
    entry = tl.load(order + at, exists, other=0)
    return key, entry, tl.load(whole_part + entry, key > 0, other=-1).to(tl.int64)


@kernel
def _mark(
    keys: tl.tensor,
    order: tl.tensor,
    entries: tl.int64,
    whole_part: tl.tensor,
    part_tallies: tl.tensor,
    mark: tl.tensor,
    starts: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """Notes where each part begins in the sorted order, and which entries start a vector."""
    at = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    key, entry, part = _in_order(keys, order, whole_part, at, entries)
    last_key, last_entry, last_part = _in_order(keys, order, whole_part, at - 1, entries)
    has_same_key = (key > 0) & (key == last_key)
    has_same_mark = tl.load(mark + entry, has_same_key, other=0) == tl.load(
        mark + last_entry, has_same_key, other=1
    )
    tl.store(starts + at, 1 - has_same_mark.to(tl.int32), at < entries)
    tl.store(
        part_tallies + part * PART_TALLY.words + PART_TALLY.first_id, at, (key > 0) & (part != last_part)
    )


@kernel
def _number(
    keys: tl.tensor,
    order: tl.tensor,
    entries: tl.int64,
    whole_part: tl.tensor,
    part_tallies: tl.tensor,
    lanes: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    numbers: tl.tensor,
    located: tl.tensor,
    id_weights: tl.tensor,
    size: tl.int64,
    vector: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    WEIGHTED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """`numbers` counts the vectors that have started. Each part's last entry completes its tally."""
    at = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    key, entry, part = _in_order(keys, order, whole_part, at, entries)
    is_sent = key > 0
    counts = part_tallies + part * PART_TALLY.words
    lane = lanes + tl.load(parts + part * PART.words + PART.lane, is_sent, other=0) * LANE.words
    first = tl.load(counts + PART_TALLY.first_id, is_sent, other=0)
    merges = tl.load(lane + LANE.merges_repeats) != 0
    number = tl.load(numbers + at, is_sent, other=0) - tl.load(numbers + first, is_sent, other=0)
    starts_vector = tl.load(starts + at, is_sent, other=0) != 0
    tl.store(vector + entry, tl.where(is_sent & (starts_vector | merges), number, -1), at < entries)
    position = tl.where(merges, first + number, at)
    tl.store(rows + position, tl.load(located + entry, is_sent), is_sent & (starts_vector | ~merges))
    if WEIGHTED:
        tl.store(weights + at, tl.load(id_weights + entry % size, is_sent), is_sent)
    _, _, next_part = _in_order(keys, order, whole_part, at + 1, entries)
    is_last = is_sent & (next_part != part)
    has_every_bag = tl.load(lane + LANE.sends_lengths) > tl.load(lane + LANE.skips_empty_bags)
    tl.store(counts + PART_TALLY.ids, position - first + 1, is_last)
    tl.store(counts + PART_TALLY.vectors, number.to(tl.int64) + 1, is_last & ~has_every_bag)
