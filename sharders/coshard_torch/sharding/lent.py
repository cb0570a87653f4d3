"""Values that a script has been given, and may write by any means for as long as it holds them.

torch counts no write that goes through `.data` or NumPy, so writes are found by comparing every bit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from coshard_torch.resharding.stored import Stored


class Lent:
    """What `stored` held when it was last remembered is kept on the host, where no plan needs the room."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._handles: list[weakref.ref[object]] = []
        self.remember()

    def hand_out(self) -> Stored:
        """The same memory, under storages of its own that live as long as any tensor or array uses them."""
        aliases = {}
        for index, tensor in self.stored.local.items():
            aliases[index], owner = _alias(tensor)
            self._handles.append(weakref.ref(owner))
        return replace(self.stored, local=aliases)

    def is_held(self) -> bool:
        self._handles = [handle for handle in self._handles if handle() is not None]
        return bool(self._handles)

    def remember(self) -> None:
        copies = {index: tensor.to("cpu", copy=True) for index, tensor in self.stored.local.items()}
        self._before = replace(self.stored, local=copies)

    def was_written(self) -> bool:
        return not all(
            torch.equal(_bits(tensor), _bits(self._before.local[index]))
            for index, tensor in self.stored.local.items()
        )

    def refresh_unwritten(self, read_into: Callable[[Stored], None]) -> None:
        """Keeps each value that was written, and takes every other from what `read_into` gives."""
        before = self._before.local
        is_unwritten = {
            index: _bits(each) == _bits(before[index]) for index, each in self.stored.local.items()
        }
        read_into(self._before)
        for index, tensor in self.stored.local.items():
            tensor.copy_(torch.where(is_unwritten[index], before[index], tensor.cpu()))
        self.remember()


def _alias(tensor: Tensor) -> tuple[Tensor, object]:
    """The alias, and the object that goes when nothing uses its memory."""
    if type(tensor) is not Tensor:
        # A wrapper has no memory of its own.
        alias = tensor.detach()
        return alias, alias
    first = int(tensor.storage_offset()) * tensor.itemsize
    storage = tensor.untyped_storage()[first : first + tensor.nbytes]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()), storage


def _bits(tensor: Tensor) -> Tensor:
    """Unlike values, they equal themselves where there is a NaN."""
    return tensor.cpu().view(torch.int32 if tensor.itemsize == 4 else torch.int16)
