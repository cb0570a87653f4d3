"""Adds what a workload file says of a model's traffic to the tables that were found in the model."""

from __future__ import annotations

import warnings
from typing import Any

from coshard.errors import InputError
from coshard.workload.model import Workload
from coshard.workload.table import Table


def with_measured(found: Workload, measured: Workload) -> Workload:
    """Tables are matched by name, or else by their features' names, which are a profiled log's columns.

    Pooling factors that the script's constraints state are kept.
    """
    by_feature = {
        feature: (table, at) for table in measured.tables for at, feature in enumerate(table.feature_names)
    }
    tables = []
    unmatched = []
    for table in found.tables:
        same = measured.resolved_tables.get(table.name) or measured.resolved_tables.get(
            table.name.rpartition(".")[2]
        )
        if same and len(same.pooling_factors) == len(table.pooling_factors):
            sources = [(same, at) for at in range(len(same.pooling_factors))]
        else:
            sources = [by_feature[each] for each in table.feature_names if each in by_feature]
        if not table.options and len(sources) < len(table.pooling_factors):
            unmatched.append(table.name)
        elif not table.options:
            table = table.model_copy(update=_traffic(table, sources))
        tables.append(table)
    if len(unmatched) == len(tables):
        raise InputError(
            "the workload has none of the model's tables or features; name its tables as the model does, "
            f"such as {unmatched[0]!r}"
        )
    if unmatched:
        warnings.warn(f"the workload says nothing of the tables {', '.join(unmatched)}", stacklevel=5)
    pipeline = measured.pipeline if found.pipeline == "none" else found.pipeline
    step = {"pipeline": pipeline, "update": measured.update, "micro_batches": measured.micro_batches}
    if found.inference and measured.update == "step":
        step = {}
    return found.replace(tables=tables, dense_ms=measured.dense_ms, **step)


def _traffic(table: Table, sources: list[tuple[Table, int]]) -> dict[str, Any]:
    """A table that several logged columns read takes the skew of the busiest."""
    busiest, _ = max(sources, key=lambda source: source[0].pooling_factors[source[1]])
    access = busiest.access
    if access and access.by_row and busiest.num_embeddings != table.num_embeddings:
        # Where the frequent rows lie was measured for another number of rows, so it is not known.
        access = access.scattered()
    fields: dict[str, Any] = {"access": access, "growth": busiest.growth}
    if table.dynamic and busiest.dynamic:
        fields["dynamic"] = table.dynamic.model_copy(update={"new_ids": busiest.dynamic.new_ids})
    if set(table.pooling_factors) == {1}:
        fields["pooling_factors"] = tuple(source.pooling_factors[at] for source, at in sources)
    if table.bags_per_sample is None and any(source.bags_per_sample for source, _ in sources):
        fields["bags_per_sample"] = tuple(
            source.bags_per_sample[at] if source.bags_per_sample else 1.0 for source, at in sources
        )
    return fields
