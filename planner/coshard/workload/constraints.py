"""What users may demand of a table's layout."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

from pydantic import Field

from coshard.files.schema import FRACTION, WHOLE, Flag, Listed, Model, Name, choice, parse_ranks, reading
from coshard.placement.kinds import Kind
from coshard.placement.layout import ExchangeName

# TorchRec's two types that stay within one host have no kind of their own, but can be asked for.
LayoutName = Literal[Kind, "table_row_wise", "table_column_wise"]
_LAYOUT_NAME = choice(get_args(LayoutName), data_parallel="replicated", grid_shard="grid")
_Fraction = Annotated[float, Field(ge=0, le=1), FRACTION]


class Constraints(Model):
    layouts: (
        Annotated[tuple[Annotated[LayoutName, _LAYOUT_NAME], ...], Field(min_length=1), Listed] | None
    ) = None
    ranks: Annotated[tuple[int, ...], Field(min_length=1), reading(parse_ranks, list[int])] | None = Field(
        default=None, description="the only ranks that may hold a part of the table"
    )
    min_width: Annotated[int, Field(gt=0), WHOLE] | None = Field(
        default=None, description="the narrowest band of columns"
    )
    band_widths: (
        Annotated[tuple[Annotated[int, Field(gt=0), WHOLE], ...], Field(min_length=1), Listed] | None
    ) = Field(default=None, description="exactly these bands of columns, from left to right")
    replicas: Flag | None = Field(default=None, description="false rules out every layout that has copies")
    memory: (
        Annotated[Literal["device", "host"], choice(["device", "host"], hbm="device", ddr="host")] | None
    ) = None
    host_cache: Annotated[tuple[_Fraction, ...], Field(min_length=1), Listed] | None = Field(
        default=None,
        description="the fractions that may be cached on the device, if the table goes to host memory",
    )
    column_splits: Flag | None = Field(
        default=None, description="true allows them under a row-wise optimizer, whose arithmetic they change"
    )
    exchanges: (
        Annotated[
            tuple[Annotated[ExchangeName, choice(get_args(ExchangeName))], ...], Field(min_length=1), Listed
        ]
        | None
    ) = None

    @property
    def ask_for_column_splits(self) -> bool:
        named = {"column_wise", "table_column_wise", "grid"} & set(self.layouts or ())
        return bool(self.column_splits or self.band_widths or named)

    def overlaid(self, other: Constraints) -> Constraints:
        """These constraints, with each one that `other` states put in its place."""
        stated = {name: getattr(other, name) for name in Constraints.model_fields}
        return self.model_copy(update={name: value for name, value in stated.items() if value is not None})


class Rule(Constraints):
    """Constraints for every table whose name matches one of the patterns."""

    tables: Annotated[tuple[Name, ...], Field(min_length=1), Listed]
