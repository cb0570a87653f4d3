"""Serves replies by way of one matrix of their vectors, for code that cannot write them in place."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from coshard.schedule.batch_matrix import BatchMatrix
from coshard.schedule.stores import Stack
from coshard.schedule.vector_layout import Assembly
from coshard_torch.primitives.assembly import MovesPieces
from coshard_torch.primitives.data import Bags, DeviceAssembly, Records, Vectors


class Places(NamedTuple):
    """Where a matrix's vectors belong in the arena, and in the output."""

    pieces: tuple[DeviceAssembly, ...]

    @classmethod
    def of(cls, assemblies: tuple[Assembly, Assembly], device: torch.device) -> Places:
        return cls(tuple(DeviceAssembly.of(each, device) for each in assemblies))

    def place(self, matrix: Tensor, vectors: Vectors, assemble: MovesPieces) -> None:
        for buffer, pieces in zip(vectors, self.pieces, strict=True):
            if len(pieces.pieces):
                assemble(matrix.view(-1), buffer, pieces)

    def collect(self, matrix: Tensor, gradients: Vectors, scatter: MovesPieces, scale: float = 1.0) -> None:
        scales = None if scale == 1 else matrix.new_full((len(matrix),), scale)
        for buffer, pieces in zip(gradients, self.pieces, strict=True):
            if len(pieces.pieces):
                scatter(matrix.view(-1), buffer, pieces, None, scales)


class Staging(NamedTuple):
    """For one stack. Row `i` of the matrix is the vector `vectors[i]`."""

    stack: Stack
    vectors: range
    places: Places

    @classmethod
    def of(cls, replies: Records, stack: Stack) -> Staging:
        def make() -> Staging:
            matrix = BatchMatrix.of([stack], [1], replies.host)
            return cls(stack, matrix.vectors[0], Places.of(matrix.assemblies, replies.device))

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

    def place(self, sums: Tensor, vectors: Vectors, assemble: MovesPieces) -> None:
        self.places.place(sums, vectors, assemble)

    def collect(self, gradients: Vectors, scatter: MovesPieces) -> Tensor:
        matrix = gradients.arena.new_empty(len(self.vectors), self.stack.width)
        self.places.collect(matrix, gradients, scatter)
        return matrix
