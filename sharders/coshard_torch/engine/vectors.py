"""The vectors' way back to their readers, and their gradients' way out to the holders."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from coshard.schedule.channel import Message
from coshard.schedule.locator import BAD_ID
from coshard_torch.engine.context import StepContext
from coshard_torch.engine.ids import ReceivedIds
from coshard_torch.engine.replicas import Replicas
from coshard_torch.engine.transport import InFlight
from coshard_torch.primitives.data import Vectors, allocate
from coshard_torch.primitives.indexing import offsets_of
from coshard_torch.stores.store import DTYPES, Store


class OutputExchange:
    """One step from its lookups on. Making it looks the vectors up, and starts them on their way.

    Each `finish_` method waits for the collective that the call before it started, and frees the arena.
    """

    def __init__(
        self,
        context: StepContext,
        stores: Sequence[Store],
        replicas: Replicas,
        received: ReceivedIds,
        gradient_scale: float,
    ) -> None:
        self._context, self._replicas, self._received, self._scale = (
            context,
            replicas,
            received,
            gradient_scale,
        )
        self.layout = layout = received.shaped.vector_layout(received.counts)
        output = allocate(layout.host.output_size, torch.float32, context.device)
        vectors = self._new_vectors(output.zero_() if layout.host.starts_at_zero else output)
        self._memos: dict[Store, object] = {}
        # Tiles that every rank holds are looked up while the other vectors travel, unless a relay needs them.
        at_home = [] if layout.relay else [store for store in stores if store.shape.key.copies == "all"]
        self._look_up([store for store in stores if store not in at_home], vectors)
        if layout.relay:
            self._wait(self._start(vectors, layout.relay[0]))
            context.backend.assemble(vectors.arena, vectors.arena, layout.relay[1])
        self._under_way = [(vectors, self._start(vectors, layout.host.message))]
        self._look_up(at_home, vectors)
        self._scales = self._reciprocal_lengths() if context.has_means else None

    def finish_forward(self) -> Tensor:
        """The flat output."""
        vectors, in_flight = self._under_way.pop()
        self._wait(in_flight)
        if len(self.layout.output.pieces):
            self._context.backend.assemble(*vectors, self.layout.output, self._received.routed, self._scales)
        return vectors.output

    def start_backward(self, gradient: Tensor) -> None:
        """Takes the output's gradient. It travels unscaled, or small values would vanish in fp16."""
        gradients = self._new_vectors(gradient)
        if len(self.layout.output.pieces):
            self._context.backend.scatter(*gradients, self.layout.output, self._received.routed, self._scales)
        self._under_way.append((gradients, self._start(gradients, self.layout.host.message.reversed())))

    def finish_backward(self) -> None:
        """Updates the tables. Replicas' gradients are summed while the other stores are at work."""
        (gradients, in_flight), layout, bags = self._under_way.pop(), self.layout, self._received.bags
        # Tiles that every rank holds have their gradients at hand already, unless a relay has them.
        is_early = not (layout.relay or self._context.routing.collectives.sum_over_groups)
        sums = self._replicas.start_summing(bags, layout.replies, gradients) if is_early else None
        self._wait(in_flight)
        if layout.relay:
            self._context.backend.scatter(gradients.arena, gradients.arena, layout.relay[1])
            self._wait(self._start(gradients, layout.relay[0].reversed()))
        sums = sums or self._replicas.start_summing(bags, layout.replies, gradients)
        for store, memo in self._memos.items():
            store.update(bags, layout.replies, gradients, self._scale, memo)
        sums.apply(self._scale)

    def _look_up(self, stores: Sequence[Store], vectors: Vectors) -> None:
        for store in stores:
            learns = torch.is_grad_enabled() and not store.optimizer.frozen
            memo = store.look_up(self._received.bags, self.layout.replies, vectors, learns)
            if learns and store.shape.key.copies == "one":
                self._memos[store] = memo

    def _new_vectors(self, output: Tensor) -> Vectors:
        return Vectors(allocate(self.layout.host.arena_size, output.dtype, output.device), output)

    def _start(self, vectors: Vectors, message: Message) -> InFlight | None:
        context = self._context
        if not context.routing.collectives.lookups:
            return None
        return InFlight(context.group, vectors.arena, message, DTYPES[context.settings.exchange_dtype])

    @staticmethod
    def _wait(in_flight: InFlight | None) -> None:
        if in_flight:
            in_flight.wait()

    def _reciprocal_lengths(self) -> Tensor:
        """Holders only ever sum. The reader, which knows a bag's whole length, divides for a mean."""
        routed = self._received.routed
        lengths = routed.batch.lengths
        if self._context.drops_bad_ids:
            layers = torch.arange(self._received.shaped.lanes.layers, device=lengths.device) * len(
                routed.batch.ids
            )
            lengths = offsets_of(routed.part != BAD_ID)[layers.unsqueeze(1) + routed.offsets].diff().flatten()
        return lengths.float().clamp_(min=1).reciprocal_()
