"""A store that an accelerator's rank keeps in host memory, and works on with its CPU. It has no cache."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import starts_of
from coshard.schedule.stores import StoreShape
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Bags, Records, Vectors, allocate, upload
from coshard_torch.primitives.staging import Staging
from coshard_torch.tables.flat import FlatStore
from coshard_torch.tables.id_maps import DynamicTable
from coshard_torch.tables.optimizer import Step

_CPU = torch.device("cpu")


class HostStore(FlatStore):
    """Its vectors lie end to end in one buffer on the host, which crosses to the device in one copy.

    The host waits for the device twice in a step: for the ids, and for their gradients. Raw ids cross
    once more, to be resolved.
    """

    def __init__(
        self, shape: StoreShape, on_host: Backend, on_device: Backend, dynamic: Mapping[int, DynamicTable]
    ) -> None:
        super().__init__(shape, on_host, _CPU, dynamic)
        self._on_device = on_device

    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, expected: Step | None) -> Bags | None:  # type: ignore[override]
        if not self.shape.stacks:
            return None
        on_host = _to_host(bags)
        packed, sizes = self._packed(replies)
        sums = allocate(sum(sizes), torch.float32, _CPU)
        super().look_up(on_host, packed, Vectors(sums, sums[:0]), expected)
        for stack, part in zip(
            self.shape.stacks, upload(sums.numpy(), replies.device).split(sizes), strict=True
        ):
            Staging.of(replies, stack).place(part, vectors, self._on_device.assemble)
        return on_host

    def update(self, bags: Bags, replies: Records, gradients: Vectors, step: Step, memo: object) -> None:
        on_host = memo if isinstance(memo, Bags) else _to_host(bags)
        super().update(on_host, self._packed(replies)[0], self._collect(replies, gradients), step, None)

    def sum_gradients(self, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor) -> None:
        on_host = torch.zeros_like(sums, device=_CPU)
        super().sum_gradients(
            _to_host(bags), self._packed(replies)[0], self._collect(replies, gradients), on_host
        )
        sums += upload(on_host.numpy(), sums.device)

    def apply(self, sums: Tensor, reads: Tensor, step: Step) -> None:
        super().apply(sums.cpu(), reads.cpu(), step)

    def _packed(self, replies: Records) -> tuple[Records, list[int]]:
        """The replies with their places in the host's buffer, and how much of it each stack takes."""
        packed = replies.host.copy()
        span = self.shape.replies
        own = packed[span.start : span.stop]
        own["stride"] = self.shape.tiles["width"][own["tile"]]
        own["in_output"] = 0
        sizes = own["vectors"] * own["stride"]
        own["at"] = starts_of(sizes)
        return Records(packed, _CPU), [
            int(np.sum(sizes[own["stride"] == s.width])) for s in self.shape.stacks
        ]

    def _collect(self, replies: Records, gradients: Vectors) -> Vectors:
        parts = [
            Staging.of(replies, s).collect(gradients, self._on_device.scatter) for s in self.shape.stacks
        ]
        on_host = torch.cat([gradients.arena[:0], *(part.flatten() for part in parts)]).cpu()
        return Vectors(on_host, on_host[:0])


def _to_host(bags: Bags) -> Bags:
    rows, offsets = torch.cat([bags.rows, bags.offsets]).cpu().split([len(bags.rows), len(bags.offsets)])
    return Bags(rows, offsets, None if bags.weights is None else bags.weights.cpu(), bags.id_edges)
