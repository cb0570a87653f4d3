"""The formats in which vectors and their gradients travel, by name, and the bytes that each takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard.workload.table import Table

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1, "mx4": 0.5}
# fbgemm fixes the group of int8, and this is also its default for mx4.
_USUAL_GROUP = 32
_GROUPED = ("int8", "mx4")
_ONE_WAY = "(?:fp32|fp16|bf16|int8|(?:fp8|mx4)(?::[1-9][0-9]{0,5})?)"
_EITHER_WAY = f"^{_ONE_WAY}(?:/{_ONE_WAY})?$"


class Format(NamedTuple):
    """Each `group` of values has a scale of its own. Without scales, a group is one value."""

    precision: str
    group: int = 1

    @classmethod
    def named(cls, name: str) -> Format:
        precision, _, group = name.partition(":")
        return cls(precision, int(group or (_USUAL_GROUP if precision in _GROUPED else 1)))

    @property
    def name(self) -> str:
        return self.precision if self == Format.named(self.precision) else f"{self.precision}:{self.group}"

    @property
    def is_quantised(self) -> bool:
        """Whether it takes one of fbgemm's codecs, and not a mere cast."""
        return _BYTES[self.precision] < 2

    @property
    def value_bytes(self) -> float:
        """With a value's share of its group's scale, as fbgemm packs them.

        >>> [Format.named(name).value_bytes for name in ("bf16", "fp8", "fp8:256", "int8", "mx4")]
        [2, 1, 1.03125, 1.25, 0.53125]
        """
        if self.precision == "mx4":
            return _BYTES["mx4"] + 1 / self.group
        if self.group == 1:
            return _BYTES[self.precision]
        # The values are padded to whole words, and two fp32 numbers follow them.
        return (self.group + -self.group % 4 + 8) / self.group


class Formats(NamedTuple):
    """What an `exchange_dtype` stands for: `int8` is for both ways, and `int8/bf16` has one for each."""

    forward: Format
    backward: Format

    @classmethod
    def named(cls, name: str) -> Formats:
        forward, _, backward = name.partition("/")
        return cls(Format.named(forward), Format.named(backward or forward))

    @property
    def name(self) -> str:
        return "/".join(dict.fromkeys(each.name for each in self))

    def check_carries(self, tables: Iterable[Table], world_size: int) -> None:
        """Holders send sums, and get gradients that were divided. Either can be far from a codec's scale."""
        means = [table.name for table in tables if table.pooling == "mean"]
        if means and world_size > 1 and any(each.is_quantised for each in self):
            raise InputError(
                f"table {means[0]!r} is mean-pooled, and {self.name} would lose the means of its long bags; "
                "exchange fp16 or bf16, or pool the table by sum"
            )


def read_exchange_dtype(value: object) -> str:
    """In the one spelling that plans store."""
    name = "".join(str(value).lower().split()).replace("_", "").replace("-", "")
    if not re.fullmatch(_EITHER_WAY, name):
        raise InputError(
            f"{value!r} is not known; {suggest(name, _BYTES)} "
            "(fp8:256 has a scale for every 256 values, and int8/bf16 sends the gradients as bf16)"
        )
    return Formats.named(name).name


ExchangeDtype = str
ExchangeDtypeField = Annotated[
    ExchangeDtype, Field(json_schema_extra={"pattern": _EITHER_WAY}), BeforeValidator(read_exchange_dtype)
]
PLAIN = Formats.named("fp32")
