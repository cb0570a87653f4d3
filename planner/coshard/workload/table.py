"""One embedding table: its shape, how it is read, and the bytes that it takes."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from coshard import limits
from coshard.arrays import Floats
from coshard.errors import InputError
from coshard.files.schema import (
    FRACTION,
    NUMBER,
    WHOLE,
    Flag,
    Listed,
    Model,
    Name,
    PlacedError,
    choice,
)
from coshard.placement.buckets import BucketedShape, in_whole_buckets
from coshard.placement.layout import TableShape
from coshard.workload.access import Access
from coshard.workload.constraints import Constraints
from coshard.workload.dynamic import MAP_BYTES, DynamicField
from coshard.workload.kernel_options import KernelOptions
from coshard.workload.optimizers import TRAITS, Optimizer, OptimizerField, Traits
from coshard.workload.stated import StatedOption

TargetName = Literal["coshard", "torchrec", "recsdk"]
Pooling = Literal["sum", "mean", "sequence"]
DataType = Literal["fp32", "fp16", "int8", "int4"]

TargetField = Annotated[TargetName, choice(get_args(TargetName))]
_DATA_TYPE = choice(get_args(DataType), float32="fp32", float16="fp16", uint8="int8", uint4="int4")
_PerFeature = Annotated[
    tuple[Annotated[float, Field(ge=0, le=limits.MAX_POOLING_FACTOR), NUMBER], ...],
    Field(min_length=1, max_length=limits.MAX_FEATURES_PER_TABLE),
    Listed,
]

_Width = TypeVar("_Width", int, Floats)

BITS: dict[DataType, int] = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
# A quantised row also has an fp16 scale and bias, and TorchRec pads it to a multiple of 16 bytes.
SCALE_AND_BIAS_BYTES = 4
_ROW_ALIGNMENT = 16


def state_values(optimizer: Optimizer, width: _Width) -> _Width:
    """How many fp32 values of optimizer state a row of this width carries."""
    return width * TRAITS[optimizer].per_weight + TRAITS[optimizer].per_row


class Table(Model):
    name: Name
    dynamic: DynamicField = Field(default=None, description="raw ids get rows of their own as they come")
    num_embeddings: Annotated[int, Field(gt=0, le=limits.MAX_ROWS), WHOLE]
    embedding_dim: Annotated[int, Field(gt=0, le=limits.MAX_WIDTH), WHOLE]
    pooling_factors: _PerFeature = Field(default=(1.0,), description="mean ids a bag, for each feature")
    data_type: Annotated[DataType, _DATA_TYPE] = "fp32"
    pooling: Annotated[Pooling, choice(get_args(Pooling), none="sequence")] = "sum"
    weighted: Flag = False
    features: Annotated[tuple[Name, ...], Listed] | None = None
    bags_per_sample: _PerFeature | None = Field(default=None, description="for each feature; 1 unless stated")
    access: Access | None = None
    growth: Annotated[float, Field(ge=0, le=1000), FRACTION] = Field(
        default=0.0, description="leave room for this share more rows: 0.5 or 50% is half as many again"
    )
    constraints: Constraints = Constraints()
    optimizer: OptimizerField | None = Field(default=None, description="if it is not the workload's")
    dense_kernel: Flag = Field(
        default=False, description="it is replicated, and trained by the dense model's optimizer"
    )
    dense_optimizer_only: Flag = Field(
        default=False,
        description="with dense_kernel: as in TorchRec, an optimizer applied in backward is ignored",
    )
    kernel_options: KernelOptions = KernelOptions()
    target: TargetField | None = Field(default=None, description="if it is not the plan's")
    module: str | None = Field(
        default=None, description="the path of the table's collection within the model"
    )
    inference: Flag = Field(default=False, description="it follows from the workload's own inference")
    options: tuple[StatedOption, ...] = Field(
        default=(),
        description="if Coshard does not model the table: what its sharder offers, and at what cost",
    )
    tower: Name | None = Field(default=None, description="with options: a tower's tables share one host")

    @field_validator("num_embeddings")
    @classmethod
    def _fill_last_bucket(cls, rows: int, others: ValidationInfo) -> int:
        if not others.data.get("dynamic"):
            return rows
        if rows > limits.MAX_DYNAMIC_ROWS:
            raise InputError(f"a dynamic table has at most {limits.MAX_DYNAMIC_ROWS:,} rows; split it")
        return in_whole_buckets(rows)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("features", "bags_per_sample"):
            if (listed := getattr(self, name)) is not None and len(listed) != len(self.pooling_factors):
                raise PlacedError(
                    (name,),
                    f"lists {len(listed)}, and pooling_factors lists {len(self.pooling_factors)}; "
                    "give one of each for every feature",
                )
        if self.weighted and self.pooling != "sum":
            raise PlacedError(("weighted",), "per-sample weights need the pooling 'sum'")
        if self.dense_kernel and self.constraints.layouts not in (("replicated",), ("data_parallel",)):
            raise PlacedError(("dense_kernel",), "it needs the table's own constraint layouts: [replicated]")
        if self.dynamic and (self.dense_kernel or self.options or self.is_quantised):
            raise PlacedError(
                ("dynamic",),
                "only Coshard's own kernels keep a map of ids, so the table must be in fp32 or fp16, "
                "without dense_kernel or options; to plan for serving an export, leave dynamic out",
            )
        if self.tower and not self.options:
            raise PlacedError(("tower",), "it is only for tables with options; use the workload's together")
        return self

    @property
    def shape(self) -> TableShape:
        shape = self.num_embeddings, self.embedding_dim
        return BucketedShape(shape) if self.dynamic else shape

    @property
    def pooled(self) -> bool:
        return self.pooling != "sequence"

    @property
    def is_quantised(self) -> bool:
        return self.data_type in ("int8", "int4")

    @property
    def feature_names(self) -> tuple[str, ...]:
        count = len(self.pooling_factors)
        return self.features or (
            (self.name,) if count == 1 else tuple(f"{self.name}_{i}" for i in range(count))
        )

    @property
    def collection(self) -> tuple[object, ...]:
        """Tables that agree on this can be in one of TorchRec's collections."""
        return self.module, self.weighted, None if self.pooled else self.embedding_dim

    @property
    def signature(self) -> tuple[object, ...]:
        """Everything that bears on the table's costs and candidates."""
        return tuple(
            value for name, value in self.__dict__.items() if name not in ("name", "features", "module")
        )

    @property
    def optimizer_traits(self) -> Traits:
        return TRAITS[self.optimizer or "sgd"]

    @property
    def may_split_columns(self) -> bool:
        """A split that changes what the optimizer does has to be asked for."""
        if self.constraints.column_splits is not None and not self.constraints.band_widths:
            return self.constraints.column_splits
        return not self.optimizer_traits.needs_whole_rows or self.constraints.ask_for_column_splits

    @property
    def may_have_copies(self) -> bool:
        """Copies of a dynamic table would be asked for different ids, and so could not be trained alike."""
        return self.inference or not self.dynamic

    @property
    def map_bytes(self) -> int:
        """What a dynamic table keeps beside each row, in every band of columns."""
        return MAP_BYTES if self.dynamic else 0

    @property
    def grown_bytes(self) -> int:
        """One copy of all that it keeps, once it has grown as expected."""
        rows = round(self.num_embeddings * (1 + self.growth))
        return rows * (self.row_bytes(self.embedding_dim) + self.map_bytes)

    def constrained(self, **constraints: Any) -> Table:
        return self.model_copy(update={"constraints": self.constraints.model_copy(update=constraints)})

    def state_bytes(self, width: _Width) -> _Width:
        """A row's optimizer state, which is fp32 whatever the weights are."""
        return 4 * state_values(self.optimizer or "sgd", width)

    def weight_bytes(self, width: _Width) -> _Width:
        """A row's weights. 100 columns of int4 take 50 + 4 bytes, which are padded to 64."""
        values = -(-width * BITS[self.data_type] // 8)
        if not self.is_quantised:
            return values
        return -(-(values + SCALE_AND_BIAS_BYTES) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    def row_bytes(self, width: _Width) -> _Width:
        return self.weight_bytes(width) + self.state_bytes(width)
