"""Keeps FSDP2 away from the tables, which it would take for parameters that are equal on all ranks."""

from typing import Any

from torch.distributed.tensor import DTensor

from coshard.errors import InputError
from coshard_torch.adapter.parameters import TableModule


class GuardedTable(TableModule):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, DTensor):
            raise InputError(
                f"table {self._store.tables[self._number].name!r} is sharded already; call fully_shard on "
                "the dense modules only, or pass the tables' parameters as its ignored_params"
            )
        super().__setattr__(name, value)
