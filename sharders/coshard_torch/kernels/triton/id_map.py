"""`resolve`: one kernel finds and stamps, torch sorts the ids that it missed, and another gives them rows.

Sorting brings each bucket's newcomers together. The first of them works through all, with the bucket in
registers, so no two programs write to one bucket.
"""

import torch
import triton.language as tl
from torch import Tensor

from coshard.schedule import id_map as rule
from coshard_torch.kernels.triton.hashing import BUCKET_ROWS, bucket_start, mix, spot_of, tag_of
from coshard_torch.kernels.triton.kernels import MAP_RULE, MAP_TALLY, helper, kernel, truth
from coshard_torch.kernels.triton.launching import Launcher, blocks_of, record_and_turn, span_of_program
from coshard_torch.kernels.triton.sorting import FIRST_KEY, key_type, sort_keys
from coshard_torch.primitives.data import IdMap, Records, Resolved
from coshard_torch.primitives.indexing import ANY_INT64

_ADMISSION_DRAWS = tl.constexpr(rule.ADMISSION_DRAWS)
_HALVING_STEPS = tl.constexpr(rule.HALVING_STEPS)
_MOST_HALVINGS = tl.constexpr(rule.MOST_HALVINGS)
_STAMPS = tl.constexpr(rule.STAMPS)
_HIGHEST = tl.constexpr(2**63 - 1)


