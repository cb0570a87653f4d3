"""What TorchRec's constraints tell a table's kernel. A plan keeps it, so that the file runs as planned."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from coshard.files.schema import NUMBER, WHOLE, Flag, Listed, Model, choice

_ValueType = Literal["fp32", "fp16", "bf16", "nfp8", "int64", "int32", "int8", "uint8", "int4", "int2"]
_BoundsCheck = Literal["fatal", "warning", "ignore", "none", "v2_ignore", "v2_warning", "v2_fatal"]
_ValueTypeField = Annotated[_ValueType, choice(get_args(_ValueType))]
_Count = Annotated[int, Field(ge=0), WHOLE]


class KernelOptions(Model):
    """The names are TorchRec's. Those of its `CacheParams` begin with `cache_`."""

    output_dtype: _ValueTypeField | None = None
    stochastic_rounding: Flag | None = None
    enforce_hbm: Flag | None = None
    bounds_check_mode: Annotated[_BoundsCheck, choice(get_args(_BoundsCheck))] | None = None
    cache_algorithm: Annotated[Literal["lru", "lfu"], choice(["lru", "lfu"])] | None = None
    cache_precision: _ValueTypeField | None = None
    cache_reserved_memory: Annotated[float, Field(ge=0), NUMBER] | None = None
    cache_prefetch_pipeline: Flag | None = None
    cache_multipass_prefetch_config: Annotated[tuple[_Count, _Count], Listed] | None = Field(
        default=None, description="num_passes and min_splitable_pass_size"
    )
