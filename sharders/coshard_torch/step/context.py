"""What holds for every step of a collection on one rank, and what holds for every batch of one shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from coshard.schedule.channel import Message
from coshard.schedule.header import Counts, Header
from coshard.schedule.id_layout import IdLayouts, lanes_in_batch, sorted_lengths
from coshard.schedule.routing import Routing
from coshard.schedule.sort_room import SortRoom
from coshard.schedule.vector_layout import VectorLayout, VectorLayouts
from coshard.workload.model import Update
from coshard.workload.table import Table
from coshard_torch.kernels.choice import KernelName
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch, DeviceAssembly, Lanes, Records, upload
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.codecs import Codecs
from coshard_torch.transport.transport import Transport

AllReduce = Literal["native", "ring"]
# A training batch, an evaluation batch, and the last batch of each.
_SHAPES_REMEMBERED = 4


@dataclass(frozen=True)
class Settings:
    kernel: KernelName = "auto"
    bad_ids: Literal["raise", "ignore"] = "raise"
    all_reduce: AllReduce = "native"
    codecs: Codecs | None = None
    shared_memory: bool = True
    # A sharder leaves it None if the plan is to decide.
    update: Update | None = None


class BatchShape(NamedTuple):
    """A batch has a run of bags for each of its keys, and each feature reads one key."""

    key_of_feature: tuple[int, ...]
    bags_by_key: tuple[int, ...]


class StepContext:
    """`shaped(shape)` is worked out once for each shape of batch."""

    def __init__(
        self,
        tables: Sequence[Table],
        optimizers: Sequence[OptimizerSpec],
        routing: Routing,
        transport: Transport,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self.tables = tables
        self.routing = routing
        self.transport = transport
        self.group = transport.group
        self.device = device = transport.device
        self.settings = settings
        self.pooled = tables[0].pooled
        self.weighted = tables[0].weighted
        self.has_means = any(table.pooling == "mean" for table in tables)
        self.drops_bad_ids = settings.bad_ids == "ignore"
        self.backend = backend
        limits = np.repeat(
            [each.max_gradient for each in optimizers], [len(t.pooling_factors) for t in tables]
        )
        self.gradient_limits = limits if np.isfinite(limits).any() else None
        self.codecs = settings.codecs or Codecs(None, None)
        self.header = Header(routing)
        self.header_gather = upload(self.header.gather, device)
        self.id_layouts = IdLayouts(routing, self.weighted)
        self.vector_layouts = VectorLayouts(routing, tables, self.drops_bad_ids)
        self.parts = Records(routing.parts, device)
        self.nodes = Records(routing.nodes, device)
        self.pooling_factors = np.concatenate([table.pooling_factors for table in tables])
        self.sort_room = SortRoom()
        self._shaped: dict[BatchShape, Shaped] = {}

    def shaped(self, shape: BatchShape) -> Shaped:
        found = self._shaped.pop(shape, None) or Shaped(self, shape)
        if len(self._shaped) == _SHAPES_REMEMBERED:
            del self._shaped[next(iter(self._shaped))]
        self._shaped[shape] = found
        return found


class DeviceLayout(NamedTuple):
    """A `VectorLayout`, with the records that the primitives take."""

    host: VectorLayout
    replies: Records
    output: DeviceAssembly
    relay: tuple[Message, DeviceAssembly] | None


class Shaped:
    """With `side_by_side`, every feature has as many bags, and the output has a row for each sample."""

    def __init__(self, context: StepContext, shape: BatchShape) -> None:
        self._layouts = context.vector_layouts
        self._device = context.device
        self._total_bags = sum(shape.bags_by_key)
        lanes = lanes_in_batch(
            context.routing.lanes, np.array(shape.key_of_feature), np.array(shape.bags_by_key)
        )
        self.side_by_side = context.pooled and len(set(lanes["bags"].tolist())) == 1
        self.lanes = Lanes(
            Records(lanes, context.device),
            context.parts,
            context.nodes,
            context.routing.depth,
            layers=int((lanes["layer"] + lanes["sorts"]).max()),
            sorted_lengths=int(sorted_lengths(lanes).sum()),
        )
        self.requests = context.id_layouts.requests_for(lanes)
        self._sort_room = context.sort_room
        sorted_bags = lanes["bags"] * lanes["sorts"]
        self._sorts_everything = sorted_bags.sum() == self.lanes.layers * self._total_bags
        self._expected_entries = float(sorted_bags @ context.pooling_factors[lanes["feature"]])
        self._last_layout: DeviceLayout | None = None
        self._last_signature = b""

    def lanes_for(self, batch: Batch) -> Lanes:
        """With room for the entries that are to be sorted."""
        room = self.lanes.layers * len(batch.ids)
        if not self._sorts_everything:
            room = min(room, self._sort_room.guess(self._expected_entries))
        return self.lanes._replace(room=room)

    def note_entries(self, counts: Counts) -> None:
        if not self._sorts_everything:
            entries = counts.own.lanes["ids"] @ self.lanes.lanes.host["sorts"]
            self._sort_room.note(int(entries), self._expected_entries)

    def vector_layout(self, counts: Counts) -> DeviceLayout:
        """Where each reply lies in the step's buffers.

        If every reply has a vector for each bag, that is the same from step to step, and stays on the device.
        """
        signature = self._layouts.signature(counts)
        if self._last_layout is None or self._last_signature != signature:
            host = self._layouts.lay_out(self.lanes.lanes.host, self._total_bags, self.side_by_side, counts)
            relay = host.relay and (host.relay.message, DeviceAssembly.of(host.relay.sums, self._device))
            replies = Records(host.replies, self._device)
            output = DeviceAssembly.of(host.output, self._device)
            self._last_signature = signature
            self._last_layout = DeviceLayout(host, replies, output, relay)
        return self._last_layout
