"""The ids' way to their holders, in the two stages that TorchRec's pipelines overlap with other work."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.schedule.header import Counts
from coshard.schedule.wire import Flag
from coshard_torch.engine import faults
from coshard_torch.engine.context import BatchShape, Shaped, StepContext
from coshard_torch.engine.transport import InFlight
from coshard_torch.primitives.data import Bags, Batch, Records, Routed

_MOST_ENTRIES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class ReceivedIds:
    """What this rank was asked, in `bags`, and what it remembers of its own batch, in `routed`."""

    shaped: Shaped
    routed: Routed
    counts: Counts
    bags: Bags

    def record_stream(self, stream: torch.Stream) -> None:
        """TorchRec's pipelines route ids on another stream than the one that uses them."""
        for each in (*self.routed.batch, *self.routed, *self.bags):
            if isinstance(each, Tensor) and not each.is_cpu:
                each.record_stream(stream)


class CountsInFlight:
    """The batch is routed, and the header of its counts is on its way. The host has not waited."""

    def __init__(self, context: StepContext, batch: Batch, shape: BatchShape) -> None:
        self._context, self._shaped = context, context.shaped(shape)
        header, lanes = context.header, self._shaped.lanes
        if max(len(batch.ids) * max(lanes.layers, 1), lanes.sorted_lengths) > _MOST_ENTRIES:
            raise InputError(f"a batch of {len(batch.ids):,} ids is too large to route; use a smaller batch")
        self._words = torch.zeros(header.message.stop, dtype=torch.int64, device=context.device)
        tally = self._words[: header.tally_words]
        self._routed = context.backend.route(batch, lanes, tally)
        headers = self._words[header.tally_words : header.message.incoming.start]
        torch.index_select(tally, 0, context.header_gather, out=headers)
        travels = context.routing.collectives.header
        self._in_flight = InFlight(context.group, self._words, header.message) if travels else None

    def wait(self) -> IdsInFlight:
        context, batch = self._context, self._routed.batch
        if self._in_flight:
            self._in_flight.wait()
        # HOST WAIT, the only one of a step: the sizes of all later messages come back in this copy.
        counts = context.header.unpack(self._words.cpu().numpy())
        flags = set(counts.summaries["flags"].tolist()) - {0}
        if any(each & Flag.BAD_LENGTHS for each in flags):
            raise faults.bad_lengths(batch, context.group)
        if any(each & Flag.BAD_ID for each in flags) and not context.drops_bad_ids:
            raise faults.bad_id(batch, self._shaped.lanes.lanes.host, context.tables, context.group)
        return IdsInFlight(context, self._shaped, self._routed, counts)


class IdsInFlight:
    """The requests are packed, and on their way."""

    def __init__(self, context: StepContext, shaped: Shaped, routed: Routed, counts: Counts) -> None:
        self._context, self._shaped, self._counts = context, shaped, counts
        self._layout = layout = context.id_layouts.lay_out(shaped.requests, counts)
        self._message = torch.empty(layout.message.stop, dtype=torch.uint8, device=context.device)
        context.backend.pack(routed, Records(layout.sent, context.device), self._message)
        # What was sorted has been sent, and need not be kept until the backward pass.
        self._routed = routed._replace(rows=routed.offsets[:0], weights=None, lengths=routed.part[:0])
        travels = context.routing.collectives.lookups
        self._in_flight = InFlight(context.group, self._message, layout.message) if travels else None

    def wait(self) -> ReceivedIds:
        context, layout = self._context, self._layout
        if self._in_flight:
            self._in_flight.wait()
        requests = Records(layout.received, context.device)
        bags = context.backend.unpack(self._message, requests, layout.id_edges, context.weighted)
        return ReceivedIds(self._shaped, self._routed, self._counts, bags)
