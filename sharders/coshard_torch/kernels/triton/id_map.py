"""`resolve`: one kernel finds and stamps, torch sorts the ids that it missed, and another gives them rows.

Sorting brings each bucket's newcomers together. The first of them works through all, with the bucket in
registers, so no two programs write to one bucket.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard.schedule import id_map as rule
from coshard_torch.kernels.triton.hashing import BUCKET_ROWS, bucket_start, mix, spot_of, tag_of
from coshard_torch.kernels.triton.kernels import (
    MAP_RULE,
    MAP_TALLY,
    helper,
    kernel,
    launch,
    record_and_turn,
    truth,
    turns_for,
)
from coshard_torch.primitives.data import IdMap, Records, Resolved

_ADMISSION_DRAWS = tl.constexpr(rule.ADMISSION_DRAWS)
_HALVING_STEPS = tl.constexpr(rule.HALVING_STEPS)
_MOST_HALVINGS = tl.constexpr(rule.MOST_HALVINGS)
_STAMPS = tl.constexpr(rule.STAMPS)
_HIGHEST = tl.constexpr(2**63 - 1)
# A program holds a whole bucket for each of its ids.
_FOUND_AT_ONCE = 64
_INSERTED_AT_ONCE = 16


def resolve(id_map: IdMap, rules: Records, ids: Tensor, tally: Tensor) -> Resolved:
    count = len(ids)
    rows = torch.empty_like(ids)
    is_new = torch.empty_like(ids, dtype=torch.bool)
    codes = torch.empty_like(ids)
    # Narrow keys take half the passes to sort.
    buckets = torch.empty_like(ids, dtype=torch.int32 if len(id_map.ids) < 2**36 else torch.int64)
    tile_of_id = torch.empty_like(ids, dtype=torch.int32)
    given = *id_map, rules.tensor, ids, rows, is_new, tally, tile_of_id
    turns = turns_for(len(rules), rules.host["ids"].max(), _FOUND_AT_ONCE)
    programs = len(rules) * turns if count else 0
    launch(_find, programs, ids.device, *given, codes, buckets, turns, _FOUND_AT_ONCE)
    if count and rules.host["stamp"].any():
        codes, by_code = codes.sort(stable=True)
        buckets, order = buckets.index_select(0, by_code).sort(stable=True)
        programs = -(-count // _INSERTED_AT_ONCE)
        launch(
            _insert, programs, ids.device, *given, codes, by_code, buckets, order, count, _INSERTED_AT_ONCE
        )
    return Resolved(rows, is_new)


@kernel
def _find(
    held_ids: tl.tensor,
    stamps: tl.tensor,
    counts: tl.tensor,
    tags: tl.tensor,
    rules: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    is_new: tl.tensor,
    tallies: tl.tensor,
    tile_of_id: tl.tensor,
    codes: tl.tensor,
    buckets: tl.tensor,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """`buckets` gets the store's number for the bucket of each id that wants a row, and else -1."""
    number, turn = record_and_turn(turns)
    own = rules + number * MAP_RULE.words
    first = tl.load(own + MAP_RULE.first_id)
    stop = first + tl.load(own + MAP_RULE.ids)
    now = tl.load(own + MAP_RULE.stamp)
    for start in range(first + turn * AT_ONCE, stop, turns * AT_ONCE):
        position = start + tl.arange(0, AT_ONCE)
        is_id = position < stop
        wanted = tl.load(ids + position, is_id, other=0)
        code = mix(wanted)
        home = tl.load(own + MAP_RULE.origin) + bucket_start(spot_of(code), tl.load(own + MAP_RULE.buckets))
        places = home[:, None] + tl.arange(0, BUCKET_ROWS)[None, :]
        is_match = tl.load(tags + places, is_id[:, None], other=0) == tag_of(code)[:, None]
        is_match &= tl.load(held_ids + places, is_match, other=0) == wanted[:, None]
        is_match &= tl.load(stamps + places, is_match, other=0) > tl.load(own + MAP_RULE.expired)
        row = tl.max(tl.where(is_match, places, -1), 1)
        is_found = row >= 0
        _stamp(stamps, counts, row, is_found, now, tl.load(own + MAP_RULE.counts_steps))
        is_missed = is_id & ~is_found
        draw = mix(code ^ tl.load(own + MAP_RULE.salt)) & (_ADMISSION_DRAWS - 1)
        wants_row = is_missed & truth(now > 0) & (draw < tl.load(own + MAP_RULE.admitted))
        tl.store(rows + position, tl.where(is_found, row, tl.load(own + MAP_RULE.spare)), is_id)
        tl.store(is_new + position, position < 0, is_id)
        tl.store(tile_of_id + position, number.to(tl.int32), is_id)
        tl.store(codes + position, code, is_id)
        bucket = tl.where(wants_row, home // BUCKET_ROWS, -1)
        tl.store(buckets + position, bucket.to(buckets.dtype.element_ty), is_id)
        misses = tl.sum(is_missed.to(tl.int64))
        tl.atomic_add(tallies + number * MAP_TALLY.words + MAP_TALLY.misses, misses, sem="relaxed")


@helper
def _stamp(
    stamps: tl.tensor,
    counts: tl.tensor,
    row: tl.tensor,
    is_found: tl.tensor,
    now: tl.tensor,
    counts_steps: tl.tensor,
) -> None:
    is_stale = is_found & (tl.load(stamps + row, is_found, other=0) < now)
    if counts_steps != 0:
        # Of the ids that share a row, only the one that changes its stamp may count the step.
        before = tl.atomic_max(stamps + row, now.to(tl.int32), is_stale, sem="relaxed")
        is_first = is_stale & (before < now)
        count = _counts_now(tl.load(counts + row, is_first, other=0), before, now)
        tl.store(counts + row, (count + 1).to(tl.int16), is_first)
    else:
        tl.store(stamps + row, now.to(tl.int32), is_stale)


@helper
def _counts_now(counts: tl.tensor, stamps: tl.tensor, now: tl.tensor) -> tl.tensor:
    halvings = now // _HALVING_STEPS - stamps // _HALVING_STEPS
    return counts.to(tl.int64) >> tl.minimum(tl.maximum(halvings, 0), _MOST_HALVINGS)


@kernel
def _insert(
    held_ids: tl.tensor,
    stamps: tl.tensor,
    counts: tl.tensor,
    tags: tl.tensor,
    rules: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    is_new: tl.tensor,
    tallies: tl.tensor,
    tile_of_id: tl.tensor,
    codes: tl.tensor,
    by_code: tl.tensor,
    buckets: tl.tensor,
    order: tl.tensor,
    count: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """`codes` are sorted, with their positions in `by_code`. `buckets` were then sorted, by `order`."""
    at = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    bucket = tl.load(buckets + at, at < count, other=-1)
    is_head = (bucket >= 0) & (bucket != tl.load(buckets + at - 1, (at > 0) & (at < count), other=-1))
    head = tl.load(by_code + tl.load(order + at, is_head, other=0), is_head, other=0)
    tile = tl.load(tile_of_id + head, is_head, other=0).to(tl.int64)
    own = rules + tile * MAP_RULE.words
    now = tl.load(own + MAP_RULE.stamp)
    counts_steps = tl.load(own + MAP_RULE.counts_steps)

    places = bucket.to(tl.int64)[:, None] * BUCKET_ROWS + tl.arange(0, BUCKET_ROWS)[None, :]
    used = tl.load(stamps + places, is_head[:, None], other=0)
    is_held = used > tl.load(own + MAP_RULE.expired)[:, None]
    counted = tl.load(counts + places, is_held & (counts_steps != 0)[:, None], other=0)
    scores = tl.where(is_held, _counts_now(counted, used, now[:, None]) * _STAMPS + used, 0)
    owners = tl.load(held_ids + places, is_held, other=0)

    row = at * 0 - 1
    last_code = at * 0
    insertions = at * 0
    evictions = at * 0
    served = at * 0
    starts_bucket = is_head
    exists = is_head
    while tl.max(exists.to(tl.int32)) > 0:
        rank = tl.load(order + at, exists, other=0)
        code = tl.load(codes + rank, exists, other=0)
        position = tl.load(by_code + rank, exists, other=0)
        is_newcomer = exists & (starts_bucket | (code != last_code))
        score, worst = _worst(scores, owners, places)
        takes = is_newcomer & (score % _STAMPS < now)
        row = tl.where(takes, worst, tl.where(is_newcomer, -1, row))
        scores = tl.where(
            takes[:, None] & (places == row[:, None]), (counts_steps * _STAMPS + now)[:, None], scores
        )
        tl.store(held_ids + row, tl.load(ids + position, takes, other=0), takes)
        tl.store(stamps + row, now.to(tl.int32), takes)
        tl.store(counts + row, counts_steps.to(tl.int16), takes)
        tl.store(tags + row, tag_of(code), takes)
        tl.store(is_new + position, takes, takes)
        tl.store(rows + position, row, exists & (row >= 0))
        insertions += takes.to(tl.int64)
        evictions += (takes & (score > 0)).to(tl.int64)
        served += (exists & (row >= 0)).to(tl.int64)
        last_code = code
        starts_bucket = at < 0
        at += 1
        exists = exists & (tl.load(buckets + at, exists & (at < count), other=-1) == bucket)
    tally = tallies + tile * MAP_TALLY.words
    tl.atomic_add(tally + MAP_TALLY.misses, -served, served > 0, sem="relaxed")
    tl.atomic_add(tally + MAP_TALLY.insertions, insertions, insertions > 0, sem="relaxed")
    tl.atomic_add(tally + MAP_TALLY.evictions, evictions, evictions > 0, sem="relaxed")


@helper
def _worst(scores: tl.tensor, owners: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Each bucket's lowest score, and its worst row."""
    score = tl.min(scores, 1)
    is_tied = scores == score[:, None]
    is_tied &= owners == tl.min(tl.where(is_tied, owners, _HIGHEST), 1)[:, None]
    return score, tl.min(tl.where(is_tied, places, _HIGHEST), 1)
