"""Ways to shard a table that Coshard does not model, with the estimates that its own sharder states.

They are TorchRec's `ShardingOption`s as plain data, so that a plan which uses them can be stored and
reviewed.
"""

from __future__ import annotations

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from coshard import limits
from coshard.files.schema import BYTES, FRACTION, MILLISECONDS, WHOLE, Model, Name, PlacedError, choice

Partition = Literal["device", "host", "uniform", "multi_host"]
_Ms = Annotated[float, Field(ge=0), MILLISECONDS]
_Bytes = Annotated[int, Field(ge=0), BYTES]
_Count = Annotated[int, Field(gt=0, le=limits.MAX_RANKS * limits.MAX_WIDTH), WHOLE]


class StatedShard(Model):
    """It stands for `count` shards in a row that are alike."""

    count: _Count = 1
    rows: Annotated[int, Field(ge=0, le=limits.MAX_ROWS), WHOLE]
    columns: Annotated[int, Field(gt=0, le=limits.MAX_WIDTH), WHOLE]
    lookup_ms: _Ms = 0.0
    forward_ms: _Ms = Field(default=0.0, description="the exchange of vectors")
    backward_ms: _Ms = Field(default=0.0, description="the exchange of gradients")
    update_ms: _Ms = 0.0
    prefetch_ms: _Ms = 0.0
    hbm_bytes: _Bytes = 0
    ddr_bytes: _Bytes = 0


class StatedOption(Model):
    """`shards` are listed band by band, and within a band of columns from the first row to the last."""

    sharding_type: Name
    compute_kernel: Name
    partition_by: Annotated[Partition, choice(get_args(Partition))] = Field(
        description="the shards go to any devices, to one host, one to each rank, or each band to a host"
    )
    bands: _Count = 1
    cache_load_factor: Annotated[float, Field(ge=0, le=1), FRACTION] | None = None
    shards: Annotated[tuple[StatedShard, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.count % self.bands or self.count > limits.MAX_RANKS * limits.MAX_REGIONS:
            raise PlacedError(("bands",), f"{self.count:,} shards do not make {self.bands} equal bands")
        return self

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)

    def each_shard(self) -> list[StatedShard]:
        return [shard for shard in self.shards for _ in range(shard.count)]
