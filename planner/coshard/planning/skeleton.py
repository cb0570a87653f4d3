"""Prices a table's regular recipes as a menu, all in one call of the formulas.

A recipe is regular if its costs do not depend on which bins it gets. Parts that are alike are priced once,
so the work does not grow with the number of ranks.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import log2
from typing import NamedTuple

import numpy as np

from coshard.arrays import Floats, Ints, starts_of
from coshard.cost.loads import Load
from coshard.cost.shards import Band, Shards, travel_flags
from coshard.cost.timeline import Stream
from coshard.cost.traffic import Demand, demand
from coshard.placement.layout import ExchangeName
from coshard.plan.estimate import CostModel
from coshard.schedule.exchanges import exchange_of
from coshard.search.menu import NO_HOME, Bins, Menu
from coshard.targets.recipe import Recipe
from coshard.workload.table import Table

# Parts that differ by less than this share of the largest are alike: at first, and if that leaves many runs.
_ALIKE = (1e-3, 1 / 64)
_MANY_RUNS = 24


class Variant(NamedTuple):
    recipe: Recipe
    exchange: ExchangeName


class Look(NamedTuple):
    """A trait that a reviewer has to take in: a kind of layout, an exchange, or a width of band."""

    aspect: str
    value: Hashable


class _Runs(NamedTuple):
    """One band of a variant. `demand` is `[field, run]`, and a run stands for `parts` of the band's parts.

    A run has the mean demand of its parts. The largest of them has `fullest` times its rows.
    """

    demand: Floats
    ranks: Ints
    parts: Floats
    fullest: Floats
    run_counts: list[int]
    piece_shapes: list[int]


def looks_of(variant: Variant, tier: float | None, width: int) -> set[Hashable]:
    recipe = variant.recipe
    looks: set[Hashable] = {
        Look("kind", recipe.names[0]),
        Look("exchange", variant.exchange),
        Look("memory", tier),
    }
    return looks | {Look("width", each) for each in recipe.widths if each < width}


def clutter_of(variant: Variant) -> float:
    """About 1 for each doubling of the shards. A replicated table is as easy to read as a whole one."""
    recipe = variant.recipe
    shards = len(recipe.widths) * recipe.parts
    extras = len(set(recipe.widths)) - 1 + recipe.interleaved + (variant.exchange != "dense")
    return round(log2(shards) * (0.5 if recipe.span > 1 else 1) + extras / 2, 3)


class Skeleton:
    """The pieces and runs of some variants. Only their loads depend on the tier of memory."""

    def __init__(
        self, model: CostModel, table: Table, variants: Sequence[Variant], ranks: Sequence[int]
    ) -> None:
        self._model = model
        self._table = table
        self._variants = variants
        self._target = model.target_of(table)
        self._exchanges = list(dict.fromkeys(variant.exchange for variant in variants))
        self._runs: dict[object, _Runs] = {}
        self._bands: list[list[Band]] = []
        runs = []
        times = []
        distinct = []
        self._shape_bins: list[Bins] = []
        piece_shapes: list[list[int]] = []
        for variant in variants:
            recipe = variant.recipe
            found = self._runs_of(variant)
            first_shape = {}
            for width in dict.fromkeys(recipe.widths):
                first_shape[width] = len(self._shape_bins)
                its_ranks = ranks
                if recipe.wide_on is not None:
                    its_ranks = ranks[recipe.wide_on ^ (width < max(recipe.widths)) :: 2]
                self._shape_bins += [Bins(its_ranks, recipe.span)] * len(found.run_counts)
                runs.append(found)
                times.append(recipe.widths.count(width))
            self._bands.append([self._band(variant, width) for width in first_shape])
            piece_shapes.append(
                [first_shape[width] + at for width in recipe.widths for at in found.piece_shapes]
            )
            # Stock sharders take several bands of a table on one rank, and have no other uneven split.
            may_share = self._target.is_stock and recipe.parts == 1
            distinct.append(not may_share and len(piece_shapes[-1]) <= len(ranks) // recipe.span)
        bands = np.array([band for each in self._bands for band in each], dtype=float)
        self._shards = Shards.of([each.demand for each in runs], bands)
        sizes = np.array([len(each.ranks) for each in runs])
        self._asked_times = np.concatenate([each.parts for each in runs]) * np.repeat(times, sizes)
        self._runs_by_variant = np.add.reduceat(
            sizes, starts_of(np.array([len(each) for each in self._bands]))
        )
        self._run_ranks = np.concatenate([each.ranks for each in runs])
        self._fullest = np.concatenate([each.fullest for each in runs])
        self._run_counts = np.array([count for each in runs for count in each.run_counts])
        self._piece_counts = np.array([len(each) for each in piece_shapes])
        self._piece_shape = np.array([shape for each in piece_shapes for shape in each])
        self._distinct = np.array(distinct)
        self._clutter = np.array([clutter_of(each) for each in variants])
        collection = model.collection_of(table)
        self._streams = [
            self._target.stream(table, bands[:1] * len(variant.recipe.widths), model.machine, collection)
            for variant, bands in zip(variants, self._bands, strict=True)
        ]

    def menu(self, tier: float | None) -> Menu:
        shards = self._shards
        clock = self._model.clock
        zeros = np.zeros(len(self._run_ranks))
        shards = shards._replace(in_host=zeros + (tier is not None), cached=zeros + (tier or 0))
        priced = self._model.formulas.price(self._table, shards)
        held = priced.held + priced.relayed
        held[Load.WEIGHTS :] *= self._fullest
        asked = np.add.reduceat(priced.asked * self._asked_times, starts_of(self._runs_by_variant), axis=1)
        run_load = np.zeros((len(zeros), clock.width))
        everywhere = np.zeros((len(self._variants), clock.width))
        for stream in set(self._streams):
            is_its = np.array([each == stream for each in self._streams])
            its_runs = is_its.repeat(self._runs_by_variant)
            everywhere[is_its] = clock.fold(asked[:, is_its], stream).T
            run_load[its_runs] = clock.fold(held[:, its_runs], stream).T
        pieces = len(self._piece_shape)
        known = dict[object, frozenset[Hashable]]()
        return Menu(
            everywhere,
            [
                self._traits(*each, tier, known)
                for each in zip(self._variants, self._bands, self._streams, strict=True)
            ],
            self._clutter,
            np.zeros(len(self._variants)),
            self._distinct,
            self._piece_counts,
            self._piece_shape,
            np.full(pieces, NO_HOME),
            np.zeros(pieces),
            self._shape_bins,
            self._run_counts,
            self._run_ranks,
            run_load,
        )

    def _traits(
        self,
        variant: Variant,
        bands: list[Band],
        stream: Stream,
        tier: float | None,
        known: dict[object, frozenset[Hashable]],
    ) -> frozenset[Hashable]:
        recipe = variant.recipe
        table = self._table
        key = recipe.names, recipe.widths, recipe.copies, recipe.parts > 1, variant.exchange
        if key not in known:
            stored = (band._replace(in_host=tier is not None, cached=tier or 0.0) for band in bands)
            overheads = (o for band in stored for o in self._model.overheads(table, band, stream))
            known[key] = frozenset({*overheads, *looks_of(variant, tier, table.embedding_dim)})
        return known[key]

    def _band(self, variant: Variant, width: int) -> Band:
        recipe = variant.recipe
        machine = self._model.machine
        served = machine.world_size // recipe.copies
        pod = machine.pod_ranks
        near = min(served, pod) - 1
        near_copies = max(pod // served, 1) - 1
        relays = recipe.parts // pod if recipe.reduction == "host" else 0
        flags = travel_flags(self._table, variant.exchange, recipe.parts > 1)
        return Band(
            width=width,
            parts=recipe.parts,
            copies=recipe.copies,
            near=near,
            far=served - 1 - near,
            near_copies=near_copies,
            relays=relays,
            in_host=False,
            cached=0.0,
            is_uneven=False,
            **flags,
        )

    def _runs_of(self, variant: Variant) -> _Runs:
        """The runs are the same under every exchange, so they are found once for all."""
        recipe = variant.recipe
        table = self._table
        key = recipe.row_axes, recipe.interleaved, recipe.copies, recipe.span
        if key not in self._runs:
            rows = table.num_embeddings
            served = self._model.machine.world_size / recipe.copies
            cuts = recipe.cuts(table.shape)
            formulas = self._model.formulas
            exchanges = (exchange_of(table, name) for name in self._exchanges)
            by_part = [
                field
                for each in exchanges
                for field in demand(
                    table, range(rows), cuts, each, formulas.batch_size, served, formulas.micro_batches
                )
            ]
            self._runs[key] = _in_runs(np.array(by_part), recipe.copies, recipe.span)
        runs = self._runs[key]
        first = self._exchanges.index(variant.exchange) * len(Demand._fields)
        return _Runs(runs.demand[first : first + len(Demand._fields)], *runs[1:])


def _in_runs(by_part: Floats, copies: int, span: int) -> _Runs:
    parts = by_part.shape[1]
    pieces = parts * copies // span
    largest = np.maximum(by_part[:2].max(axis=1, keepdims=True), 1e-300)
    if (by_part[:2] >= largest * (1 - _ALIKE[0])).all():
        merged = by_part.mean(axis=1, keepdims=True)
        return _Runs(
            merged, np.array([span]), np.array([float(parts)]), largest[0] / merged[0], [1], [0] * pieces
        )
    by_rank = np.tile(by_part, copies)
    for alike in _ALIKE:
        is_first = np.append(True, np.diff(np.ceil(by_rank[:2] / largest / alike), axis=1).any(axis=0))
        is_first[::span] = True
        if is_first.sum() <= _MANY_RUNS:
            break
    firsts = np.flatnonzero(is_first)
    ranks = np.diff(firsts, append=len(is_first))
    merged = np.add.reduceat(by_rank, firsts, axis=1) / ranks
    fullest = np.maximum(np.maximum.reduceat(by_rank[0], firsts) / np.maximum(merged[0], 1e-300), 1)
    return _Runs(
        merged, ranks, ranks / copies, fullest, np.bincount(firsts // span).tolist(), list(range(pieces))
    )
