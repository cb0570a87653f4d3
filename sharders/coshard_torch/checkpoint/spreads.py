"""Any tensor of a state dict as a `Spread`, whether it is whole, a `ShardedTensor` or a `DTensor`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor

from coshard.errors import InputError
from coshard.schedule.transfers import Block
from coshard_torch.comm.agreement import gather_differences, together
from coshard_torch.comm.group import Group
from coshard_torch.state.memory import HOST
from coshard_torch.state.spread import Spread
from coshard_torch.upstream.torch import ShardedTensor, shape_and_type

Corner = tuple[int, ...]


def spreads_of(values: Mapping[str, Any], group: Group) -> dict[str, Spread]:
    """Of the tensors that any rank has, in one order on all of them. All ranks call it.

    A box that several ranks have is `local` on each, and names only the first as its holder.
    """
    tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
    boxes = together(group, lambda: {key: _local_boxes(key, value) for key, value in tensors.items()})
    own = {key: _described(value, boxes[key]) for key, value in tensors.items()}
    described = dict(own)
    blocks: dict[str, dict[Corner, Block]] = {}
    for rank, of_rank in enumerate(gather_differences(group, own)):
        for key, each in of_rank.items():
            described.setdefault(key, each)
            known = blocks.setdefault(key, {})
            for corner, sizes in each["boxes"]:
                known.setdefault(tuple(corner), Block.box(corner, sizes, rank))
    found = {key: value for key, value in values.items() if isinstance(value, Spread)}
    for key, by_corner in blocks.items():
        mine = boxes.get(key, {})
        found[key] = Spread(
            shape=tuple(described[key]["shape"]),
            dtype=getattr(torch, described[key]["dtype"]),
            device=HOST,
            blocks=list(by_corner.values()),
            local={index: mine[corner] for index, corner in enumerate(by_corner) if corner in mine},
        )
    return dict(sorted(found.items(), key=lambda item: item[0]))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _described(value: Tensor, boxes: Mapping[Corner, Tensor]) -> dict[str, Any]:
    shape, dtype = shape_and_type(value)
    listed = [[list(corner), list(tensor.shape)] for corner, tensor in boxes.items()]
    return {"shape": list(shape), "dtype": type_name(dtype), "boxes": listed}


def _local_boxes(key: str, value: Tensor) -> dict[Corner, Tensor]:
    if isinstance(value, ShardedTensor):
        boxes = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in value.local_shards()}
    elif isinstance(value, DTensor):
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: value})
        items: list[Any] = planner.create_local_plan().items
        boxes = {tuple(item.index.offset): planner.lookup_object(item.index) for item in items}
    else:
        boxes = {(0,) * value.ndim: value}
    if any(tensor.is_meta for tensor in boxes.values()):
        raise InputError(f"{key} is on the meta device, so it has no values; give the model a real device")
    if any(tensor.layout != torch.strided for tensor in boxes.values()):
        raise InputError(
            f"{key} is a sparse tensor, which cannot be saved; keep it dense, or out of the state dict"
        )
    return {corner: tensor.detach() for corner, tensor in boxes.items() if tensor.numel()}
