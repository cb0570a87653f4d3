"""The bytes that each rank sends to each other rank in a step, by the cost model's own counts."""

from collections.abc import Mapping

import numpy as np

from coshard.arrays import Floats, Ints, Mask
from coshard.cost.traffic import demand, gradient_bytes, outputs_of, ring_bytes
from coshard.placement.layout import Layout, Strip, relay_of, serving_copies
from coshard.schedule.exchanges import exchange_of
from coshard.schedule.wire import COUNTS, SUMMARY
from coshard.topology.machine import Machine
from coshard.workload.codecs import Formats
from coshard.workload.table import Table


def traffic_matrix(
    tables: Mapping[str, Table],
    layouts: Mapping[str, Layout],
    machine: Machine,
    batch_size: int,
    formats: Formats,
    micro_batches: int = 1,
) -> Floats:
    """`[sender, receiver]`: ids, vectors, their gradients, and replicas' sums, as our sharders send them."""
    world = machine.world_size
    local = machine.pod_ranks
    readers = np.arange(world)
    headers = micro_batches * len({table.collection for table in tables.values()})
    sent = np.full((world, world), float(SUMMARY.itemsize * headers))
    values = np.zeros_like(sent)
    for name, table in tables.items():
        layout = layouts[name]
        bags = outputs_of(table, batch_size)
        # `[relay, reader]` for each band of columns: one sum covers all of the band's rows on a host.
        summed: dict[range, Mask] = {}
        for strip in layout.strips(table.shape):
            exchange = exchange_of(table, layout.exchange)
            asked = demand(table, strip.rows, strip.cuts, exchange, batch_size, 1, micro_batches)
            width = len(strip.columns)
            present = np.flatnonzero(asked.rows)
            holders = _holder_by_reader(strip, present, world, local)
            sent[readers, holders] += asked.id_bytes[present, None]
            if layout.reduction == "host":
                relays = relay_of(holders, readers, local)
                np.add.at(values, (holders, relays), asked.vectors[present, None] * width)
                summed.setdefault(strip.columns, np.zeros(sent.shape, dtype=bool))[relays, readers] = True
            else:
                values[holders, readers] += asked.vectors[present, None] * width
            if strip.copies > 1 and not table.inference:
                _add_replica_sums(sent, strip, asked.rows * gradient_bytes(table, width))
        for columns, has_sum in summed.items():
            values += has_sum * bags * len(columns)
            sent += has_sum.T * COUNTS.itemsize * len(table.pooling_factors) * micro_batches
    sent += values * formats.forward.value_bytes
    if not any(table.inference for table in tables.values()):
        sent += values.T * formats.backward.value_bytes
    np.fill_diagonal(sent, 0)
    return sent


def _holder_by_reader(strip: Strip, parts: Ints, world: int, local: int) -> Ints:
    if strip.copies == 1:
        return np.broadcast_to(strip.holders[parts], (len(parts), world))
    return np.array([holders[serving_copies(holders, world, local)] for holders in strip.holders[parts]])


def _add_replica_sums(sent: Floats, strip: Strip, sizes: Floats) -> None:
    for holders, size in zip(np.sort(strip.holders), sizes, strict=True):
        if strip.copies == len(sent):
            sent[holders, np.roll(holders, -1)] += ring_bytes(size, strip.copies)
        else:
            sent[np.ix_(holders, holders)] += 2 * size / strip.copies
