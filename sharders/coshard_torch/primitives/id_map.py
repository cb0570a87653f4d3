"""`resolve`: raw ids into the rows of dynamic tiles, by the rule in `coshard.schedule.id_map`.

The host waits for nothing. So every id takes part in every stage, and one that has nothing to write there
writes to its tile's spare row.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import ADMISSION_DRAWS, HALVING_STEPS, MOST_HALVINGS, STAMPS
from coshard_torch.primitives.data import IdMap, Records, Resolved, upload
from coshard_torch.primitives.hashing import bucket_starts, mix, spots_of, tags_of
from coshard_torch.primitives.indexing import (
    ANY_INT64,
    Runs,
    changes,
    chunk_rows,
    count_by,
    offsets_of,
    running_sum,
    stable_order,
    worth_visiting,
)


def resolve(id_map: IdMap, rules: Records, ids: Tensor, tally: Tensor) -> Resolved:
    """Each MAP_RULE is for a run of `ids`, and has a row of the int32 `tally`, to which a MAP_TALLY is added.

    Take a full bucket whose two oldest rows are 5 and 9, and which holds the id 70 in row 3. The ids 81 70 81
    get the rows 5 3 5, and the first of them `is_new`.
    """
    asked = _Asked.of(rules, ids)
    rows = torch.cat([_find(id_map, each) for each in asked.in_chunks()])
    is_new = torch.zeros_like(ids, dtype=torch.bool)
    evicts = is_new
    if rules.host["stamp"].any() and len(ids):
        _stamp(id_map, asked, rows)
        is_new, evicts = _insert(id_map, asked, rows)
        for each in id_map:
            each.index_fill_(0, rules.column("spare"), 0)
        rows = torch.cat([_find(id_map, each) for each in asked.in_chunks()])
    events = rows == asked.rule("spare"), is_new, evicts
    tally += torch.stack([count_by(asked.tile, each, len(rules)) for each in events], dim=1)
    return Resolved(rows, is_new)


class _Asked(NamedTuple):
    """For each id: its code, the number of its tile's rule, and the first row of its bucket."""

    rules: Records
    ids: Tensor
    codes: Tensor
    tile: Tensor
    home: Tensor

    @classmethod
    def of(cls, rules: Records, ids: Tensor) -> "_Asked":
        codes = mix(ids)
        tile = Runs(rules.host["ids"], ids.device).repeat(np.arange(len(rules)))
        origin, buckets = (rules.column(field).index_select(0, tile) for field in ("origin", "buckets"))
        return cls(rules, ids, codes, tile, origin + bucket_starts(spots_of(codes), buckets))

    def rule(self, field: str) -> Tensor:
        return self.rules.column(field).index_select(0, self.tile)

    def at(self, positions: Tensor | slice) -> "_Asked":
        return _Asked(self.rules, *(each[positions] for each in self[1:]))

    def in_chunks(self) -> list["_Asked"]:
        return [self.at(each) for each in _chunks(self.ids)]

    def buckets_in(self, values: Tensor) -> Tensor:
        """`[id, row of its bucket]`."""
        numbers = self.home.div(BUCKET_ROWS, rounding_mode="floor")
        return values.view(-1, BUCKET_ROWS).index_select(0, numbers)


def _chunks(ids: Tensor) -> list[slice]:
    """Whole buckets are read for each id, so only so many ids are taken at once."""
    size = chunk_rows(2 * BUCKET_ROWS, ids.device)
    return [slice(start, start + size) for start in range(0, max(len(ids), 1), size)]


def _find(id_map: IdMap, asked: _Asked) -> Tensor:
    is_held = asked.buckets_in(id_map.stamps) > asked.rule("expired").unsqueeze(1)
    is_match = is_held & (asked.buckets_in(id_map.ids) == asked.ids.unsqueeze(1))
    numbers = torch.arange(1, BUCKET_ROWS + 1, dtype=torch.int32, device=asked.ids.device)
    number = (is_match * numbers).amax(dim=1)
    return torch.where(number > 0, asked.home + number - 1, asked.rule("spare"))


