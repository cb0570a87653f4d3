"""Plain tensors on a mesh: shard, reshard, reshape and gather. It needs neither torchrec nor fbgemm.

    mesh = Mesh([[0, 1], [2, 3]])
    placed = shard(torch.arange(8.0).view(4, 2), mesh, [Shard(0), Shard(1)])
    flat = placed.reshape([-1])  # dim 0 is now co-sharded
    assert torch.equal(flat.gather(), torch.arange(8.0))

Every rank of the group makes each call, in the mesh or not. No gradient flows through them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from coshard.errors import InputError
from coshard.placement.mesh import Mesh, Partial, Placement, Replicate, Shard
from coshard.placement.ranges import count
from coshard.placement.reshape import leading_dims, reshape_placements, resolve_shape
from coshard.placement.rule import local_ranges
from coshard.schedule.transfers import BATCH_BYTES, tensor_blocks
from coshard_torch.comm.group import Group
from coshard_torch.comm.job import world
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread
from coshard_torch.transport.choice import transport_for

__all__ = ["PlacedTensor", "shard"]


@dataclass(frozen=True, eq=False)
class PlacedTensor:
    """`local` is this rank's part of a tensor of `shape`, and is empty if it has none."""

    local: Tensor
    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]
    group: Group

    def __post_init__(self) -> None:
        expected = _local_shape(self.shape, self.mesh, self.placements, self.group)
        if tuple(self.local.shape) != expected and (self.local.numel() or all(expected)):
            raise InputError(f"rank {self.group.rank} must hold {expected}, not {tuple(self.local.shape)}")

    def reshard(
        self, mesh: Mesh, placements: Sequence[Placement], chunk_bytes: int = BATCH_BYTES
    ) -> PlacedTensor:
        """Along a new `Partial` axis, the first rank gets the values and the others zeros."""
        if (mesh, tuple(placements)) == (self.mesh, self.placements):
            return self
        return _filled(
            self._spread(terms=True), self.local, self.shape, mesh, placements, self.group, chunk_bytes
        )

    def reshape(self, new_shape: Sequence[int]) -> PlacedTensor:
        """Reshapes to the placements of `coshard.reshape_placements`, moving values where it must."""
        new_shape = resolve_shape(self.shape, new_shape)
        after = reshape_placements(self.shape, self.mesh, self.placements, new_shape)
        # With the same axes on the matching old dims, each rank's values are already the right ones.
        old_dim = leading_dims(self.shape, new_shape)
        before = [
            Shard(old_dim[p.dim], p.co_shard_order, p.split_factor) if isinstance(p, Shard) else p
            for p in after
        ]
        local = self.reshard(self.mesh, before).local.reshape(
            _local_shape(new_shape, self.mesh, after, self.group)
        )
        return PlacedTensor(local, new_shape, self.mesh, tuple(after), self.group)

    def gather(self) -> Tensor:
        """The whole tensor, on every rank of the group."""
        return self.reshard(Mesh(range(self.group.size)), [Replicate()]).local

    def _spread(self, terms: bool) -> Spread:
        blocks = tensor_blocks(self.shape, self.mesh, self.placements, terms)
        local = {index: self.local for index, block in enumerate(blocks) if self.group.rank in block.holders}
        has_terms = terms and Partial() in self.placements
        return Spread(self.shape, self.local.dtype, self.local.device, blocks, local, terms=has_terms)


def shard(
    tensor: Tensor, mesh: Mesh, placements: Sequence[Placement], group: Group | None = None
) -> PlacedTensor:
    """This rank's part of a tensor that every rank has. Nothing is sent."""
    group = group or world()
    source = Spread.whole(tensor, range(group.size))
    return _filled(source, tensor, tuple(tensor.shape), mesh, placements, group, BATCH_BYTES)


def _filled(
    source: Spread,
    like: Tensor,
    shape: tuple[int, ...],
    mesh: Mesh,
    placements: Sequence[Placement],
    group: Group,
    chunk_bytes: int,
) -> PlacedTensor:
    local = like.new_zeros(_local_shape(shape, mesh, placements, group))
    placed = PlacedTensor(local, shape, mesh, tuple(placements), group)
    Mover(transport_for(group), chunk_bytes).move([(source, placed._spread(terms=False))])
    return placed


def _local_shape(
    shape: Sequence[int], mesh: Mesh, placements: Sequence[Placement], group: Group
) -> tuple[int, ...]:
    held = local_ranges(shape, mesh, placements, group.rank)
    if not shape:
        raise InputError("a scalar has no dim to place; give it the shape (1,)")
    if max(mesh.ranks) >= group.size:
        raise InputError(f"the mesh has rank {max(mesh.ranks)}, and the group only {group.size} ranks")
    return tuple(map(count, held))
