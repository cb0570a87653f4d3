"""The bytes that each rank sends to each other rank in a step, by the cost model's own counts."""

from collections.abc import Mapping

import numpy as np

from coshard.arrays import Floats, Ints, Mask
from coshard.cost.traffic import demand, gradient_bytes, outputs_of, ring_bytes
from coshard.placement.layout import Layout, Strip, relay_of, serving_copies
from coshard.schedule.exchanges import exchange_of
from coshard.schedule.wire import COUNTS, SUMMARY
from coshard.topology.machine import Machine
from coshard.workload.table import Table


def traffic_matrix(
    tables: Mapping[str, Table],
    layouts: Mapping[str, Layout],
    machine: Machine,
    batch_size: int,
    exchange_bytes: int,
) -> Floats:
    """`[sender, receiver]`: ids, vectors, their gradients, and replicas' sums, as our sharders send them."""
    world, local = machine.world_size, machine.pod_ranks
    readers = np.arange(world)
    sent = np.full((world, world), float(SUMMARY.itemsize * len({t.collection for t in tables.values()})))
    both_ways = np.zeros_like(sent)
    for name, table in tables.items():
        layout, bags = layouts[name], outputs_of(table, batch_size)
        # `[relay, reader]` for each band of columns: one sum covers all of the band's rows on a host.
        summed: dict[range, Mask] = {}
        for strip in layout.strips(table.shape):
            asked = demand(table, strip.rows, strip.cuts, exchange_of(table, layout.exchange), batch_size, 1)
            vector_bytes = len(strip.columns) * exchange_bytes
            present = np.flatnonzero(asked.rows)
            holders = _holder_by_reader(strip, present, world, local)
            sent[readers, holders] += asked.id_bytes[present, None]
            if layout.reduction == "host":
                relays = relay_of(holders, readers, local)
                np.add.at(both_ways, (holders, relays), asked.vectors[present, None] * vector_bytes)
                summed.setdefault(strip.columns, np.zeros(sent.shape, dtype=bool))[relays, readers] = True
            else:
                both_ways[holders, readers] += asked.vectors[present, None] * vector_bytes
            if strip.copies > 1 and not table.inference:
                _add_replica_sums(sent, strip, asked.rows * gradient_bytes(table, len(strip.columns)))
        for columns, has_sum in summed.items():
            both_ways += has_sum * bags * len(columns) * exchange_bytes
            sent += has_sum.T * COUNTS.itemsize * len(table.pooling_factors)
    sent += both_ways + both_ways.T * (not any(table.inference for table in tables.values()))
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
