"""A recipe is a layout whose ranks are still to be chosen."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from coshard.arrays import Ints
from coshard.placement.layout import ExchangeName, Layout, Reduction, Region, TableShape
from coshard.placement.mesh import Mesh, Placement, Replicate, Shard
from coshard.placement.rule import Cut, part_sizes


@dataclass(frozen=True)
class Recipe:
    """Bands of these `widths`, each cut by `row_axes` and held in `copies`.

    A band is placed in *pieces*, each on a block of `span` neighbouring ranks, unless `one_host` keeps all
    bands within one host. With `wide_on`, the widest bands go to every second rank from that one on, and the
    others to the rest. `names` are the constraints that it satisfies.
    """

    names: tuple[str, ...]
    widths: tuple[int, ...]
    row_axes: tuple[int, ...] = ()
    copies: int = 1
    span: int = 1
    one_host: bool = False
    wide_on: int | None = None
    interleaved: bool = False
    row_counts: tuple[int, ...] | None = None
    exchange: ExchangeName = "dense"
    reduction: Reduction = "flat"
    host_cache: float | None = None

    @property
    def parts(self) -> int:
        return prod(self.row_axes)

    @property
    def geometry(self) -> tuple[object, ...]:
        """Recipes that agree on this have pieces that can share ranks one for one."""
        grouping = self.span, self.one_host, self.wide_on, self.interleaved, self.row_counts is None
        widest = () if self.wide_on is None else tuple(width == max(self.widths) for width in self.widths)
        return len(self.widths), widest, self.row_axes, self.copies, *grouping

    def layout(self, shape: TableShape, ranks: Ints) -> Layout:
        """The layout with the fewest regions that gives band `b` to `ranks[b]`, copy by copy."""
        rows, width = shape
        bands = len(self.widths)
        if bands == 1:
            regions = self.band_regions(shape, None, ranks[0])
        elif self._is_one_mesh(width, ranks):
            mesh = Mesh(ranks.reshape(bands, *self._axes()))
            regions = [Region(mesh, (Shard(1), *self._placements(rows)), host_cache=self.host_cache)]
        else:
            spans = [range(*edges) for edges in pairwise(accumulate(self.widths, initial=0))]
            regions = [
                r
                for span, held in zip(spans, ranks, strict=True)
                for r in self.band_regions(shape, span, held)
            ]
        return Layout(tuple(regions), self.exchange, self.reduction)

    def band_regions(self, shape: TableShape, columns: range | None, ranks: Ints) -> list[Region]:
        rows = shape[0]
        if self.row_counts is None and len(set(ranks.tolist())) == len(ranks):
            mesh = Mesh(ranks.reshape(self._axes() or [1]))
            return [Region(mesh, self._placements(rows), None, columns, self.host_cache)]
        counts = self.row_counts or part_sizes(rows, [Cut(self.parts).for_rows_of(shape)]).tolist()
        return [
            Region(Mesh([rank]), (), range(start, stop), columns, self.host_cache)
            for rank, (start, stop) in zip(
                ranks.tolist(), pairwise(accumulate(counts, initial=0)), strict=True
            )
            if stop > start
        ]

    def cuts(self, shape: TableShape) -> tuple[Cut, ...]:
        shards = (each for each in self._placements(shape[0]) if isinstance(each, Shard))
        return tuple(
            Cut(parts, shard.split_factor).for_rows_of(shape)
            for parts, shard in zip(self.row_axes, shards, strict=True)
        )

    def _is_one_mesh(self, width: int, ranks: Ints) -> bool:
        by_rule = tuple(part_sizes(width, [Cut(len(self.widths))]).tolist())
        return by_rule == self.widths and self.row_counts is None and len(np.unique(ranks)) == ranks.size

    def _axes(self) -> list[int]:
        return [self.copies] * (self.copies > 1) + list(self.row_axes)

    def _placements(self, rows: int) -> tuple[Placement, ...]:
        placements: list[Placement] = [Replicate()] * (self.copies > 1)
        for order, parts in enumerate(self.row_axes):
            rows = -(-rows // parts)
            placements.append(
                Shard(0, order if len(self.row_axes) > 1 else None, rows if self.interleaved else 1)
            )
        return tuple(placements)


def even_widths(width: int, bands: int, multiple: int) -> tuple[int, ...]:
    """Bands as equal as multiples of `multiple` can be. The last also takes any odd columns."""
    each, wider = divmod(width // multiple, bands)
    widths = [(each + (band < wider)) * multiple for band in range(bands)]
    return (*widths[:-1], widths[-1] + width % multiple)


def ladder(most: int) -> list[int]:
    """2, 3, 4, 6, 8, 12, 16, 24 and so on, up to `most`."""
    steps = (factor << power for power in range(most.bit_length()) for factor in (2, 3))
    return sorted(step for step in steps if step <= most)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
