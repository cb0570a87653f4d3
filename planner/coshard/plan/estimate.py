"""The modelled cost of a set of layouts, rank by rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from coshard.arrays import Floats
from coshard.cost.model import DEVICE_PARTS, TIME_PARTS, CostModel, Part, price_layout, totals
from coshard.cost.native import NativeModel
from coshard.cost.stock import StockModel
from coshard.placement.layout import Layout
from coshard.schedule.stores import Collectives, StoreKey
from coshard.schedule.wire import EXCHANGE_BYTES
from coshard.topology.machine import Machine
from coshard.workload.model import ExchangeDtype, Table, Target, Workload


def cost_model(
    workload: Workload, machine: Machine, target: Target, exchange_dtype: ExchangeDtype
) -> CostModel:
    """TorchRec's formulas are used where they apply: to its sharders, with no hardware profile."""
    batch_size = workload.local_batch_size(machine.world_size)
    if target == "torchrec" and machine.hardware is None:
        return StockModel(machine, batch_size)
    return NativeModel(machine, batch_size, EXCHANGE_BYTES[exchange_dtype])


@dataclass(frozen=True, eq=False)
class Estimate:
    """`cost[part, rank]`, without `fixed_ms`, which every rank pays. `by_table` has the same shape."""

    model: CostModel
    by_table: Mapping[str, Floats]
    fixed_ms: float
    collectives: int

    @cached_property
    def cost(self) -> Floats:
        return sum(self.by_table.values(), np.zeros((len(Part), self.model.machine.world_size)))

    @cached_property
    def loads(self) -> Floats:
        """`[rank, (ms, device bytes, host bytes)]`."""
        return totals(self.cost) + np.array([self.fixed_ms, 0, 0])

    @property
    def step_ms(self) -> float:
        return float(self.loads[:, 0].max())

    def rank(self, rank: int) -> dict[str, Any]:
        """One rank's figures, as files and JSON output give them."""
        ms, device, host = self.loads[rank]
        on_cpu = self.model.machine.on_cpu
        return {
            "rank": rank,
            "step_ms": significant(ms),
            "hbm_bytes": 0 if on_cpu else round(device),
            "ddr_bytes": round(host + device * on_cpu),
        }

    def parts(self, rank: int) -> dict[str, Any]:
        times = {part.name.lower(): significant(self.cost[part, rank]) for part in TIME_PARTS}
        memory = {part.name.lower(): round(self.cost[part, rank]) for part in (*DEVICE_PARTS, Part.HOST)}
        return {"ms": times | {"fixed": significant(self.fixed_ms)}, "bytes": memory}


def estimate(model: CostModel, tables: Mapping[str, Table], layouts: Mapping[str, Layout]) -> Estimate:
    kinds = {name: (table.signature, table.collection, layouts[name]) for name, table in tables.items()}
    examples = {kinds[name]: (table, layouts[name]) for name, table in tables.items()}
    priced = {kind: price_layout(model, table, layout) for kind, (table, layout) in examples.items()}
    by_collection: dict[object, list[tuple[Table, Layout]]] = {}
    for table, layout in examples.values():
        by_collection.setdefault(table.collection, []).append((table, layout))
    overheads = [_overhead(members, model.machine.world_size) for members in by_collection.values()]
    collectives, stacks = map(sum, zip(*overheads, strict=True))
    by_table = {name: priced[kind] for name, kind in kinds.items()}
    return Estimate(model, by_table, model.fixed_ms(collectives, stacks), collectives)


def _overhead(collection: list[tuple[Table, Layout]], world_size: int) -> tuple[int, int]:
    """The collectives of a step, and its kernel calls: one a stack, and one if any ids must be sorted."""
    stacks = {
        (StoreKey.of(table, strip, table.optimizer, world_size), len(strip.columns))
        for table, layout in collection
        for strip in layout.strips(table.shape)
    }
    relayed = any(layout.reduction == "host" for _, layout in collection)
    collectives = Collectives.of({store.copies for store, _ in stacks}, relayed, world_size).total
    return collectives, len(stacks) + any(layout.exchange != "dense" for _, layout in collection)


def significant(value: float) -> float:
    """Six digits: enough for any comparison, and the same on every processor."""
    return float(f"{value:.6g}")
