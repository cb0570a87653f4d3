"""What an enumerator offers for a table of Coshard's sharders, as constraints on Coshard's own layouts.

The options' times and sizes are those of stock kernels, so they are not used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from coshard_torch.planning.constraints import COLUMN_SPLITS, Offer

# TorchRec offers all of these unless it is told otherwise. It offers a grid only if it is asked for one.
_USUAL_TYPES = {"table_wise", "row_wise", "column_wise", "table_row_wise", "table_column_wise"}
_OF_THE_KERNEL = (
    "cache_params",
    "enforce_hbm",
    "stochastic_rounding",
    "bounds_check_mode",
    "output_dtype",
    "key_value_params",
)


def offer_of(options: Sequence[Any], given: Any) -> Offer:
    """`given` are the table's `ParameterConstraints`, or None. They add what options do not record."""
    first = options[0]
    types = {option.sharding_type for option in options}
    is_free = types >= _USUAL_TYPES
    min_partition = getattr(given, "min_partition", None)
    if not is_free and types & COLUMN_SPLITS:
        min_partition = min(shard.size[1] for option in options for shard in option.shards)
    states_pooling = set(first.input_lengths) != {1}
    return Offer(
        sharding_types=None if is_free else sorted(types),
        compute_kernels=sorted({option.compute_kernel for option in options}),
        replicas=False if is_free and "data_parallel" not in types else None,
        min_partition=min_partition,
        pooling_factors=first.input_lengths if states_pooling else getattr(given, "pooling_factors", []),
        num_poolings=getattr(given, "num_poolings", None),
        batch_sizes=getattr(given, "batch_sizes", None),
        **{name: getattr(first, name) for name in _OF_THE_KERNEL},
    )


def with_whole_rows(offer: Offer) -> Offer:
    """If nothing but column splits is on offer, they were asked for."""
    whole = [each for each in offer.sharding_types or () if each not in COLUMN_SPLITS]
    changes: dict[str, Any] = {"sharding_types": whole, "min_partition": None}
    return replace(offer, **changes) if whole else offer
