"""`route`, lane by lane. A lane's sorted ids take the places of its entries, so lanes never meet."""

import numpy as np
from torch import Tensor

from coshard.schedule.header import Tally
from coshard.schedule.locator import BAD_ID
from coshard.schedule.wire import Signal
from coshard_torch.kernels.numba.hashing import bucket_start, mix, spot_of
from coshard_torch.kernels.numba.kernels import Array, Record, floats, helper, kernel, run, shares_for
from coshard_torch.kernels.numba.sorting import COUNTERS, bits_of, sort_words
from coshard_torch.primitives.data import Batch, Lanes, Routed, array_of, tensor_of

# Sorting an id takes about as long as copying this many values.
_VALUES_PER_ID = 16


def route(batch: Batch, lanes: Lanes, tally: Tensor) -> Routed:
    found = Tally.of(array_of(tally), len(lanes.lanes), len(lanes.parts))
    ids = array_of(batch.ids)
    entries = lanes.layers * len(ids)
    offsets = np.empty(batch.lengths.numel() + 1, np.int64)
    lengths = np.zeros(lanes.sorted_lengths, np.int32)
    part = np.empty(entries, np.int32)
    vector = np.empty(entries, np.int32)
    rows = np.empty(entries, np.int64)
    weights = np.empty(0 if batch.weights is None else entries, np.float32)
    if _add_up(array_of(batch.lengths), len(ids), offsets):
        shares = shares_for(len(ids) + entries * _VALUES_PER_ID)
        summaries = np.zeros(shares, found.summary.dtype)
        tables = (lanes.lanes.host, found.lanes, found.parts)
        run(_check, shares, ids, offsets, *tables, summaries)
        if lanes.layers:
            # Memory that a kernel never touches costs nothing, so each share has room for the longest lane.
            most = max(COUNTERS, len(lanes.parts), int(found.lanes["ids"].max()))
            scratch = np.empty((shares, 3, most), np.int64)
            given = (ids, floats(batch.weights), offsets)
            made = (part, vector, rows, weights, lengths)
            run(_sort, shares, *given, *tables, lanes.parts.host, lanes.nodes.host, *made, scratch)
        found.summary[0] = tuple(map(max, zip(*summaries.tolist(), strict=True)))
    else:
        found.summary["flags"] = Signal.BAD_LENGTHS
    sorted_weights = None if batch.weights is None else tensor_of(weights)
    return Routed(
        batch,
        tensor_of(offsets),
        tensor_of(part),
        tensor_of(vector),
        tensor_of(rows),
        sorted_weights,
        tensor_of(lengths),
    )


@kernel
def _add_up(lengths: Array, ids: int, offsets: Array) -> bool:
    """Makes the offsets, and says whether the lengths fit the ids."""
    total = offsets[0] = 0
    fits = True
    for bag in range(len(lengths)):
        fits &= 0 <= lengths[bag] <= ids
        total += lengths[bag]
        offsets[bag + 1] = total
    return fits and total == ids


_BAD_ID_FLAG = int(Signal.BAD_ID)


@kernel
def _check(
    ids: Array,
    offsets: Array,
    lanes: Array,
    lane_tallies: Array,
    part_tallies: Array,
    summaries: Array,
    share: int,
    shares: int,
) -> None:
    """All that a lane needs if it does not sort."""
    summary = summaries[share]
    for number in range(share, len(lanes), shares):
        lane = lanes[number]
        edges = offsets[lane.first_bag : lane.first_bag + lane.bags + 1]
        own = ids[edges[0] : edges[lane.bags]]
        lane_tallies[number].first_id = edges[0]
        lane_tallies[number].ids = len(own)
        # Read as unsigned, a negative id is huge, so one comparison finds both faults.
        largest = np.uint64(0)
        longest = 0
        for index in range(0 if lane.buckets else len(own)):
            largest = max(largest, np.uint64(own[index]))
        for bag in range(lane.bags * lane.sends_lengths):
            longest = max(longest, edges[bag + 1] - edges[bag])
        summary.flags |= _BAD_ID_FLAG * (largest >= np.uint64(lane.rows))
        summary.longest_bag = max(summary.longest_bag, longest)
        for counts in part_tallies[lane.first_part : lane.first_part + lane.parts]:
            counts.lengths = lane.bags * lane.sends_lengths
            if not lane.sorts:
                counts.first_id = edges[0]
                counts.ids = len(own)
                counts.vectors = lane.bags if lane.sends_lengths else len(own)


