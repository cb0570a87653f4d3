"""TorchRec's settings for a table's kernel, as a plan file holds them, and back."""

from __future__ import annotations

from enum import Enum
from typing import Any

from torchrec import DataType
from torchrec.distributed.types import BoundsCheckMode, CacheAlgorithm, CacheParams, MultiPassPrefetchConfig

from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.workload.kernel_options import KernelOptions

_IN_CACHE = "cache_"
_ENUMS = {
    "output_dtype": DataType,
    "bounds_check_mode": BoundsCheckMode,
    "cache_algorithm": CacheAlgorithm,
    "cache_precision": DataType,
}


def kernel_options_of(given: Any) -> KernelOptions:
    """Of a `ParameterConstraints`, a `ShardingOption` or a `ParameterSharding`, or of None."""
    cache = getattr(given, "cache_params", None)
    data = {}
    for name in KernelOptions.model_fields:
        value = getattr(cache if name.startswith(_IN_CACHE) else given, name.removeprefix(_IN_CACHE), None)
        data[name] = value.name if isinstance(value, Enum) else value
    return validate(KernelOptions, Document("the constraints", data))


def stock_fields(options: KernelOptions, cache_load_factor: float | None = None) -> dict[str, Any]:
    """Those of a `ParameterSharding`."""
    fields: dict[str, Any] = {}
    cache: dict[str, Any] = {} if cache_load_factor is None else {"load_factor": cache_load_factor}
    for name, value in options.model_dump(exclude_none=True).items():
        if name in _ENUMS:
            value = _ENUMS[name][value.upper()]
        elif isinstance(value, tuple):
            value = MultiPassPrefetchConfig(*value)
        (cache if name.startswith(_IN_CACHE) else fields)[name.removeprefix(_IN_CACHE)] = value
    return fields | {"cache_params": CacheParams(**cache) if cache else None}
