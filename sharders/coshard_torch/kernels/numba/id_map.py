"""`resolve`, tile by tile. It waits mostly for memory, so each stage is a pass that asks well ahead."""

import numpy as np
import torch
from torch import Tensor

from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import ADMISSION_DRAWS, HALVING_STEPS, MOST_HALVINGS
from coshard.schedule.records import MAP_TALLY, words_of
from coshard_torch.kernels.numba.buckets import (
    first_of,
    least_used_rows,
    oldest_rows,
    rows_at_most,
    rows_equal_to,
)
from coshard_torch.kernels.numba.hashing import bucket_start, mix, spot_of, tag_of
from coshard_torch.kernels.numba.kernels import Array, Record, helper, kernel, run, shares_for
from coshard_torch.kernels.numba.rows import prefetch_row
from coshard_torch.kernels.numba.simd import prefetch
from coshard_torch.kernels.numba.sorting import COUNTERS, bits_of, sort_words
from coshard_torch.primitives.data import IdMap, Records, Resolved

# Finding an id takes about as long as copying this many values.
_VALUES_PER_ID = 32
_PROBES_AHEAD = 32
_INSERTIONS_AHEAD = 8
_SPOT_BITS = 32


def resolve(id_map: IdMap, rules: Records, ids: Tensor, tally: Tensor) -> Resolved:
    shares = shares_for(len(ids) * _VALUES_PER_ID)
    rows = np.empty(len(ids), np.int64)
    is_new = np.zeros(len(ids), np.bool_)
    tallies = np.zeros((shares, len(rules)), MAP_TALLY)
    scratch = np.empty((shares, 5, max(COUNTERS, int(rules.host["ids"].max()))), np.int64)
    arrays = IdMap(*(each.numpy() for each in id_map))  # type: ignore[arg-type]
    run(_resolve, shares, arrays, rules.host, ids.numpy(), rows, is_new, tallies, scratch)
    totals = tally.numpy()
    totals += tallies.view(np.int64).reshape(shares, -1, words_of(MAP_TALLY)).sum(axis=0)
    return Resolved(torch.from_numpy(rows), torch.from_numpy(is_new))


@kernel
def _resolve(
    id_map: Record,
    rules: Array,
    ids: Array,
    rows: Array,
    is_new: Array,
    tallies: Array,
    scratch: Array,
    share: int,
    shares: int,
) -> None:
    """Each share has its own buckets. `positions` lists the ids that it still has to deal with."""
    positions = scratch[share, 0]
    homes = scratch[share, 1]
    codes = scratch[share, 2]
    matches = scratch[share, 3]
    counters = scratch[share, 4]
    for number in range(len(rules)):
        rule = rules[number]
        tally = tallies[share, number]
        count = 0
        for position in range(rule.first_id, rule.first_id + rule.ids):
            positions[count] = position
            codes[count] = mix(ids[position])
            homes[count] = _home(rule, codes[count])
            count += shares == 1 or homes[count] // BUCKET_ROWS % shares == share
        for index in range(count):
            prefetch(id_map.tags, homes[min(index + _PROBES_AHEAD, count - 1)])
            matches[index] = rows_equal_to(id_map.tags, homes[index], tag_of(codes[index]))
        count = _find(id_map, rule, ids, rows, positions, homes, codes, matches, count)
        tally.misses = count
        if rule.stamp:
            ordered, count = _admitted_by_code(rule, codes, count, homes, matches, counters)
            _insert(id_map, rule, ids, rows, is_new, tally, positions, codes, ordered, count)


@helper
def _home(rule: Record, code: int) -> int:
    return rule.origin + bucket_start(spot_of(code), rule.buckets)


@helper
def _find(
    id_map: Record,
    rule: Record,
    ids: Array,
    rows: Array,
    positions: Array,
    homes: Array,
    codes: Array,
    matches: Array,
    count: int,
) -> int:
    """Moves the positions and codes of the ids that it misses to the front, and counts them."""
    now = rule.stamp
    expired = rule.expired
    counts_steps = rule.counts_steps
    missed = 0
    for index in range(count):
        soon = min(index + _PROBES_AHEAD, count - 1)
        likely = homes[soon] + first_of(matches[soon]) if matches[soon] else rule.spare
        prefetch(id_map.ids, likely)
        prefetch(id_map.stamps, likely)
        if counts_steps:
            prefetch(id_map.counts, likely)
        position = positions[index]
        candidates = matches[index]
        while candidates:
            row = homes[index] + first_of(candidates)
            if id_map.ids[row] == ids[position] and id_map.stamps[row] > expired:
                if counts_steps and id_map.stamps[row] < now:
                    id_map.counts[row] = _count_now(id_map, row, now) + 1
                id_map.stamps[row] = max(id_map.stamps[row], now)
                rows[position] = row
                break
            candidates &= candidates - 1
        else:
            rows[position] = rule.spare
            positions[missed] = position
            codes[missed] = codes[index]
            missed += 1
    return missed