@kernel
def _sort(
    ids: Array,
    id_weights: Array,
    offsets: Array,
    lanes: Array,
    lane_tallies: Array,
    part_tallies: Array,
    parts: Array,
    nodes: Array,
    part: Array,
    vector: Array,
    rows: Array,
    weights: Array,
    lengths: Array,
    scratch: Array,
    share: int,
    shares: int,
) -> None:
    located = scratch[share, 0]
    words = scratch[share, 1]
    counters = scratch[share, 2]
    turn = 0
    for number in range(len(lanes)):
        lane = lanes[number]
        first = lane_tallies[number].first_id
        count = lane_tallies[number].ids
        turn += lane.sorts
        if not lane.sorts or turn % shares != share:
            continue
        tallies = part_tallies[lane.first_part :]
        entry = lane.layer * len(ids) + first
        own_part = part[entry:]
        own_vector = vector[entry:]
        _locate_all(nodes, lane, ids[first : first + count], own_part, located)
        # A counting sort. Each part's cursor begins at its first place, and ends after its last.
        cursors = counters[: lane.parts]
        cursors[:] = 0
        for index in range(count):
            cursors[max(own_part[index], 0)] += own_part[index] >= 0
        for each in range(lane.parts):
            tallies[each].first_id = entry
            tallies[each].ids = cursors[each]
            cursors[each] = entry
            entry += tallies[each].ids

        shift = bits_of(count)
        if lane.merges_repeats:
            _place_words(own_part[:count], located, lane.buckets != 0, shift, cursors, rows, own_vector)
        elif lane.sends_lengths:
            edges = offsets[lane.first_bag : lane.first_bag + lane.bags + 1]
            own_lengths = lengths[lane.first_length :]
            _place_bags(
                own_part, located, edges, id_weights, cursors, tallies, rows, weights, own_lengths, own_vector
            )
        else:
            _place_ids(own_part[:count], located, cursors, tallies, rows, own_vector)

        for each in range(lane.parts):
            counts = tallies[each]
            if lane.merges_repeats:
                own_rows = rows[counts.first_id :]
                key_bits = bits_of(parts[lane.first_part + each].keys)
                ordered = (
                    words if sort_words(own_rows, words, counters, counts.ids, shift, key_bits) else own_rows
                )
                counts.ids = _merge_repeats(ordered, counts.ids, shift, located, own_rows, own_vector)
                counts.vectors = counts.ids
            elif lane.sends_lengths and not lane.skips_empty_bags:
                counts.vectors = lane.bags
            elif not lane.sends_lengths:
                counts.vectors = counts.ids


@helper
def _place_words(
    part: Array, located: Array, is_dynamic: bool, shift: int, cursors: Array, rows: Array, vector: Array
) -> None:
    """For repeats to be merged, an id becomes `what it is sorted by << shift | its position`."""
    for index, own in enumerate(part):
        vector[index] = -1
        if own >= 0:
            likeness = spot_of(mix(located[index])) if is_dynamic else located[index]
            rows[cursors[own]] = likeness << shift | index
            cursors[own] += 1


@helper
def _place_ids(
    part: Array, located: Array, cursors: Array, tallies: Array, rows: Array, vector: Array
) -> None:
    """Each id has a vector of its own."""
    for index, own in enumerate(part):
        vector[index] = -1
        if own >= 0:
            position = cursors[own]
            cursors[own] = position + 1
            rows[position] = located[index]
            vector[index] = position - tallies[own].first_id


@helper
def _place_bags(
    part: Array,
    located: Array,
    edges: Array,
    id_weights: Array,
    cursors: Array,
    tallies: Array,
    rows: Array,
    weights: Array,
    lengths: Array,
    vector: Array,
) -> None:
    """A bag's first id in each part begins a vector. Which those are is random, so nothing branches on it."""
    bags = len(edges) - 1
    first = edges[0]
    for bag in range(bags):
        for index in range(edges[bag] - first, edges[bag + 1] - first):
            own = part[index]
            if own < 0:
                vector[index] = -1
                continue
            position = cursors[own]
            cursors[own] = position + 1
            rows[position] = located[index]
            if len(weights):
                weights[position] = id_weights[first + index]
            length = lengths[own * bags + bag]
            lengths[own * bags + bag] = length + 1
            begins = np.int64(length == 0)
            number = tallies[own].vectors
            tallies[own].vectors = number + begins
            vector[index] = (number + 1) * begins - 1


@helper
def _locate_all(nodes: Array, lane: Record, ids: Array, part: Array, located: Array) -> None:
    """Most tables are fixed, and cut into one run of rows for each part. Those need no walk."""
    root = nodes[lane.root]
    children = nodes[root.first_child :]
    has_plain_runs = not lane.buckets and 0 < root.last_block < root.fanout
    for number in range((root.last_block + 1) * has_plain_runs):
        has_plain_runs &= not children[number].last_block
    if not has_plain_runs:
        for index, asked in enumerate(ids):
            part[index], located[index] = _locate(nodes, lane, asked)
        return
    block = root.block
    last_block = root.last_block
    rows = np.uint64(lane.rows)
    for index, asked in enumerate(ids):
        run = np.int64(min(np.uint64(asked) // np.uint64(block), np.uint64(last_block)))
        part[index] = children[run].part if np.uint64(asked) < rows else BAD_ID
        located[index] = asked - run * block


@helper
def _locate(nodes: Array, lane: Record, asked: int) -> tuple[int, int]:
    """An id's part, and what is sent there. `coshard.schedule.locator` explains the step."""
    row = bucket_start(spot_of(mix(asked)), lane.buckets) if lane.buckets else asked
    if not 0 <= row < lane.rows:
        return BAD_ID, 0
    node = nodes[lane.root]
    while node.last_block:
        blocks = min(_quotient(row, node.block), node.last_block)
        rounds = 0 if blocks < node.fanout else _quotient(blocks, node.fanout)
        row -= (blocks - rounds) * node.block
        node = nodes[node.first_child + blocks - rounds * node.fanout]
    return node.part, asked if lane.buckets else row


@helper
def _quotient(dividend: int, divisor: int) -> int:
    """Neither is negative, and unsigned division need not mend the sign."""
    return np.int64(np.uint64(dividend) // np.uint64(divisor))  # type: ignore[return-value]


@helper
def _merge_repeats(ordered: Array, count: int, shift: int, located: Array, rows: Array, vector: Array) -> int:
    """Keeps one of each row of the sorted words, gives each entry its row's number, and counts the rows."""
    distinct = 0
    previous = 0
    for index in range(count):
        entry = ordered[index] & ((1 << shift) - 1)
        row = located[entry]
        distinct += not index or row != previous
        rows[distinct - 1] = previous = row
        vector[entry] = distinct - 1
    return distinct
