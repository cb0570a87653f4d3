"""A layout as it stands in a plan file: one short line that a reviewer can read."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self, get_args

from pydantic import Field, model_validator

from coshard.errors import InputError
from coshard.files.schema import FRACTION, WHOLE, Listed, Model, PlacedError, choice, parse_ranks
from coshard.limits import MAX_RANKS, MAX_REGIONS
from coshard.placement.kinds import rank_runs
from coshard.placement.layout import ExchangeName, Layout, Reduction, Region
from coshard.placement.mesh import Mesh, Partial, Placement, Replicate, Shard

_Span = tuple[Annotated[int, Field(ge=0, lt=2**62), WHOLE], Annotated[int, Field(ge=0, lt=2**62), WHOLE]]
_SHARD = re.compile(
    r"shard\((?:dim=)?(\d{1,3})((?:,(?:co_shard_order|shard_order|split_factor)=\d{1,15}){0,2})\)"
)


class RegionData(Model):
    rows: _Span | None = Field(default=None, description="from the first up to, not including, the second")
    columns: _Span | None = None
    mesh: Any = Field(default=None, description='nested lists of ranks; "0-3,6" is a list')
    placements: Annotated[tuple[str, ...], Listed] = ()
    host_cache: Annotated[float, Field(ge=0, le=1), FRACTION] | None = None

    def region(self) -> Region:
        if self.mesh is None:
            raise InputError("a region needs a mesh")
        rows, columns = (None if span is None else range(*span) for span in (self.rows, self.columns))
        placements = tuple(map(parse_placement, self.placements))
        return Region(Mesh(_parse_mesh(self.mesh, [MAX_RANKS])), placements, rows, columns, self.host_cache)


class LayoutData(RegionData):
    """One region written in place, or a list of `regions`."""

    regions: Annotated[tuple[RegionData, ...], Field(min_length=1, max_length=MAX_REGIONS)] | None = None
    exchange: Annotated[ExchangeName, choice(get_args(ExchangeName))] = "dense"
    reduction: Annotated[Reduction, choice(get_args(Reduction))] = "flat"
    option: Annotated[int, Field(ge=0), WHOLE] | None = Field(
        default=None, description="which of the table's own options this is, counted from 0"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.regions and (beside := sorted(self.model_fields_set & set(RegionData.model_fields))):
            raise PlacedError((beside[0],), "belongs inside a region, since this layout lists its regions")
        return self

    def layout(self) -> Layout:
        regions = tuple(each.region() for each in self.regions or [self])
        return Layout(regions, self.exchange, self.reduction, self.option)


def layout_to_data(layout: Layout) -> dict[str, Any]:
    regions = [_region_to_data(region) for region in layout.regions]
    data = regions[0] if len(regions) == 1 else {"regions": regions}
    travel = {"exchange": layout.exchange, "reduction": layout.reduction, "option": layout.option}
    return data | {
        key: value for key, value in travel.items() if value != LayoutData.model_fields[key].default
    }


def parse_placement(text: str) -> Placement:
    compact = "".join(text.lower().split())
    if compact in ("replicate()", "partial()"):
        return Replicate() if compact == "replicate()" else Partial()
    if not (match := _SHARD.fullmatch(compact)):
        raise InputError(
            f"{text[:80]!r} is not a placement; "
            "write Replicate() or Shard(0, co_shard_order=1, split_factor=2)"
        )
    pairs = [pair.split("=") for pair in match[2].split(",")[1:]]
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"{text!r} gives an argument twice")
    return Shard(int(match[1]), **{name: int(value) for name, value in pairs})


def _region_to_data(region: Region) -> dict[str, Any]:
    spans = {"rows": region.rows, "columns": region.columns}
    data: dict[str, Any] = {name: [span.start, span.stop] for name, span in spans.items() if span is not None}
    data["mesh"] = _format_mesh(region.mesh.array().tolist())
    if region.placements:
        data["placements"] = list(map(repr, region.placements))
    if region.host_cache is not None:
        data["host_cache"] = region.host_cache
    return data


def _format_mesh(ranks: list[Any]) -> Any:
    if isinstance(ranks[0], list):
        return list(map(_format_mesh, ranks))
    runs = rank_runs(ranks)
    return runs if 2 * (runs.count(",") + 1) < len(ranks) else ranks


def _parse_mesh(value: Any, room: list[int]) -> list[Any]:
    """`room` counts down the ranks, so that short runs cannot spell a huge mesh."""
    if isinstance(value, list) and any(
        isinstance(v, list) or "-" in str(v)[1:] or "," in str(v) for v in value
    ):
        return [_parse_mesh(item, room) for item in value]
    ranks = parse_ranks(value)
    room[0] -= len(ranks)
    if room[0] < 0:
        raise InputError(f"a mesh has at most {MAX_RANKS:,} ranks")
    return ranks
