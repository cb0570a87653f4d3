"""The ids' way to their holders, in the two stages that TorchRec's pipelines overlap with other work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coshard.cost.timeline import PhaseName
from coshard.errors import InputError
from coshard.schedule.header import Counts
from coshard.schedule.id_layout import IdLayout
from coshard.schedule.wire import FREEZING_BIT, SUMMARY, Signal
from coshard_torch.primitives.data import Bags, Batch, Records, Routed
from coshard_torch.step import faults
from coshard_torch.step.context import BatchShape, Shaped, StepContext
from coshard_torch.step.phases import phase
from coshard_torch.step.streams import current_stream

NO_FLAGS = Signal(0)
_FLAGS_WORD = (SUMMARY.names or ()).index("flags")
_MOST_ENTRIES = 2**31 - 2**23


class Asked(NamedTuple):
    """What a reader asked, and under which plan. The batch's weights may need a gradient.

    If they do, `positions` says where in the batch each of the sorted weights came from.
    """

    context: StepContext
    batch: Batch
    shape: BatchShape
    shaped: Shaped
    positions: Tensor | None


@dataclass(frozen=True, eq=False)
class ReceivedIds:
    """What this rank was asked, in `bags`, and what it remembers of its own batch. `flags` are all ranks'.

    The bags were unpacked on `stream`.
    """

    asked: Asked
    routed: Routed
    counts: Counts
    flags: Signal
    layout: IdLayout
    bags: Bags
    stream: Any

    def runs_of_features(self) -> list[tuple[range, range]]:
        """For each feature, where its bags and its ids are in this rank's own batch."""
        lane = self.asked.context.vector_layouts.lane_of_feature
        bags = self.asked.shaped.lanes.lanes.host[["first_bag", "bags"]][lane].tolist()
        ids = self.counts.own.lanes[lane].tolist()
        return [
            (range(first_bag, first_bag + bag_count), range(first_id, first_id + id_count))
            for (first_bag, bag_count), (first_id, id_count) in zip(bags, ids, strict=True)
        ]

    def record_stream(self, stream: torch.Stream) -> None:
        """TorchRec's pipelines route ids on another stream than the one that uses them."""
        for each in (*self.routed.batch, *self.routed, *self.bags, self.asked.positions):
            if isinstance(each, Tensor) and not each.is_cpu:
                each.record_stream(stream)


