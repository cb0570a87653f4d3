"""Serves a stack's replies by way of one matrix of its vectors, for code that cannot write them in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from coshard.schedule.stores import Stack
from coshard.schedule.vector_layout import Assembly
from coshard_torch.primitives.data import Bags, DeviceAssembly, Records, Vectors

Mover = Callable[[Tensor, Tensor, DeviceAssembly], None]


class Staging(NamedTuple):
    """Row `i` of the matrix is the vector `vectors[i]`.

    `pieces` are its places in the arena and the output.
    """

    stack: Stack
    vectors: range
    pieces: tuple[DeviceAssembly, DeviceAssembly]

    @classmethod
    def of(cls, replies: Records, stack: Stack) -> Staging:
        def make() -> Staging:
            own = replies.host[stack.replies.start : stack.replies.stop]
            first = int(own["first_vector"][0])
            width = np.full(len(own), stack.width)
            source = (own["first_vector"] - first) * width
            in_arena, in_output = (
                DeviceAssembly.of(
                    Assembly.of_sums(
                        own["at"][m], own["stride"][m], width[m], own["vectors"][m], 1, source[m]
                    ),
                    replies.device,
                )
                for m in (own["in_output"] == 0, own["in_output"] == 1)
            )
            return cls(stack, range(first, first + int(own["vectors"].sum())), (in_arena, in_output))

        return replies.derived(stack, make)

    def bags(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor | None]:
        """The stack's rows, offsets and weights, each counted from the stack's own first."""
        first, stop = bags.id_edges[[self.stack.replies.start, self.stack.replies.stop]].tolist()
        rows = bags.rows[first:stop]
        offsets = bags.offsets[self.vectors.start : self.vectors.stop + 1]
        return (
            rows - self.stack.rows.start if self.stack.rows.start else rows,
            offsets - first if first else offsets,
            None if bags.weights is None else bags.weights[first:stop],
        )

    def place(self, sums: Tensor, vectors: Vectors, assemble: Mover) -> None:
        for buffer, pieces in zip(vectors, self.pieces, strict=True):
            if len(pieces.pieces):
                assemble(sums.view(-1), buffer, pieces)

    def collect(self, gradients: Vectors, scatter: Mover) -> Tensor:
        matrix = gradients.arena.new_empty(len(self.vectors), self.stack.width)
        for buffer, pieces in zip(gradients, self.pieces, strict=True):
            if len(pieces.pieces):
                scatter(matrix.view(-1), buffer, pieces)
        return matrix