@helper
def _count_now(id_map: Record, row: int, now: int) -> int:
    halvings = now // HALVING_STEPS - id_map.stamps[row] // HALVING_STEPS
    return id_map.counts[row] >> min(halvings, MOST_HALVINGS)


@helper
def _admitted_by_code(
    rule: Record, codes: Array, count: int, words: Array, spare: Array, counters: Array
) -> tuple[Array, int]:
    """The numbers of those of `codes` that are admitted, by rising code, and how many they are."""
    shift = bits_of(count)
    admitted = 0
    for index in range(count):
        words[admitted] = spot_of(codes[index]) << shift | index
        admitted += mix(codes[index] ^ rule.salt) & (ADMISSION_DRAWS - 1) < rule.admitted
    ordered = spare if sort_words(words, spare, counters, admitted, shift, _SPOT_BITS) else words
    for index in range(admitted):
        number = ordered[index] & ((1 << shift) - 1)
        # Two codes seldom have one spot, so this seldom has anything to move.
        while index and codes[ordered[index - 1]] > codes[number]:
            ordered[index] = ordered[index - 1]
            index -= 1
        ordered[index] = number
    return ordered, admitted


@helper
def _insert(
    id_map: Record,
    rule: Record,
    ids: Array,
    rows: Array,
    is_new: Array,
    tally: Record,
    positions: Array,
    codes: Array,
    ordered: Array,
    count: int,
) -> None:
    row = rule.spare
    for index in range(count):
        _prefetch_bucket(id_map, rule, codes[ordered[min(index + 2 * _INSERTIONS_AHEAD, count - 1)]])
        _prefetch_worst(id_map, rule, codes[ordered[min(index + _INSERTIONS_AHEAD, count - 1)]])
        code = codes[ordered[index]]
        position = positions[ordered[index]]
        if not index or code != codes[ordered[index - 1]]:
            row = _worst(id_map, rule, _home(rule, code))
            if id_map.stamps[row] >= rule.stamp:
                row = rule.spare
            else:
                tally.insertions += 1
                tally.evictions += id_map.stamps[row] > rule.expired
                is_new[position] = True
                id_map.ids[row] = ids[position]
                id_map.stamps[row] = rule.stamp
                id_map.tags[row] = tag_of(code)
                id_map.counts[row] = rule.counts_steps
        rows[position] = row
        tally.misses -= row != rule.spare


@helper
def _prefetch_bucket(id_map: Record, rule: Record, code: int) -> None:
    home = _home(rule, code)
    prefetch_row(id_map.stamps, home, BUCKET_ROWS)
    prefetch(id_map.tags, home)
    if rule.counts_steps:
        prefetch_row(id_map.counts, home, BUCKET_ROWS)


@helper
def _prefetch_worst(id_map: Record, rule: Record, code: int) -> None:
    home = _home(rule, code)
    ties = _tied_for_worst(id_map, rule, home)
    prefetch(id_map.counts, home + first_of(ties))
    while ties:
        prefetch(id_map.ids, home + first_of(ties))
        ties &= ties - 1


@helper
def _tied_for_worst(id_map: Record, rule: Record, home: int) -> int:
    unheld = rows_at_most(id_map.stamps, home, rule.expired)
    if unheld:
        return unheld & -unheld
    if rule.counts_steps:
        return least_used_rows(id_map.stamps, id_map.counts, home, rule.stamp)
    return oldest_rows(id_map.stamps, home)


@helper
def _worst(id_map: Record, rule: Record, home: int) -> int:
    ties = _tied_for_worst(id_map, rule, home)
    worst = home + first_of(ties)
    ties &= ties - 1
    while ties:
        row = home + first_of(ties)
        worst = row if id_map.ids[row] < id_map.ids[worst] else worst
        ties &= ties - 1
    return worst
