"""The vectors' way back to their readers, and their gradients' way out to the holders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.cost.timeline import PhaseName
from coshard.schedule.channel import Message
from coshard.schedule.locator import BAD_ID
from coshard.schedule.wire import Signal
from coshard_torch.primitives.data import Bags, Records, Vectors, allocate
from coshard_torch.primitives.indexing import Runs, offsets_of
from coshard_torch.step.accumulator import Accumulator
from coshard_torch.step.freezing import without_tables
from coshard_torch.step.ids import ReceivedIds
from coshard_torch.step.kept import KeptGradients
from coshard_torch.step.phases import phase
from coshard_torch.step.replicas import Replicas
from coshard_torch.step.updates import update_store
from coshard_torch.step.weight_gradients import weight_gradients
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import Store
from coshard_torch.tables.table_store import TableStore
from coshard_torch.transport.codecs import Codec
from coshard_torch.transport.transport import InFlight


class Training(NamedTuple):
    """The tables are trained with their gradients times `gradient_scale`, except those numbered in
    `frozen`. The backward pass changes them within `around_update()`. Without `inserts`, the lookup leaves
    the maps of dynamic tables as they are. With `leaves_travelling`, a backward pass whose gradients are
    kept for later does not wait for them. `admit_backward()` may refuse that pass, before it does anything.
    """

    gradient_scale: float = 1.0
    frozen: frozenset[int] = frozenset()
    around_update: Callable[[], AbstractContextManager[None]] = nullcontext
    inserts: bool = True
    leaves_travelling: bool = False
    admit_backward: Callable[[], None] = lambda: None


class Gradients(NamedTuple):
    """What a backward pass hands on: for the ids' weights, and by number for tables with an outside
    optimizer.
    """

    weights: Tensor | None
    tables: dict[int, Tensor]


class _UnderWay(NamedTuple):
    vectors: Vectors
    in_flight: InFlight | None
    exchange: PhaseName

    def wait(self) -> Vectors:
        if self.in_flight:
            with phase(self.exchange):
                self.in_flight.wait()
        return self.vectors


class OutputExchange:
    """One step from its lookups on. Making it looks the vectors up, and starts them on their way.

    Each `finish_` method waits for the collective that the call before it started, and frees the arena.
    `replicas` are given if, and only if, there may be a backward pass. With an `accumulator`, that pass
    hands it the gradients and updates nothing.
    """

    def __init__(
        self,
        received: ReceivedIds,
        table_store: TableStore,
        training: Training,
        replicas: Replicas | None,
        accumulator: Accumulator | None,
    ) -> None:
        self.received = received
        self.training = training
        self._stores = stores = table_store.stores
        self._table_store = table_store
        self._replicas = replicas
        self._accumulator = accumulator
        self._context = context = received.asked.context
        self._memos: dict[Store, object] = {}
        with phase(PhaseName.LOOKUP):
            self._bags = self._resolve() if table_store.dynamic else received.bags
            self._resolved_at = table_store.changes
            self.layout = layout = received.asked.shaped.vector_layout(received.counts)
            output = allocate(layout.host.output_size, torch.float32, context.device)
            vectors = self._new_vectors(output.zero_() if layout.host.starts_at_zero else output)
            # Tiles that every rank holds are looked up while the others travel, unless a relay needs them.
            at_home = [] if layout.relay else [store for store in stores if store.shape.key.copies == "all"]
            self._look_up([store for store in stores if store not in at_home], vectors)
        if layout.relay:
            self._send_forward(vectors, layout.relay[0]).wait()
            with phase(PhaseName.ASSEMBLY):
                context.backend.assemble(vectors.arena, vectors.arena, layout.relay[1])
        self._under_way: _UnderWay | None = self._send_forward(vectors, layout.host.message)
        if at_home:
            with phase(PhaseName.LOOKUP):
                self._look_up(at_home, vectors)
        self._scales = self._reciprocal_lengths() if context.has_means else None
        self._forward_arena = vectors.arena if replicas and Signal.LEARNS_WEIGHTS in received.flags else None

    @property
    def output_shape(self) -> tuple[int, ...]:
        """`[id, dim]` for sequences, feature after feature, and `[sample, all dims]` for bags.

        If features differ in their numbers of bags it is flat, with each one's `[bag, dim]` in turn.
        """
        layout = self.layout.host
        dims = self._context.vector_layouts.dims
        if not self._context.pooled:
            return int(layout.heights.sum()), int(dims[0])
        return (
            (int(layout.heights[0]), int(dims.sum()))
            if self.received.asked.shaped.side_by_side
            else (layout.output_size,)
        )

    def finish_forward(self) -> Tensor:
        vectors = self._take_under_way().wait()
        if len(self.layout.output.pieces):
            with phase(PhaseName.ASSEMBLY):
                self._context.backend.assemble(
                    *vectors, self.layout.output, self.received.routed, self._scales
                )
        return vectors.output.view(self.output_shape)

    def start_backward(self, gradient: Tensor) -> None:
        """Takes the output's gradient. It travels unscaled, or small values would vanish in fp16."""
        context = self._context
        self.training.admit_backward()
        if len(self.training.frozen) == len(context.tables) and self._forward_arena is None:
            return
        with phase(PhaseName.ASSEMBLY):
            gradients = self._new_vectors(self._clipped(gradient.contiguous().view(-1)))
            if len(self.layout.output.pieces):
                context.backend.scatter(*gradients, self.layout.output, self.received.routed, self._scales)
        self._under_way = self._send_back(gradients, self.layout.host.message)

    def finish_backward(self) -> Gradients:
        """Updates the tables. Replicas' gradients are summed while the other stores are at work."""
        if self._under_way is None or self._replicas is None:
            return Gradients(None, {})
        under_way = self._take_under_way()
        if self._accumulator:
            return self._keep(under_way, self._accumulator, self._replicas)
        gradients = under_way.vectors
        context = self._context
        layout = self.layout
        with phase(PhaseName.UPDATE):
            bags, replies = self._requests_to_train(self._replicas)
        # Tiles that every rank holds have their gradients at hand already, unless a relay has them.
        is_early = not (layout.relay or context.routing.collectives.sum_over_groups)
        sums = self._replicas.start_summing(bags, replies, gradients) if is_early else None
        self._arrived(under_way)
        sums = sums or self._replicas.start_summing(bags, replies, gradients)
        with phase(PhaseName.UPDATE):
            of_weights = self._weight_gradients(gradients)
            for store, memo in self._memos.items():
                update_store(context, store, self._next_steps(store), (bags, replies), gradients, memo)
        # A memo serves once, and a graph that was retained may be run again.
        self._memos = dict.fromkeys(self._memos)
        of_tables = sums.apply(self._next_steps)
        self._table_store.count_step(self.training.frozen)
        return Gradients(of_weights, of_tables)

    def _keep(self, under_way: _UnderWay, accumulator: Accumulator, external: Replicas) -> Gradients:
        """What autograd hands on cannot be kept for later: the gradients of weights and external tables."""
        trained = accumulator.tables - self.training.frozen
        scale = self.training.gradient_scale

        def kept(gradients: Vectors) -> KeptGradients:
            with phase(PhaseName.UPDATE):
                requests = self.received.bags, self.layout.replies
                return KeptGradients.copy_of(self._context, trained, requests, gradients, scale)

        hands_on = self._forward_arena is not None or bool(external.stores)
        if self.training.leaves_travelling and not hands_on:
            accumulator.expect(trained, lambda: kept(self._arrived(under_way)))
            return Gradients(None, {})
        gradients = self._arrived(under_way)
        accumulator.expect(trained, lambda: kept(gradients))
        accumulator.receive()
        if not hands_on:
            return Gradients(None, {})
        with phase(PhaseName.UPDATE):
            requests = self._requests_to_train(external)
            of_weights = self._weight_gradients(gradients)
        return Gradients(of_weights, external.start_summing(*requests, gradients).apply(self._next_steps))

    def _arrived(self, under_way: _UnderWay) -> Vectors:
        gradients = under_way.wait()
        if relay := self.layout.relay:
            with phase(PhaseName.ASSEMBLY):
                self._context.backend.scatter(gradients.arena, gradients.arena, relay[1])
            self._send_back(gradients, relay[0]).wait()
        return gradients

    def _weight_gradients(self, gradients: Vectors) -> Tensor | None:
        if self._forward_arena is None:
            return None
        return weight_gradients(
            self.received, self._bags, self.layout, self._stores, self._forward_arena, gradients
        )

    def _requests_to_train(self, replicas: Replicas) -> tuple[Bags, Records]:
        if self._table_store.changes != self._resolved_at:
            # A gradient goes to the row that its id has now.
            self._bags = self._table_store.resolve(self.received.bags, inserting=None)
        frozen = self.training.frozen
        if frozen and any(frozen & store.shape.tables for store in (*self._memos, *replicas.stores)):
            self._memos = dict.fromkeys(self._memos)
            return without_tables(frozen, self._context.routing, self._bags, self.layout.replies)
        return self._bags, self.layout.replies

    def _resolve(self) -> Bags:
        inserts = self._replicas is not None and self.training.inserts
        inserting = frozenset(self._table_store.dynamic) - self.training.frozen if inserts else frozenset()
        bags = self._table_store.resolve(self.received.bags, inserting)
        for store in self._stores:
            if inserting & store.shape.tables:
                store.mark(bags, self._context.backend)
        return bags

    def _take_under_way(self) -> _UnderWay:
        under_way = self._under_way
        assert under_way is not None
        self._under_way = None
        return under_way

    def _look_up(self, stores: Sequence[Store], vectors: Vectors) -> None:
        for store in stores:
            learns = bool(self._replicas) and not (
                self._accumulator or store.sums_gradients or store.shape.tables <= self.training.frozen
            )
            expected = next(iter(self._next_steps(store))) if learns else None
            memo = store.look_up(self._bags, self.layout.replies, vectors, expected)
            if learns:
                self._memos[store] = memo

    def _next_steps(self, store: Store) -> dict[Step, frozenset[int]]:
        return self._table_store.progress.next_steps(
            store, self.training.frozen, self.training.gradient_scale
        )

    def _new_vectors(self, output: Tensor) -> Vectors:
        return Vectors(self._context.transport.buffer(self.layout.host.arena_size, output.dtype), output)

    def _send_forward(self, vectors: Vectors, message: Message) -> _UnderWay:
        return self._send(vectors, message, self._context.codecs.forward, PhaseName.FORWARD_EXCHANGE)

    def _send_back(self, gradients: Vectors, message: Message) -> _UnderWay:
        """`message` is the one that carried the vectors."""
        codec = self._context.codecs.backward
        return self._send(gradients, message.reversed(), codec, PhaseName.BACKWARD_EXCHANGE)

    def _send(
        self, vectors: Vectors, message: Message, codec: Codec | None, exchange: PhaseName
    ) -> _UnderWay:
        context = self._context
        if not context.routing.collectives.lookups:
            return _UnderWay(vectors, None, exchange)
        with phase(exchange):
            return _UnderWay(vectors, context.transport.start(vectors.arena, message, codec), exchange)

    def _clipped(self, gradient: Tensor) -> Tensor:
        """As in fbgemm, it is each value of the output's gradient that is clipped, once it is scaled."""
        if (limits := self._context.gradient_limits) is None:
            return gradient
        limits = (limits / self.training.gradient_scale).astype(np.float32)
        dims = self._context.vector_layouts.dims
        if limits.min() == limits.max():
            return gradient.clamp(-float(limits[0]), float(limits[0]))
        sizes = dims if self.received.asked.shaped.side_by_side else dims * self.layout.host.heights
        bounds = Runs(sizes, gradient.device).repeat(limits)
        return (
            gradient.view(-1, max(len(bounds), 1)).clamp(-bounds, bounds).view(-1)
            if len(gradient)
            else gradient
        )

    def _reciprocal_lengths(self) -> Tensor:
        """Holders only ever sum. The reader, which knows a bag's whole length, divides for a mean."""
        routed = self.received.routed
        lengths = routed.batch.lengths
        with phase(PhaseName.ASSEMBLY):
            if self._context.drops_bad_ids:
                layers = torch.arange(self.received.asked.shaped.lanes.layers, device=lengths.device)
                edges = layers.unsqueeze(1) * len(routed.batch.ids) + routed.offsets
                lengths = offsets_of(routed.part != BAD_ID)[edges].diff().flatten()
            return lengths.float().clamp(min=1).reciprocal_()
