"""Looks ids up in an export. It needs neither TorchRec nor a process group."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coshard.arrays import Ints
from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard.files.text import StrPath, read_text
from coshard_torch.serving.files import FORMAT, INDEX, VERSION, map_safetensors
from coshard_torch.serving.rows import in_fp32


class Export:
    """`index` is the export's index. Tables are mapped into memory, and only the rows asked for are read."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.index = index
        self._tables = {key: _Table(folder, index, key) for key in index["tables"]}

    def look_up(self, table: str, ids: Any) -> Tensor:
        """A vector in fp32 for each id that the model would be fed. `table` is a name, or a key of the index.

        An id that a dynamic table does not hold gives zeros, as in training.
        """
        keys = [key for key, each in self.index["tables"].items() if table in (key, each["name"])]
        if len(keys) != 1:
            names = [each["name"] for each in self.index["tables"].values()]
            remedy = f"give one of the keys {', '.join(keys)}" if keys else suggest(table, names)
            raise InputError(f"the export has {len(keys) or 'no'} tables called {table!r}; {remedy}")
        asked = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        if asked.size and asked.dtype.kind not in "iu":
            raise InputError(f"ids must be int64, not {asked.dtype}; coshard.id_rows turns text into ids")
        if asked.size and asked.max() >= 2**63:
            raise InputError(
                f"id {asked.max()} is no int64; coshard.id_rows gives the id that a log's cell has"
            )
        vectors = self._tables[keys[0]].look_up(asked.astype(np.int64).ravel())
        return vectors.view(*asked.shape, vectors.shape[1])


def load_export(directory: StrPath) -> Export:
    """Opens what `python -m coshard_torch.export` wrote."""
    folder = Path(directory)
    text = read_text(folder / INDEX)
    try:
        index = json.loads(text)
        if index["format"] == FORMAT and index["version"] <= VERSION:
            return Export(folder, index)
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise InputError(f"{folder}: the export is damaged ({error!r}); export it again") from None
    raise InputError(f"{folder}: this is no export, or one of a newer release; upgrade Coshard")


class _Table:
    def __init__(self, folder: Path, index: dict[str, Any], key: str) -> None:
        self._described = index["tables"][key]
        tensors = map_safetensors(folder / index["weight_map"][key])
        self._rows = tensors[key]
        held_key = self._described.get("held_ids")
        self._held: NDArray[Any] | None = tensors[held_key] if held_key else None

    def look_up(self, ids: Ints) -> Tensor:
        rows = self._checked(ids) if self._held is None else self._rows_of(self._held, ids)
        return in_fp32(torch.from_numpy(np.array(self._rows[rows])), self._described["dtype"])

    @cached_property
    def _by_id(self) -> Ints:
        assert self._held is not None
        return np.argsort(self._held)

    def _rows_of(self, held: Ints, ids: Ints) -> Ints:
        """The last row has no id, and is zeros."""
        if not len(held):
            return np.zeros_like(ids)
        nearest = self._by_id[held.searchsorted(ids, sorter=self._by_id).clip(max=len(held) - 1)]
        return np.where(held[nearest] == ids, nearest, len(held))

    def _checked(self, ids: Ints) -> Ints:
        if len(bad := ids[(ids < 0) | (ids >= len(self._rows))]):
            raise InputError(
                f"id {bad[0]} is out of range for table {self._described['name']!r}, which has "
                f"{len(self._rows):,} rows; map raw ids with coshard.id_rows"
            )
        return ids
