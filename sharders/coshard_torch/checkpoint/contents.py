"""What a checkpoint holds, by our keys. Reading it needs neither TorchRec nor a process group."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from coshard.errors import InputError
from coshard.files.document import parse_document
from coshard.files.schema import validate
from coshard_torch.checkpoint.archives import Archive
from coshard_torch.checkpoint.chain import parent_of
from coshard_torch.checkpoint.guessing import guess_tables, our_key
from coshard_torch.checkpoint.integrity import checked_metadata
from coshard_torch.checkpoint.keys import MODEL, change_keys, parse_change_key
from coshard_torch.checkpoint.manifest import MANIFEST, MANIFEST_KEY, Manifest, TableRecord
from coshard_torch.checkpoint.saved_tensor import Chunk, SavedTensor


class Contents:
    """`own_key` maps our keys to the checkpoint's. A plain folder has no `manifest`.

    The tensors that an incremental checkpoint inherits are its parent's, with its own changes after them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata = checked_metadata(path)
        self._described: dict[str, Any] = metadata.state_dict_metadata
        self._places = {(index.fqn, index.offset): each for index, each in metadata.storage_data.items()}
        self._tensors: dict[str, SavedTensor] = {}
        is_nested = MANIFEST_KEY in self._described or any(key.startswith(MODEL) for key in self._described)
        self.own_key = {our_key(key, is_nested): key for key in self._described}
        self.manifest = self._manifest()
        if self.manifest and self.manifest.parent:
            self._inherit(Contents(parent_of(path, self.manifest.parent)), self.manifest.inherited)
        self.tables: dict[str, TableRecord]
        if self.manifest and self.manifest.tables is not None:
            self.tables = self.manifest.tables
        else:
            shapes = {key: self.shape(key) for key in self.own_key if key.startswith(MODEL)}
            self.tables = guess_tables(shapes, self.manifest)

    def tensor(self, key: str) -> SavedTensor:
        own = self.own_key[key]
        if own not in self._tensors:
            described = self._described[own]
            chunks = [
                Chunk(_box(chunk), self._archive(own, chunk.offsets))
                for chunk in described.chunks
                if all(chunk.sizes)
            ]
            self._tensors[own] = SavedTensor(tuple(described.size), described.properties.dtype, chunks)
        return self._tensors[own]

    def add_tensor(self, key: str, tensor: SavedTensor) -> None:
        self._tensors[key] = tensor
        self.own_key[key] = key

    def shape(self, key: str) -> tuple[int, ...] | None:
        """None for a value that is no tensor."""
        own = self.own_key[key]
        return (
            self.tensor(key).shape if own in self._tensors or hasattr(self._described[own], "size") else None
        )

    def read(self, key: str) -> Any:
        """A whole value of any kind."""
        if self.shape(key) is None:
            return self._archive(self.own_key[key], None).load()
        return self.tensor(key).whole()

    def read_bytes(self, key: str) -> bytes:
        return bytes(self.read(key).numpy())

    def refusal(self, fault: str) -> InputError:
        return InputError(f"{self.path}: {fault}. Nothing was changed")

    def _manifest(self) -> Manifest | None:
        if (self.path / MANIFEST).exists():
            return Manifest.read(self.path)
        if MANIFEST_KEY not in self.own_key:
            return None
        text = self.read_bytes(MANIFEST_KEY).decode()
        return validate(Manifest, parse_document(text, str(self.path / MANIFEST)))

    def _inherit(self, parent: Contents, keys: list[str]) -> None:
        changes: dict[str, list[Chunk]] = defaultdict(list)
        for key, box in filter(None, map(parse_change_key, self._described)):
            ids, values = change_keys(key, box)
            (count,) = self._described[ids].size
            corner = torch.Size([0] * len(box))
            changes[key].append(
                Chunk(box, self._archive(values, corner), self._archive(ids, corner[:1]), count)
            )
        for key in keys:
            before = parent.tensor(key)
            self.add_tensor(key, replace(before, chunks=[*before.chunks, *changes[key]]))

    def _archive(self, key: str, corner: torch.Size | None) -> Archive:
        return Archive(self.path, key, self._places[key, corner])


def _box(chunk: Any) -> tuple[range, ...]:
    return tuple(range(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
