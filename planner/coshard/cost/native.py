"""Coshard's own cost model: one formula, which counts the work that a strip causes and prices it."""

from dataclasses import dataclass

import numpy as np

from coshard.arrays import Floats, Ints
from coshard.cost.model import Part, StripCost, cache_bytes
from coshard.cost.traffic import Demand, demand, gradient_bytes, readers, ring_bytes
from coshard.placement.layout import ExchangeName, Reduction, Strip
from coshard.schedule.exchanges import Exchange, exchange_of, splits_rows
from coshard.topology.machine import Machine
from coshard.workload.access import by_frequency
from coshard.workload.model import Table

# A warp reads 32 fp32 values at once, so a narrower row costs as much; TorchRec assumes the same.
# A CPU reads cache lines.
_LEAST_READ_BYTES = {True: 64, False: 128}
# A holder keeps an int64 for each id and for each vector. Sorting them for the update takes three more for
# each id, and the message that brought them about one.
_HELD_BYTES_PER_ID = 8
_SORTING_BYTES_PER_ID = 24
_BYTES_PER_BAG = 8
# A reader that sorts keeps each id's part and vector as int32, and until it is sent its row as int64.
_ENTRY_BYTES = 16


@dataclass(frozen=True)
class NativeModel:
    machine: Machine
    batch_size: int
    exchange_bytes: int = 4
    name: str = "coshard"

    def fixed_ms(self, collectives: int, stacks: int) -> float:
        rates = self.machine.work_rates
        return rates.step + stacks * rates.stack + collectives * self.machine.latency

    def price(self, table: Table, strip: Strip, exchange: ExchangeName, reduction: Reduction) -> StripCost:
        machine = self.machine
        travel = exchange_of(table, exchange)
        asked = demand(table, strip, travel, self.batch_size)
        near, far = readers(strip, machine.world_size, machine.local_world_size)
        cost = StripCost(
            np.zeros((len(Part), *strip.holders.shape)), np.zeros(len(Part)), np.zeros(len(Part))
        )
        self._add_storage(cost.held, table, strip, asked)
        self._add_kernel(cost.held, table, strip, asked, 1 + near + far)
        self._add_exchange(cost, strip, asked, near, far, reduction)
        self._add_asking(cost, table, strip, asked, travel, reduction)
        if strip.copies > 1:
            self._add_replicas(cost.held, table, strip, asked)
        if len(strip.rows) < table.num_embeddings:
            cost.held[: Part.WEIGHTS] *= machine.uneven_sharding_perf_multiplier
        return cost

    def _add_storage(self, held: Floats, table: Table, strip: Strip, asked: Demand) -> None:
        rows, width = asked.spread.rows[:, None], len(strip.columns)
        held[Part.WEIGHTS] = rows * width * table.value_bytes
        held[Part.STATE] = rows * table.state_bytes(width)
        if strip.host_cache is None or self.machine.on_cpu:
            return
        held[Part.HOST] = held[Part.WEIGHTS]
        held[Part.WEIGHTS] = cache_bytes(rows, width * table.value_bytes, strip.host_cache)
        # fbgemm keeps a state of one value a row on the device, and any other beside the weights.
        if table.optimizer != "rowwise_adagrad":
            held[Part.HOST] += held[Part.STATE]
            held[Part.STATE] = 0

    def _add_kernel(self, held: Floats, table: Table, strip: Strip, asked: Demand, served: Floats) -> None:
        machine, rates, width = self.machine, self.machine.work_rates, len(strip.columns)
        ids, vector_bytes = served * asked.ids[:, None], served * asked.vectors[:, None] * 4 * width
        touched = asked.spread.distinct(asked.lookups * machine.world_size / strip.copies)[:, None]
        read = max(width * table.value_bytes, _LEAST_READ_BYTES[machine.on_cpu])
        stored = asked.spread.rows[:, None] * width * table.value_bytes
        uncached = touched * read * stored / np.maximum(stored + rates.cache_bytes, 1)
        held[Part.LOOKUP] = ids * (rates.lookup_id + read * rates.lookup_byte) + uncached * rates.miss_byte
        held[Part.LOOKUP] += vector_bytes * rates.write_byte
        optimizer = table.optimizer or "sgd"
        if strip.copies == 1:
            held[Part.UPDATE] = ids * (rates.update_id[optimizer] + read * rates.update_byte[optimizer])
            held[Part.UPDATE] += touched * (
                rates.row_update[optimizer] + table.row_bytes(width) * rates.row_byte[optimizer]
            )
        else:
            held[Part.UPDATE] = ids * (rates.replica_id + read * rates.replica_byte)
        if table.weighted:
            held[Part.UPDATE] *= machine.weighted_feature_bwd_compute_multiplier
        held[Part.ROUTING] = ids * rates.route_id
        vectors = served * asked.vectors[:, None]
        held[Part.BUFFERS] = ids * (_HELD_BYTES_PER_ID + _SORTING_BYTES_PER_ID) + vectors * _BYTES_PER_BAG
        # What a holder looks up for itself is counted among what it receives.
        held[Part.BUFFERS] += vector_bytes * (served - 1) / served
        if strip.host_cache is not None and not machine.on_cpu:
            hottest = by_frequency(table.access, table.num_embeddings)
            misses = ids * (1 - hottest.mass_below(strip.host_cache * table.num_embeddings))
            fetched = np.minimum(misses, touched * (1 - strip.host_cache)) if strip.host_cache else ids
            state = 0 if table.optimizer == "rowwise_adagrad" else table.state_bytes(width)
            held[Part.LOOKUP] += fetched * read / machine.hbm_to_ddr_mem_bw
            held[Part.UPDATE] += (fetched * read + 2 * touched * state) / machine.hbm_to_ddr_mem_bw

    def _add_exchange(
        self, cost: StripCost, strip: Strip, asked: Demand, near: Floats, far: Floats, reduction: Reduction
    ) -> None:
        machine, width = self.machine, len(strip.columns)
        local, inside = machine.local_world_size, machine.bandwidth_among(machine.local_world_size)
        ms_per_byte = near / inside + far / machine.inter_host_bw
        cost.held[Part.IDS] = asked.id_bytes[:, None] * ms_per_byte
        if reduction == "host":
            # Each reader's relay is the rank of this host that has the reader's local rank.
            ms_per_byte = (1 + near + far) * (local - 1) / local / inside
            sums = asked.bags * width * float(far.max()) / local
            cost.relayed[[Part.FORWARD, Part.BACKWARD]] = sums * self.exchange_bytes / machine.inter_host_bw
            cost.relayed[Part.BUFFERS] = 2 * 4 * sums
            summed = (1 + near + far) * asked.vectors[:, None] * 4 * width
            cost.held[Part.ASSEMBLY] += 2 * summed * machine.work_rates.gather_byte
        cost.held[[Part.FORWARD, Part.BACKWARD]] = (
            asked.vectors[:, None] * width * self.exchange_bytes * ms_per_byte
        )

    def _add_asking(
        self,
        cost: StripCost,
        table: Table,
        strip: Strip,
        asked: Demand,
        exchange: Exchange,
        reduction: Reduction,
    ) -> None:
        """The work of the rank that asks. It adds up over row bands, however they are grouped in regions."""
        rates, vector_bytes, everywhere = self.machine.work_rates, 4 * len(strip.columns), cost.everywhere
        ids = asked.lookups * float(asked.spread.share.sum())
        outputs = asked.bags * len(strip.rows) / table.num_embeddings
        received = float(asked.vectors.sum())
        lengths = asked.bags * np.count_nonzero(asked.spread.rows) * exchange.sends_lengths
        if reduction == "host":
            received = asked.bags * len(np.unique(strip.holders[:, 0] // self.machine.local_world_size))
        sorts = exchange.sorts_ids(splits_rows(table, strip))
        everywhere[Part.ROUTING] = lengths * rates.route_bag + ids * (
            rates.route_id + sorts * rates.split_id + exchange.merges_repeats * rates.unique_id
        )
        everywhere[Part.BUFFERS] = (
            ids * (_HELD_BYTES_PER_ID + sorts * _ENTRY_BYTES)
            + lengths * _BYTES_PER_BAG
            + outputs * vector_bytes
        )
        # Each count is doubled: once for the output, and once for its gradient.
        if not exchange.returns_in_order(sorts):
            gathered = ids if exchange.merges_repeats else received
            everywhere[Part.ASSEMBLY] = 2 * (
                gathered * (rates.gather_vector + vector_bytes * rates.pool_byte)
                + vector_bytes * (received * rates.copy_byte + outputs * rates.gather_byte)
            )
            everywhere[Part.BUFFERS] += received * vector_bytes
            return
        # A holder writes one block of its own straight into its output. Time is charged for the mean rank,
        # and memory for the fullest.
        holders = len(np.unique(strip.holders[asked.spread.rows > 0])) / self.machine.world_size
        direct = float(asked.vectors.max()) * (reduction == "flat" and table.pooling != "mean")
        each_ms = 2 * (rates.gather_vector + vector_bytes * rates.gather_byte)
        everywhere[Part.ASSEMBLY] = max(0.0, received - direct * holders) * each_ms
        everywhere[Part.BUFFERS] += (received - direct * (holders == 1)) * vector_bytes

    def _add_replicas(self, held: Floats, table: Table, strip: Strip, asked: Demand) -> None:
        rows, width = asked.spread.rows[:, None], len(strip.columns)
        gradient = rows * gradient_bytes(table, width)
        bandwidth = np.array([[self._ring_bandwidth(holders)] for holders in strip.holders])
        held[Part.ALL_REDUCE] = gradient * ring_bytes(1, strip.copies) / bandwidth
        dense_byte = self.machine.work_rates.dense_byte[table.optimizer or "sgd"]
        held[Part.UPDATE] += (gradient + rows * table.row_bytes(width)) * dense_byte
        held[Part.BUFFERS] += 2 * gradient

    def _ring_bandwidth(self, holders: Ints) -> float:
        """Between hosts, one ring runs through each member's own link, so their bandwidths add up."""
        machine = self.machine
        members = np.unique(holders // machine.local_world_size, return_counts=True)[1]
        inside = machine.all_reduce_bw or machine.bandwidth_among(int(members.max()))
        if len(members) == 1:
            return inside
        between = machine.inter_host_bw * int(members.min())
        return between if members.max() == 1 else min(inside, between)
