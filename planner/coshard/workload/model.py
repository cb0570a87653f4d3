"""The tables of a model, and the batch that reads them."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import Field, model_validator

from coshard import limits
from coshard.arrays import Floats
from coshard.errors import InputError
from coshard.files.document import Place, format_json
from coshard.files.schema import (
    FRACTION,
    MILLISECONDS,
    NUMBER,
    WHOLE,
    Flag,
    Listed,
    Model,
    Name,
    PlacedError,
    choice,
    suggest,
)
from coshard.files.text import StrPath, write_text
from coshard.placement.layout import TableShape
from coshard.workload.access import Access
from coshard.workload.constraints import Constraints, Rule
from coshard.workload.log_schema import LogSchema
from coshard.workload.stated import StatedOption

Optimizer = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
TargetName = Literal["coshard", "torchrec", "recsdk"]
ExchangeDtype = Literal["fp32", "fp16", "bf16"]
Pipeline = Literal["none", "sparse_dist", "prefetch"]
Pooling = Literal["sum", "mean", "sequence"]
DataType = Literal["fp32", "fp16", "int8", "int4"]

OptimizerField = Annotated[Optimizer, choice(get_args(Optimizer))]
TargetField = Annotated[TargetName, choice(get_args(TargetName))]
ExchangeDtypeField = Annotated[ExchangeDtype, choice(get_args(ExchangeDtype))]
_DATA_TYPE = choice(get_args(DataType), float32="fp32", float16="fp16", uint8="int8", uint4="int4")
_BatchSize = Annotated[int, Field(gt=0, le=limits.MAX_BATCH_SIZE), WHOLE]
_PerFeature = Annotated[
    tuple[Annotated[float, Field(ge=0, le=limits.MAX_POOLING_FACTOR), NUMBER], ...],
    Field(min_length=1, max_length=limits.MAX_FEATURES_PER_TABLE),
    Listed,
]

_Width = TypeVar("_Width", int, Floats)

# TorchRec's planner keeps the same share of each device for the dense model.
DEFAULT_RESERVE = 0.15
BITS: dict[DataType, int] = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
# A quantised row also has an fp16 scale and bias, and TorchRec pads it to a multiple of 16 bytes.
SCALE_AND_BIAS_BYTES, _ROW_ALIGNMENT = 4, 16


def state_values(optimizer: Optimizer, width: _Width) -> _Width:
    """How many fp32 values of optimizer state a row of this width carries."""
    return width * {"adagrad": 1, "adam": 2}.get(optimizer, 0) + (optimizer == "rowwise_adagrad")


class Table(Model):
    name: Name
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
        if self.tower and not self.options:
            raise PlacedError(("tower",), "it is only for tables with options; use the workload's together")
        return self

    @property
    def shape(self) -> TableShape:
        return self.num_embeddings, self.embedding_dim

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
    def may_split_columns(self) -> bool:
        """Each band keeps its own row-wise Adagrad accumulator, so under it a split has to be asked for."""
        wanted = self.constraints
        if wanted.band_widths:
            return True
        if wanted.column_splits is not None:
            return wanted.column_splits
        asked = {"column_wise", "table_column_wise", "grid"} & set(wanted.layouts or ())
        return self.optimizer != "rowwise_adagrad" or bool(asked)

    @property
    def grown_bytes(self) -> int:
        """One copy of its weights and optimizer state, once it has grown as expected."""
        return round(self.num_embeddings * (1 + self.growth)) * self.row_bytes(self.embedding_dim)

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


class Workload(Model):
    """The input of planning. `Workload.load` reads JSON, YAML or CSV."""

    format_version = 1

    version: Annotated[int, Field(ge=1), WHOLE] = 1
    name: Name | None = None
    source: str | None = None
    batch_size: _BatchSize | None = Field(default=None, description="samples a step on each rank")
    global_batch_size: _BatchSize | None = Field(
        default=None, description="samples a step on all ranks together"
    )
    optimizer: OptimizerField = "sgd"
    inference: Flag = Field(default=False, description="the tables are only read: no optimizer, no backward")
    reserve: Annotated[float, Field(ge=0, lt=1), FRACTION] = Field(
        default=DEFAULT_RESERVE, description="the share of each device that is kept for the dense model"
    )
    exchange_dtype: ExchangeDtypeField = "fp32"
    dense_ms: Annotated[float, Field(ge=0, le=1e9), MILLISECONDS] = Field(
        default=0.0, description="the dense model's forward and backward pass"
    )
    pipeline: Annotated[Pipeline, choice(get_args(Pipeline), prefetch_sparse_dist="prefetch")] = Field(
        default="none", description="which of TorchRec's training pipelines runs the step"
    )
    constraints: Annotated[tuple[Rule, ...], Listed] = ()
    together: tuple[Annotated[tuple[Name, ...], Listed], ...] = Field(
        default=(), description="groups of names or patterns; the tables of a group share their ranks"
    )
    data: LogSchema | None = None
    tables: Annotated[tuple[Table, ...], Field(min_length=1, max_length=limits.MAX_TABLES)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.batch_size is None) == (self.global_batch_size is None):
            raise InputError("give either batch_size (for each rank) or global_batch_size")
        first: dict[str, int] = {}
        for index, table in enumerate(self.tables):
            if first.setdefault(table.name, index) != index:
                raise PlacedError(
                    ("tables", index, "name"), f"tables[{first[table.name]}] has this name too; rename one"
                )
            if (table.is_quantised or table.inference) and not self.inference and not table.options:
                raise PlacedError(
                    ("tables", index, "data_type" if table.is_quantised else "inference"),
                    "such a table cannot be trained; set inference: true for the workload",
                )
        for index, rule in enumerate(self.constraints):
            self._matching(rule.tables, ("constraints", index, "tables"))
        self.groups()
        return self

    @classmethod
    def load(cls, path: StrPath) -> Workload:
        from coshard.workload.files import read_workload

        return read_workload(path)

    def save(self, path: StrPath) -> None:
        write_text(path, self.to_json())

    def to_json(self) -> str:
        return format_json({"version": self.format_version, **self.to_data()}, depth=2) + "\n"

    def replace(self, **changes: Any) -> Workload:
        """A checked copy with other values for some fields."""
        return Workload(**{name: getattr(self, name) for name in Workload.model_fields} | changes)

    def local_batch_size(self, world_size: int) -> int:
        return self.batch_size or -(-(self.global_batch_size or 1) // world_size)

    @cached_property
    def resolved_tables(self) -> dict[str, Table]:
        """The tables by name, each with its optimizer filled in and the matching rules applied."""
        ruled = dict.fromkeys((table.name for table in self.tables), Constraints())
        for rule in self.constraints:
            for name in self._matching(rule.tables, ()):
                ruled[name] = ruled[name].overlaid(rule)
        return {
            table.name: table.model_copy(
                update={
                    "optimizer": None if self.inference else table.optimizer or self.optimizer,
                    "inference": self.inference,
                    "constraints": ruled[table.name].overlaid(table.constraints),
                }
            )
            for table in self.tables
        }

    def groups(self) -> list[list[str]]:
        """The names of all tables, in the groups that must share their ranks or, in a tower, their host."""
        group_of: dict[str, list[str]] = {}
        for index, patterns in enumerate(self.together):
            group = self._matching(patterns, ("together", index))
            for name in group:
                if group_of.setdefault(name, group) is not group:
                    raise PlacedError(("together", index), f"{name!r} is in two groups; merge them")
        towers: dict[str, list[str]] = {}
        for table in self.tables:
            if table.options and table.name in group_of:
                raise PlacedError(("together",), f"{table.name!r} has options of its own; give it a tower")
            if table.tower:
                group_of[table.name] = towers.setdefault(table.tower, [])
                group_of[table.name].append(table.name)
        groups = (group_of.get(table.name, [table.name]) for table in self.tables)
        return list({group[0]: group for group in groups}.values())

    def _matching(self, patterns: Sequence[str], place: Place) -> list[str]:
        names = dict.fromkeys(table.name for table in self.tables)
        found: set[str] = set()
        for pattern in patterns:
            matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            if not matches:
                raise PlacedError(place, f"{pattern!r} matches no table; {suggest(pattern, names)}")
            found.update(matches)
        return [name for name in names if name in found]
