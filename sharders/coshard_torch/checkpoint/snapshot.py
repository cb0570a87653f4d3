"""A save's values as they are at one moment, in host memory."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from coshard.errors import CoshardError
from coshard.files.quantities import format_bytes
from coshard_torch.checkpoint.writing import Save
from coshard_torch.comm.agreement import together
from coshard_torch.comm.devices import available_host_memory
from coshard_torch.comm.group import Group
from coshard_torch.state.batches import MarkedRows, RowBatch
from coshard_torch.state.memory import HOST, empty_on_host, on_host
from coshard_torch.state.spread import Spread

# The rest is left to the job's loaders, and to the pages on their way to the disk.
_MOST_SHARE_OF_FREE = 0.8
_ALIGNMENT = 64
# Memory that is new takes several times as long to fill, so a model's buffer serves all of its saves.
_buffers: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def take_snapshot(save: Save, model: nn.Module, group: Group) -> Save:
    """The same save, with no view of the model left in it. All ranks call it, and all raise if one cannot."""
    tensors = {key: each.first_copies(group.rank) for key, each in save.tensors.items()}
    tensors |= {key: replace(tensors[key], local={}) for key in save.marked}
    size = sum(_padded(values) for each in tensors.values() for values in each.local.values())
    held = len(_buffers[model]) if model in _buffers else 0
    marked_size = sum(each.nbytes for each in save.marked.values() if isinstance(each, MarkedRows))
    _require_room(max(size - held, 0) + marked_size, group)

    def copy() -> Save:
        try:
            if model not in _buffers or size > held:
                _buffers.pop(model, None)
                _buffers[model] = empty_on_host([size], torch.uint8)
            marked = {key: list(map(_on_host, batches)) for key, batches in save.marked.items()}
        except MemoryError:
            raise CoshardError(f"there is no room for a snapshot of {format_bytes(size)}") from None
        return replace(save, tensors=_copied_into(_buffers[model], tensors), marked=marked)

    return together(group, copy)


def _require_room(size: int, group: Group) -> None:
    reports = group.all_gather_data([socket.gethostname(), size, available_host_memory()])
    needed = Counter[str]()
    for host, own_size, _ in reports:
        needed[host] += own_size
    for host, _, available in reports:
        if needed[host] > _MOST_SHARE_OF_FREE * available:
            raise CoshardError(
                f"a snapshot needs {format_bytes(needed[host])} on the host {host}, which has "
                f"{format_bytes(available)} free"
            )


def _copied_into(buffer: Tensor, tensors: Mapping[str, Spread]) -> dict[str, Spread]:
    copies = {}
    for key, tensor in tensors.items():
        local = {}
        for index, values in tensor.local.items():
            if values.is_quantized:
                local[index] = values.to(HOST, copy=True)
            else:
                local[index] = buffer[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)
            buffer = buffer[_padded(values) :]
        copies[key] = replace(tensor, device=HOST, local=local)
    return copies


def _on_host(batch: RowBatch) -> RowBatch:
    return batch._replace(values=on_host(batch.values))


def _padded(values: Tensor) -> int:
    return values.nbytes + -values.nbytes % _ALIGNMENT
