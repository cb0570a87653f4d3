"""What an incremental save takes from its parent, and how it finds the rows that have changed.

A step marks the rows that it updates. Where a table may have changed in any other way, or is not under our
sharders, its rows are compared with the parent's files, bit for bit.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from coshard_torch.adapter.modules import ShardedCollection
from coshard_torch.checkpoint.manifest import Manifest, TableRecord
from coshard_torch.checkpoint.model_parts import LiveTable
from coshard_torch.checkpoint.saved_tensor import SavedTensor
from coshard_torch.comm.group import Group
from coshard_torch.state.batches import RowBatch
from coshard_torch.state.memory import bits_of, on_host


def tables_to_inherit(records: Mapping[str, TableRecord], parent: Manifest) -> list[str]:
    """Those that the parent has in the same form. Only changed rows are checked, so it must be finite."""
    before = parent.tables or {}
    ruined = set(parent.not_finite or ())
    return [
        key
        for key, record in records.items()
        if key in before
        and (record.tensors, record.bands) == (before[key].tensors, before[key].bands)
        and ruined.isdisjoint(record.tensors)
    ]


def marks_on_all_ranks(
    tables: Mapping[str, LiveTable], parent: Manifest, group: Group
) -> dict[str, dict[int, Tensor]]:
    """This rank's marks, for the tables that no rank has changed otherwise. All ranks call it."""
    own = {
        key: marks
        for key, (name, collection) in tables.items()
        if isinstance(collection, ShardedCollection) and parent.id
        if (marks := collection.marks(name, since=parent.id)) is not None
    }
    unknown = {key for each in group.all_gather_data(sorted(tables.keys() - own.keys())) for key in each}
    return {key: marks for key, marks in own.items() if key not in unknown}


def changed_rows(batch: RowBatch, before: SavedTensor) -> RowBatch:
    values = on_host(batch.values)
    differs = bits_of(values) != bits_of(before.read(batch.box))
    positions = differs.view(len(values), -1).any(dim=1).nonzero()[:, 0]
    return RowBatch(batch.box, values.index_select(0, positions), positions + batch.box[0].start)
