"""The rows of a saved table that a server needs."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.id_maps import dynamic_keys

# Quantising makes a few copies of each.
SLAB_BYTES = 8 * 1024**2


class HeldRows:
    """All of a fixed table's. Of a dynamic one, those that have an id, and then zeros for all other ids."""

    def __init__(self, saved: Contents, key: str) -> None:
        self._saved = saved
        self._key = key
        self._map = dynamic_keys(key, saved.own_key)
        self.ids_key = self._map.get("ids")

    @cached_property
    def count(self) -> int:
        if not self.ids_key:
            return self._saved.tensor(self._key).shape[0]
        return 1 + sum(map(len, self.ids()))

    def ids(self) -> Iterator[Tensor]:
        return self._held(self._map["ids"])

    def weights(self) -> Iterator[Tensor]:
        weights = self._saved.tensor(self._key)
        if not self.ids_key:
            yield from (slab for _, slab in weights.in_slabs(SLAB_BYTES))
            return
        yield from self._held(self._key)
        yield torch.zeros(1, weights.shape[1], dtype=weights.dtype, device="cpu")

    def _held(self, key: str) -> Iterator[Tensor]:
        expired = int(self._saved.read(self._map["clock"])[1])
        for first, slab in self._saved.tensor(key).in_slabs(SLAB_BYTES):
            stamps = self._saved.tensor(self._map["stamps"]).read((range(first, first + len(slab)),))
            if len(held := slab[stamps > expired]):
                yield held
