"""What every cost model answers, and the sum of its answers over a layout."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np

from coshard.arrays import Floats
from coshard.placement.layout import ExchangeName, Layout, Reduction, Strip
from coshard.topology.machine import Machine
from coshard.workload.model import Table

# Raise this whenever a formula or a set of candidates changes: stored bounds are then made anew.
COST_MODEL_REVISION = 2


class Part(IntEnum):
    """The parts of a cost: times in ms a step, then memory in bytes."""

    LOOKUP = 0
    UPDATE = 1
    ROUTING = 2
    IDS = 3
    ASSEMBLY = 4
    FORWARD = 5
    BACKWARD = 6
    ALL_REDUCE = 7
    WEIGHTS = 8
    STATE = 9
    BUFFERS = 10
    HOST = 11


TIME_PARTS = tuple(part for part in Part if part < Part.WEIGHTS)
DEVICE_PARTS = (Part.WEIGHTS, Part.STATE, Part.BUFFERS)


@dataclass(frozen=True, eq=False)
class StripCost:
    """`held[part of the cost, row part, copy]` falls on the holders and `everywhere` on every rank.

    `relayed` falls on every rank of each host that holds a part.
    """

    held: Floats
    everywhere: Floats
    relayed: Floats


class CostModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def machine(self) -> Machine: ...

    def price(
        self, table: Table, strip: Strip, exchange: ExchangeName, reduction: Reduction
    ) -> StripCost: ...

    def fixed_ms(self, collectives: int, stacks: int) -> float:
        """What a step costs however small its tables are."""
        ...


def price_layout(model: CostModel, table: Table, layout: Layout) -> Floats:
    """`[part of the cost, rank]`."""
    machine = model.machine
    cost = np.zeros((len(Part), machine.world_size))
    # A relay sends one sum for a band of columns, however many of its regions are on the host.
    by_band: dict[range, Floats] = {}
    for strip in layout.strips(table.shape):
        priced = model.price(table, strip, layout.exchange, layout.reduction)
        cost[:, strip.holders] += priced.held
        cost += priced.everywhere[:, None]
        if layout.reduction == "host":
            hosts = np.unique(strip.holders // machine.local_world_size)
            relayed = by_band.setdefault(strip.columns, np.zeros((len(Part), machine.hosts)))
            relayed[:, hosts] = np.maximum(relayed[:, hosts], priced.relayed[:, None])
    for relayed in by_band.values():
        cost += np.repeat(relayed, machine.local_world_size, axis=1)
    return cost


def totals(cost: Floats) -> Floats:
    """Folds the leading axis of parts into a last axis of (ms, device bytes, host bytes)."""
    return np.moveaxis(np.add.reduceat(cost, [0, Part.WEIGHTS, Part.HOST], axis=0), 0, -1)


def cache_bytes(rows: Floats, row_bytes: float, fraction: float) -> Floats:
    """Device memory for a cache. fbgemm adds 4 bytes for each row and 16 for each cached one."""
    return rows * (fraction * (row_bytes + 16) + 4) if fraction else 0 * rows
