"""The gradients of backward passes, as a holder keeps them until the optimizer's step.

They stay as they arrived, with one for each vector that was asked for. Those of several passes are merged
reply by reply, which gives just what one large batch would have brought:

    first pass    │ a0 a1 │ b0 │
                                    ─▶    │ a0 a1 a2 │ b0 b1 b2 │
    second pass   │ a2 │ b1 b2 │
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints, Mask, edges_of, starts_of
from coshard.schedule.records import RecordArray
from coshard.schedule.vector_layout import Assembly
from coshard_torch.primitives.data import Bags, Records, Vectors, allocate
from coshard_torch.primitives.indexing import Runs, offsets_of
from coshard_torch.primitives.staging import Places
from coshard_torch.step.context import StepContext
from coshard_torch.step.freezing import tables_of_replies


@dataclass(eq=False)
class KeptGradients:
    """Only those of `tables` count, each times `scale`. The `replies` lie end to end in `values`.

    A dynamic table's ids are still raw in `bags`, since a gradient goes to the row that its id has at the
    update.
    """

    context: StepContext
    tables: frozenset[int]
    bags: Bags
    replies: Records
    values: Tensor
    scale: float

    @classmethod
    def copy_of(
        cls,
        context: StepContext,
        tables: frozenset[int],
        requests: tuple[Bags, Records],
        gradients: Vectors,
        scale: float,
    ) -> KeptGradients:
        """The arena also has what was sent to others, and the output's gradient is the script's to change."""
        bags, replies = requests

        def packing() -> tuple[Records, Places]:
            packed = _end_to_end(context, replies.host, replies.host["vectors"])
            return packed, _places(replies.host, packed.host["at"], packed.host["stride"], context.device)

        packed, places = replies.derived(cls, packing)
        values = _room_for(packed)
        places.collect(values, gradients, context.backend.scatter)
        return cls(context, tables, bags, packed, values, scale)

    @classmethod
    def merged(cls, passes: Sequence[KeptGradients]) -> KeptGradients:
        last = passes[-1]
        context = last.context
        counts = np.array([each.counted_replies() for each in passes])
        old = np.array([each.replies.host for each in passes])
        vectors = old["vectors"] * counts
        replies = _end_to_end(context, last.replies.host, vectors.sum(axis=0))
        widths = replies.host["stride"]
        values = _room_for(replies)
        earlier = vectors.cumsum(axis=0) - vectors
        old["vectors"] = vectors
        for each, own, before in zip(passes, old, earlier, strict=True):
            places = _places(own, replies.host["at"] + before * widths, widths, context.device)
            source = each.values if each.scale == last.scale else each.values * (each.scale / last.scale)
            places.collect(values, Vectors(source, source[:0]), context.backend.scatter)
        tables = frozenset[int]().union(*(each.tables for each in passes))
        return cls(context, tables, _merged_bags(passes, counts, old), replies, values, last.scale)

    @property
    def gradients(self) -> Vectors:
        return Vectors(self.values, self.values[:0])

    def counted_replies(self) -> Mask:
        return np.isin(tables_of_replies(self.context.routing), list(self.tables))

    def multiply(self, factors: Sequence[float]) -> None:
        """Each table's gradients by its own factor."""
        tables = tables_of_replies(self.context.routing)
        edges = edges_of(self.replies.host["vectors"] * self.replies.host["stride"])
        for table, start, stop in zip(tables, edges, edges[1:], strict=False):
            self.values[start:stop].mul_(factors[table])

    def record_stream(self, stream: torch.Stream) -> None:
        for each in (*self.bags, self.values):
            if isinstance(each, Tensor):
                each.record_stream(stream)


def _end_to_end(context: StepContext, replies: RecordArray, vectors: Ints) -> Records:
    tiles = np.concatenate([store.tiles for store in context.routing.stores])
    packed = replies.copy()
    packed["vectors"] = vectors
    packed["first_vector"] = starts_of(vectors)
    packed["in_output"] = 0
    packed["stride"] = tiles["width"].repeat(tiles["replies"])
    packed["at"] = starts_of(vectors * packed["stride"])
    return Records(packed, context.device)


def _room_for(replies: Records) -> Tensor:
    return allocate(int(replies.host["vectors"] @ replies.host["stride"]), torch.float32, replies.device)


def _places(replies: RecordArray, targets: Ints, widths: Ints, device: torch.device) -> Places:
    def assembly(in_output: int) -> Assembly:
        chosen = (replies["in_output"] == in_output) & (replies["vectors"] > 0)
        own = replies[chosen]
        return Assembly.of_sums(own["at"], own["stride"], widths[chosen], own["vectors"], 1, targets[chosen])

    return Places.of((assembly(0), assembly(1)), device)


def _merged_bags(passes: Sequence[KeptGradients], counts: Mask, replies: RecordArray) -> Bags:
    """`counts` and `replies` are `[pass, reply]`."""
    device = passes[0].context.device
    bags = [each.bags for each in passes]
    id_edges = np.array([each.id_edges for each in bags])
    id_counts = np.diff(id_edges) * counts
    ids = _reply_by_reply(id_counts, id_edges[:, :-1], [len(each.rows) for each in bags], device)
    lengths = [each.offsets.diff() for each in bags]
    vectors = _reply_by_reply(replies["vectors"], replies["first_vector"], list(map(len, lengths)), device)
    weights = [each.weights for each in bags if each.weights is not None]
    return Bags(
        rows=torch.cat([each.rows for each in bags]).index_select(0, ids),
        offsets=offsets_of(torch.cat(lengths).index_select(0, vectors)),
        weights=torch.cat(weights).index_select(0, ids) if weights else None,
        id_edges=edges_of(id_counts.sum(axis=0)),
    )


def _reply_by_reply(counts: Ints, firsts: Ints, totals: Sequence[int], device: torch.device) -> Tensor:
    """Positions among all passes' items, if those lie end to end."""
    starts = firsts + starts_of(np.array(totals))[:, None]
    return Runs(counts.T.flatten(), device).positions(starts.T.flatten())