def resolve(launcher: Launcher, id_map: IdMap, rules: Records, ids: Tensor, tally: Tensor) -> Resolved:
    count = len(ids)
    resolved = Resolved(torch.empty_like(ids), torch.empty_like(ids, dtype=torch.bool))
    if not count:
        return resolved
    bucket_count = len(id_map.ids) // BUCKET_ROWS.value
    codes = torch.empty_like(ids)
    buckets = torch.empty_like(ids, dtype=key_type(bucket_count))
    tile_of_id = torch.empty_like(ids, dtype=torch.int32)
    new_counts = torch.empty_like(ids, dtype=id_map.counts.dtype)
    given = (*id_map, rules.tensor, ids, *resolved, tally, tile_of_id)
    # A program holds a whole bucket for each of its ids.
    at_once = max(1, launcher.values_at_once // BUCKET_ROWS.value)
    blocks = blocks_of(rules.host["ids"].max(), at_once)
    launcher.by_record(_find, len(rules), blocks, *given, codes, buckets, new_counts, AT_ONCE=at_once)
    if (rules.host["stamp"] * rules.host["counts_steps"]).any():
        found = (id_map.stamps, id_map.counts, rules.tensor, resolved.rows, tile_of_id, new_counts, count)
        launcher.in_spans(_count, count, launcher.ids_at_once, *found, AT_ONCE=launcher.ids_at_once)
    if rules.host["stamp"].any():
        codes, by_code = sort_keys(launcher, codes, ANY_INT64)
        buckets, order = sort_keys(launcher, buckets.index_select(0, by_code), bucket_count)
        in_order = (codes, by_code, buckets, order, count)
        launcher.in_spans(_insert, count, at_once, *given, *in_order, AT_ONCE=at_once)
    return resolved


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
    new_counts: tl.tensor,
    first_program: tl.int64,
    turns: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """`buckets` gets a key for the bucket of each id that wants a row, and else 0.

    Under LFU, ids that share a row must all see it as it was, so `_count` stamps it afterwards.
    """
    number, turn = record_and_turn(first_program, turns)
    own = rules + number * MAP_RULE.words
    first = tl.load(own + MAP_RULE.first_id)
    stop = first + tl.load(own + MAP_RULE.ids)
    now = tl.load(own + MAP_RULE.stamp)
    for start in range(first + turn * AT_ONCE, stop, turns * AT_ONCE):
        position = start + tl.arange(0, AT_ONCE)
        is_id = position < stop
        wanted = tl.load(ids + tl.minimum(position, stop - 1))
        code = mix(wanted)
        home = tl.load(own + MAP_RULE.origin) + bucket_start(spot_of(code), tl.load(own + MAP_RULE.buckets))
        places = home[:, None] + tl.arange(0, BUCKET_ROWS)[None, :]
        is_match = tl.load(tags + places) == tag_of(code)[:, None]
        is_match &= tl.load(held_ids + places, is_match, other=0) == wanted[:, None]
        is_match &= tl.load(stamps + places, is_match, other=0) > tl.load(own + MAP_RULE.expired)
        last_match = tl.max(tl.where(is_match, places, -1), 1)
        is_found = is_id & (last_match >= 0)
        row = tl.where(is_found, last_match, tl.load(own + MAP_RULE.spare))
        before = tl.load(stamps + row)
        is_stale = is_found & (before < now)
        new_count = tl.zeros_like(row)
        if tl.load(own + MAP_RULE.counts_steps) != 0:
            new_count = tl.where(is_stale, _counts_now(tl.load(counts + row), before, now) + 1, 0)
        else:
            tl.store(stamps + row, now.to(tl.int32), is_stale)
        tl.store(new_counts + position, new_count.to(new_counts.dtype.element_ty), is_id)
        is_missed = is_id & ~is_found
        draw = mix(code ^ tl.load(own + MAP_RULE.salt)) & (_ADMISSION_DRAWS - 1)
        wants_row = is_missed & truth(now > 0) & (draw < tl.load(own + MAP_RULE.admitted))
        tl.store(rows + position, row, is_id)
        tl.store(is_new + position, position < 0, is_id)
        tl.store(tile_of_id + position, number.to(tl.int32), is_id)
        tl.store(codes + position, code, is_id)
        bucket = tl.where(wants_row, home // BUCKET_ROWS + FIRST_KEY, 0)
        tl.store(buckets + position, bucket.to(buckets.dtype.element_ty), is_id)
        misses = tl.sum(is_missed.to(tl.int32))
        tl.atomic_add(tallies + number * MAP_TALLY.words + MAP_TALLY.misses, misses, sem="relaxed")


@kernel
def _count(
    stamps: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    rows: tl.tensor,
    tile_of_id: tl.tensor,
    new_counts: tl.tensor,
    count: tl.int64,
    AT_ONCE: tl.constexpr,
) -> None:
    """Ids that share a row all write the same."""
    first, stop = span_of_program(count, AT_ONCE)
    for start in range(first, stop, AT_ONCE):
        position = start + tl.arange(0, AT_ONCE)
        row = tl.load(rows + position, position < stop, other=0)
        own = rules + tl.load(tile_of_id + position, position < stop, other=0) * MAP_RULE.words
        new_count = tl.load(new_counts + position, position < stop, other=0)
        tl.store(counts + row, new_count, new_count > 0)
        tl.store(stamps + row, tl.load(own + MAP_RULE.stamp).to(tl.int32), new_count > 0)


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
    first, stop = span_of_program(count, AT_ONCE)
    for start in range(first, stop, AT_ONCE):
        at = start + tl.arange(0, AT_ONCE)
        key = tl.load(buckets + at, at < count, other=0)
        earlier = tl.load(buckets + tl.maximum(tl.minimum(at, count) - 1, 0))
        is_head = (key > 0) & ((at == 0) | (key != earlier))
        head = tl.load(by_code + tl.load(order + at, at < count, other=0))
        tile = tl.load(tile_of_id + head).to(tl.int64)
        own = rules + tile * MAP_RULE.words
        now = tl.load(own + MAP_RULE.stamp)
        counts_steps = tl.load(own + MAP_RULE.counts_steps)

        bucket = tl.where(is_head, key.to(tl.int64) - FIRST_KEY, 0)
        places = bucket[:, None] * BUCKET_ROWS + tl.arange(0, BUCKET_ROWS)[None, :]
        used = tl.load(stamps + places, is_head[:, None], other=0)
        is_held = used > tl.load(own + MAP_RULE.expired)[:, None]
        counted = tl.load(counts + places, is_held & (counts_steps != 0)[:, None], other=0)
        scores = tl.where(is_held, _counts_now(counted, used, now[:, None]) * _STAMPS + used, 0)
        owners = tl.load(held_ids + places, is_held, other=0)

        row = at * 0 - 1
        last_code = at * 0
        insertions = tl.zeros((AT_ONCE,), tl.int32)
        evictions = tl.zeros((AT_ONCE,), tl.int32)
        served = tl.zeros((AT_ONCE,), tl.int32)
        starts_bucket = is_head
        exists = is_head
        while tl.max(exists.to(tl.int32)) > 0:
            rank = tl.load(order + tl.minimum(at, count - 1), exists, other=0)
            code = tl.load(codes + rank, exists, other=0)
            position = tl.load(by_code + rank, exists, other=0)
            is_newcomer = exists & (starts_bucket | (code != last_code))
            score, worst = _worst(scores, owners, places)
            takes = is_newcomer & (score & (_STAMPS - 1) < now)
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
            insertions += takes.to(tl.int32)
            evictions += (takes & (score > 0)).to(tl.int32)
            served += (exists & (row >= 0)).to(tl.int32)
            last_code = code
            starts_bucket = at < 0
            at += 1
            exists = exists & (at < count) & (tl.load(buckets + tl.minimum(at, count - 1)) == key)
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