class CountsInFlight:
    """The batch is routed, and the header of its counts is on its way. The host has not waited.

    With a `refusal`, which says what is wrong with this rank's batch, every rank raises in `wait_for_counts`.
    """

    def __init__(
        self,
        context: StepContext,
        batch: Batch,
        shape: BatchShape,
        flags: Signal = NO_FLAGS,
        freezing: int = 0,
        refusal: str = "",
    ) -> None:
        with phase(PhaseName.ROUTING):
            self._route(context, batch, shape, flags, freezing, refusal)
        with phase(PhaseName.IDS_EXCHANGE):
            message = context.header.message
            travels = context.routing.collectives.header
            self._in_flight = context.transport.start(self._words, message) if travels else None

    def _route(
        self,
        context: StepContext,
        batch: Batch,
        shape: BatchShape,
        flags: Signal,
        freezing: int,
        refusal: str,
    ) -> None:
        header = context.header
        shaped = context.shaped(shape)
        if max(len(batch.ids) * max(shaped.lanes.layers, 1), shaped.lanes.sorted_lengths) > _MOST_ENTRIES:
            refusal = f"has {len(batch.ids):,} ids, which are too many to route; use a smaller batch"
        self._refusal = refusal
        self._signals = (flags, freezing)
        self._words = context.transport.buffer(header.message.stop, torch.int64).zero_()
        tally = self._words[: header.tally_words]
        positions = None
        if refusal:
            flags |= Signal.REFUSED
        elif batch.weights is not None and batch.weights.requires_grad:
            flags |= Signal.LEARNS_WEIGHTS
            self._routed, positions = _route_with_positions(context, batch, shaped, tally)
        else:
            self._routed = context.backend.route(batch, shaped.lanes_for(batch), tally)
        if flags or freezing:
            tally[_FLAGS_WORD : _FLAGS_WORD + 1].bitwise_or_(int(flags) | freezing << FREEZING_BIT)
        self._asked = Asked(context, batch, shape, shaped, positions)
        headers = self._words[header.tally_words : header.message.incoming.start]
        torch.index_select(tally, 0, context.header_gather, out=headers)

    def wait_for_counts(self) -> IdsInFlight:
        context = self._asked.context
        batch = self._asked.batch
        with phase(PhaseName.IDS_EXCHANGE):
            if self._in_flight:
                self._in_flight.wait()
            # HOST WAIT, the only one of a step: the sizes of all later messages come back in this copy.
            counts = context.header.unpack(self._words.cpu().numpy())
        words = counts.summaries["flags"].tolist()
        flags = Signal(reduce(or_, words) % 2**FREEZING_BIT)
        if Signal.REFUSED in flags or Signal.BAD_LENGTHS in flags:
            raise faults.malformed(batch, self._refusal, context.group)
        if Signal.BAD_ID in flags and not context.drops_bad_ids:
            raise faults.bad_id(batch, self._asked.shaped.lanes.lanes.host, context.tables, context.group)
        if len({word >> FREEZING_BIT for word in words}) > 1:
            raise InputError("the ranks have frozen different tables; set requires_grad alike on every rank")
        if Signal.KEEPS_MAPS in flags and not all(word & Signal.KEEPS_MAPS for word in words):
            raise InputError(
                "some ranks look dynamic tables up for training, and others under eval() or no_grad, so they "
                "would disagree on which ids have rows; do the same on every rank"
            )
        self._asked.shaped.note_entries(counts)
        if Signal.NO_ROOM in flags:
            return CountsInFlight(context, batch, self._asked.shape, *self._signals).wait_for_counts()
        return IdsInFlight(self._asked, self._routed, counts, flags)


class IdsInFlight:
    """The requests are packed, and on their way."""

    def __init__(self, asked: Asked, routed: Routed, counts: Counts, flags: Signal) -> None:
        self._asked = asked
        self._counts = counts
        self._flags = flags
        context = asked.context
        with phase(PhaseName.ROUTING):
            self._layout = layout = context.id_layouts.lay_out(asked.shaped.requests, counts)
            self._message = context.transport.buffer(layout.message.stop, torch.uint8)
            context.backend.pack(routed, Records(layout.sent, context.device), self._message)
        # What was sorted has been sent, and need not be kept until the backward pass.
        self._routed = routed._replace(rows=routed.offsets[:0], weights=None, lengths=routed.part[:0])
        with phase(PhaseName.IDS_EXCHANGE):
            travels = context.routing.collectives.lookups
            self._in_flight = context.transport.start(self._message, layout.message) if travels else None

    def wait_for_ids(self) -> ReceivedIds:
        context = self._asked.context
        layout = self._layout
        if self._in_flight:
            with phase(PhaseName.IDS_EXCHANGE):
                self._in_flight.wait()
        with phase(PhaseName.LOOKUP):
            requests = Records(layout.received, context.device)
            bags = context.backend.unpack(self._message, requests, layout.id_edges, context.weighted)
        stream = current_stream(context.device)
        return ReceivedIds(self._asked, self._routed, self._counts, self._flags, layout, bags, stream)


def _route_with_positions(
    context: StepContext, batch: Batch, shaped: Shaped, tally: Tensor
) -> tuple[Routed, Tensor]:
    """Routing only moves weights, so it can be given the bits of each id's position in their place."""
    assert batch.weights is not None
    weights = batch.weights.detach()
    numbers = torch.arange(len(batch.ids), dtype=torch.int32, device=context.device)
    numbered = batch._replace(weights=numbers.view(torch.float32))
    routed = context.backend.route(numbered, shaped.lanes_for(batch), tally)
    assert routed.weights is not None
    # Places that no part uses hold anything.
    positions = routed.weights.view(torch.int32).clamp(0, max(len(weights) - 1, 0)).long()
    return routed._replace(batch=batch._replace(weights=weights), weights=weights[positions]), positions
