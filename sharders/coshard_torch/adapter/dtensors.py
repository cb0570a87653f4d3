"""A table's shards as TorchRec gives them under `output_dtensor=True`: a `DTensor` around the local ones."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from coshard.errors import InputError
from coshard_torch.comm.group import Group
from coshard_torch.state.sharded_tensors import is_viewable, shard_metadata
from coshard_torch.state.spread import Spread
from coshard_torch.upstream.torch import Shard, ShardedTensor, make_sharded_tensor, shape_and_type
from coshard_torch.upstream.torchrec import LocalShardsWrapper


def as_dtensor(value: Any, device_mesh: Any) -> Any:
    """The wrapper has each shard's place, which is what checkpoints read. The placement says nothing."""
    if not isinstance(value, ShardedTensor):
        return value
    shards = value.local_shards()
    size = torch.Size(shape_and_type(value)[0])
    local = LocalShardsWrapper(
        [each.tensor for each in shards], [each.metadata.shard_offsets for each in shards]
    )
    return DTensor.from_local(
        local, device_mesh, [Replicate()], run_check=False, shape=size, stride=(*size[1:], 1)
    )


def from_dtensor(value: Any, like: Spread, group: Group) -> Any:
    """Anything else is returned as it is.

    Such a tensor knows only its own rank's shards, so they must be ours.
    """
    if not isinstance(value, DTensor):
        return value
    local: Any = value.to_local()
    if not isinstance(local, LocalShardsWrapper):
        return value.full_tensor()
    pairs = zip(local.local_offsets(), local.local_shards(), strict=False)
    given = {(*offsets, *tensor.shape): tensor for offsets, tensor in pairs}
    everywhere = shard_metadata(like, group) if is_viewable(like) else []
    rank = group.to_world_rank(group.rank)
    described: list[Any] = everywhere
    mine = {(*m.shard_offsets, *m.shard_sizes): m for m in described if m.placement.rank() == rank}
    if not everywhere or given.keys() != mine.keys():
        raise InputError("this DTensor's shards are those of another plan; move it through a checkpoint")
    shards = [
        Shard(given[box].to(metadata.placement.device(), like.dtype), metadata)
        for box, metadata in mine.items()
    ]
    return make_sharded_tensor(shards, everywhere, value.shape, like.dtype, group.process_group)
