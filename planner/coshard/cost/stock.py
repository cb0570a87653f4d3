"""The costs that TorchRec's estimators give its stock sharders, less the faults in docs/cost-model.md."""

from dataclasses import dataclass

import numpy as np

from coshard.arrays import Floats
from coshard.cost.model import Part, StripCost, cache_bytes
from coshard.cost.traffic import bags_by_feature
from coshard.placement.layout import ExchangeName, Reduction, Strip
from coshard.topology.machine import Machine
from coshard.workload.access import spread
from coshard.workload.model import Table

# From torchrec/distributed/planner/constants.py, release 1.8.
_ID_BYTES = 8
_LEAST_LOOKUP_WIDTH = 32
_HALF_BLOCK_PENALTY = 1.15
_QUARTER_BLOCK_PENALTY = 1.75
_WEIGHTED_KERNEL = 1.1
_BATCHED_COPY = 2.455
_DENSE_OPTIMIZER_PASSES = 9.22
_DENSE_KERNEL_SPEED = 0.5
_HOST_KERNEL_SPEED = 0.1


@dataclass(frozen=True)
class StockModel:
    machine: Machine
    batch_size: int
    name: str = "torchrec"

    def fixed_ms(self, collectives: int, stacks: int) -> float:
        return 0.0

    def price(self, table: Table, strip: Strip, exchange: ExchangeName, reduction: Reduction) -> StripCost:
        machine, width, replicated = self.machine, len(strip.columns), strip.copies > 1
        where = spread(table.access, table.num_embeddings, strip.rows, strip.cuts)
        rows = where.rows[:, None]
        share = where.share[:, None] if table.access else np.full(rows.shape, 1 / len(rows))
        features = bags_by_feature(table, self.batch_size)
        served = 1 if replicated else machine.world_size
        ids = served * share * sum(bags * each for bags, each in features)
        bags = served * sum(bags * min(1.0, each) for bags, each in features)
        output = (np.full(rows.shape, bags) if table.pooled else ids) * width * table.value_bytes

        held = np.zeros((len(Part), *strip.holders.shape))
        speed = self._kernel_speed(strip)
        whole_rows = not strip.cuts and not replicated
        read = max(width, _LEAST_LOOKUP_WIDTH) if whole_rows else width
        lookup = (ids * (_ID_BYTES * (1 + table.weighted) + read * table.value_bytes) + output) / speed
        if whole_rows and width < 128:
            lookup *= _HALF_BLOCK_PENALTY if width >= 64 else _QUARTER_BLOCK_PENALTY
        backward = machine.bwd_compute_multiplier
        if table.weighted:
            backward = backward * machine.weighted_feature_bwd_compute_multiplier + _WEIGHTED_KERNEL
        held[Part.LOOKUP], held[Part.UPDATE] = lookup, lookup * backward
        weights = rows * width * table.value_bytes
        if replicated:
            held[Part.ALL_REDUCE] = weights * self._all_reduce_ms_per_byte()
            held[Part.UPDATE] += weights * _DENSE_OPTIMIZER_PASSES / speed
        else:
            held[Part.FORWARD] = output * self._exchange_ms_per_byte(reduction)
            held[Part.BACKWARD] = held[Part.FORWARD] + bool(strip.cuts) * output * _BATCHED_COPY / speed
        held[Part.BUFFERS] = (np.ceil(ids * _ID_BYTES) + np.ceil(output)) * (rows > 0)
        self._add_storage(held, table, strip, rows)
        return StripCost(held, np.zeros(len(Part)), np.zeros(len(Part)))

    def _add_storage(self, held: Floats, table: Table, strip: Strip, rows: Floats) -> None:
        width = len(strip.columns)
        if strip.host_cache is None:
            held[Part.WEIGHTS] = rows * width * table.value_bytes
            held[Part.STATE] = rows * table.state_bytes(width)
        else:
            held[Part.HOST] = rows * table.row_bytes(width)
            held[Part.WEIGHTS] = cache_bytes(rows, table.row_bytes(width), strip.host_cache)
            # TorchRec rounds up at three steps of this sum.
            held[Part.BUFFERS] += 4

    def _kernel_speed(self, strip: Strip) -> float:
        machine, cached = self.machine, strip.host_cache
        if cached is not None:
            return _HOST_KERNEL_SPEED * (
                cached * machine.hbm_mem_bw + (1 - cached) * machine.hbm_to_ddr_mem_bw
            )
        return machine.memory_bw * (_DENSE_KERNEL_SPEED if strip.copies > 1 else 1)

    def _exchange_ms_per_byte(self, reduction: Reduction) -> float:
        machine = self.machine
        if machine.hosts == 1:
            return 1 / machine.intra_host_bw
        if reduction == "host":
            return 1 / machine.intra_host_bw + 1 / machine.local_world_size / machine.inter_host_bw
        return 1 / machine.inter_host_bw

    def _all_reduce_ms_per_byte(self) -> float:
        machine = self.machine
        passes = {1: 1.0, 2: 1.5}.get(machine.hosts, 3.0)
        return passes / (machine.inter_host_bw * machine.local_world_size)
