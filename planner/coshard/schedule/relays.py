"""Under a host reduction, the partial sums of a host are added up before they leave it.

For each reader, one rank of the host does the adding: its *relay*. With 2 hosts of 2 and the reader 1:

    holder 2 ──▶ relay 3 ──▶ reader 1 ◀── holder 0
    holder 3 ──▶ (itself)       ▲ (it is its own host's relay)

A sum travels in the place of the first slot that it covers, its *lead*. Gradients come back the same way,
so each crosses between hosts once.
"""

from typing import NamedTuple

import numpy as np

from coshard.arrays import Ints, Mask
from coshard.placement.layout import relay_of
from coshard.schedule.routing import Routing


class Arrivals(NamedTuple):
    """The blocks of vectors that reach a reader, in the order of slots: a slot's own, or a relay's sum."""

    slot: Ints
    sender: Ints
    is_sum: Mask


class Sums(NamedTuple):
    """The sums that a relay makes. Each covers the next `terms` entries of `Routing.relayed`."""

    lead: Ints
    reader: Ints
    terms: Ints


def arrivals_of(routing: Routing) -> Arrivals:
    slots = routing.slots
    is_sum = routing.pieces.relayed[slots.piece]
    sender = np.where(is_sum, relay_of(slots.holder, routing.rank, routing.local_world_size), slots.holder)
    apart = np.where(is_sum, -1, np.arange(len(sender)))
    leads = np.sort(np.unique(np.stack([slots.piece, sender, apart]), axis=1, return_index=True)[1])
    return Arrivals(leads, sender[leads], is_sum[leads])


def sums_of(routing: Routing) -> Sums:
    terms = routing.relayed
    group = terms.reader * len(routing.pieces.lane) + routing.slots.piece[terms.slot]
    _, first, counts = np.unique(group, return_index=True, return_counts=True)
    return Sums(terms.slot[first], terms.reader[first], counts)