def _stamp(id_map: IdMap, asked: _Asked, rows: Tensor) -> None:
    now = asked.rule("stamp")
    stamps = id_map.stamps.index_select(0, rows)
    is_first_use = stamps < now
    spare = asked.rule("spare")
    if asked.rules.host["counts_steps"].any():
        counts = _counts_now(id_map.counts.index_select(0, rows), stamps, now) + 1
        is_counted = is_first_use & (asked.rule("counts_steps") == 1)
        id_map.counts.index_copy_(0, torch.where(is_counted, rows, spare), counts.short())
    id_map.stamps.index_copy_(0, torch.where(is_first_use, rows, spare), now.int())


def _counts_now(counts: Tensor, stamps: Tensor, now: Tensor) -> Tensor:
    later = now.div(HALVING_STEPS, rounding_mode="floor")
    earlier = stamps.div(HALVING_STEPS, rounding_mode="floor")
    divisors = upload(2 ** np.arange(MOST_HALVINGS + 1), counts.device)
    return counts.div(divisors[(later - earlier).clamp(0, MOST_HALVINGS)], rounding_mode="floor")


def _insert(id_map: IdMap, asked: _Asked, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Says of each id whether it took a row, and whether another id held that.

    The newcomers of a bucket are numbered, and number `n` goes for its `n`-th worst row. So no two want one.
    """
    draws = mix(asked.codes ^ asked.rule("salt")) & (ADMISSION_DRAWS - 1)
    wants_row = (rows == asked.rule("spare")) & (asked.rule("stamp") > 0) & (draws < asked.rule("admitted"))
    order = worth_visiting(wants_row)
    order = order[stable_order(asked.codes[order], ANY_INT64)]
    order = order[stable_order(asked.home[order], len(id_map.ids))]
    rising = asked.at(order)
    starts_bucket = changes(rising.home)
    is_newcomer = wants_row[order] & (starts_bucket | changes(rising.codes))
    bucket = running_sum(starts_bucket) - 1
    earlier = offsets_of(count_by(bucket, is_newcomer, len(order))).index_select(0, bucket)
    turn = torch.where(is_newcomer, running_sum(is_newcomer) - 1 - earlier, BUCKET_ROWS)
    chosen = [_choose(id_map, rising.at(each), turn[each]) for each in _chunks(order)]
    taken, was_held = (torch.cat(each) for each in zip(*chosen, strict=True))
    values = rising.ids, rising.rule("stamp"), rising.rule("counts_steps"), tags_of(rising.codes)
    for target, each in zip(id_map, values, strict=True):
        target.index_copy_(0, taken, each.to(target.dtype))
    is_new = taken != rising.rule("spare")
    nothing = torch.zeros_like(wants_row)
    return nothing.index_copy(0, order, is_new), nothing.index_copy(0, order, is_new & was_held)


def _choose(id_map: IdMap, asked: _Asked, turn: Tensor) -> tuple[Tensor, Tensor]:
    """The row that each newcomer takes, or else the spare, and whether that row is held."""
    now = asked.rule("stamp").unsqueeze(1)
    expired = asked.rule("expired").unsqueeze(1)
    counts_steps = asked.rule("counts_steps").unsqueeze(1)
    stamps = asked.buckets_in(id_map.stamps)
    is_held = stamps > expired
    counts = _counts_now(asked.buckets_in(id_map.counts), stamps, now) * counts_steps
    scores = (counts * STAMPS + stamps) * is_held
    by_id = stable_order(asked.buckets_in(id_map.ids) * is_held, ANY_INT64)
    worst_first = by_id.gather(1, stable_order(scores.gather(1, by_id), STAMPS << MOST_HALVINGS))
    turn = turn.unsqueeze(1)
    place = worst_first.gather(1, turn.clamp(max=BUCKET_ROWS - 1))
    score = scores.gather(1, place)
    # After the first newcomer, a row that outscores that one is not the worst.
    is_free = torch.where(turn == 0, stamps.gather(1, place) < now, score < counts_steps * STAMPS + now)
    is_taken = (is_free & (turn < BUCKET_ROWS)).squeeze(1)
    return torch.where(is_taken, asked.home + place.squeeze(1), asked.rule("spare")), score.squeeze(1) > 0
