"""Writes a save into its draft, and commits it. It touches no model, so it can run in the background."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from coshard.errors import CoshardError
from coshard_torch.checkpoint import folder
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.failures import on_all_ranks
from coshard_torch.checkpoint.files import RankFile, Written, file_name, write_metadata
from coshard_torch.checkpoint.finite import is_finite
from coshard_torch.checkpoint.increments import changed_rows
from coshard_torch.checkpoint.manifest import MANIFEST_KEY, FileRecord, Manifest
from coshard_torch.checkpoint.script_state import as_tensor
from coshard_torch.checkpoint.unpickling import TORCH_METADATA
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.state.batches import RowBatch, export, flattened, for_each
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread
from coshard_torch.transport.choice import transport_for


@dataclass(frozen=True)
class Save:
    """All that goes into one checkpoint. The manifest still lacks what the writing finds out.

    Of a tensor that the manifest inherits, only the changed rows are written. They are `marked`, or else are
    found by comparing with the parent. `objects` are the values that are no tensors, pickled. `trained` are
    the keys that must be finite.
    """

    directory: Path
    draft: Path
    manifest: Manifest
    keep: int
    tensors: Mapping[str, Spread]
    marked: Mapping[str, Iterable[RowBatch]]
    objects: Mapping[str, bytes]
    trained: frozenset[str]


def write(save: Save, group: Group) -> Path:
    """All ranks call it. If it fails on any, the draft is removed and all raise."""
    try:
        with ExitStack() as stack:
            return save.directory / _write_and_commit(save, group, stack)
    except CoshardError:
        # A job that begins to save here clears this draft away, and that shows as any kind of error.
        together(group, lambda: folder.refuse_if_overtaken(save.draft))
        raise
    finally:
        if group.rank == 0:
            shutil.rmtree(save.draft, ignore_errors=True)


def _write_and_commit(save: Save, group: Group, stack: ExitStack) -> str:
    step = partial(on_all_ranks, group, save.directory)
    file = step(lambda: RankFile(save.draft / file_name(group.rank)))
    stack.callback(file.close)
    own_ruined = step(lambda: _write_values(save, file, group))
    ruined = sorted({key for each in group.all_gather_data(own_ruined) for key in each})
    manifest = save.manifest.model_copy(update={"not_finite": ruined})

    def finish() -> FileRecord:
        if group.rank == 0:
            file.add_tensor(MANIFEST_KEY, as_tensor(manifest.to_json().encode()), [0])
        return file.finish()

    record = step(finish)
    reports = group.gather_data([record.to_data(), file.written])
    name = step(lambda: None if reports is None else _commit(save, manifest, reports))
    return str(group.broadcast_data(name))


def _write_values(save: Save, file: RankFile, group: Group) -> list[str]:
    """Gives the keys in which this rank found values that are not finite."""
    ruined = set()
    inherited = set(save.manifest.inherited)

    @cache
    def parent() -> Contents:
        assert save.manifest.parent is not None
        return Contents(save.draft.with_name(save.manifest.parent.name))

    def write_batch(keyed: tuple[str, RowBatch]) -> None:
        key, batch = keyed
        if key in inherited and batch.ids is None:
            batch = changed_rows(batch, parent().tensor(key))
        if key in save.trained and not is_finite(batch.values):
            ruined.add(key)
        if batch.values.numel():
            file.add_batch(key, batch)

    for_each(_batches(save, group), write_batch)
    for key, data in save.objects.items():
        file.add_bytes(key, data)
    return sorted(ruined)


def _batches(save: Save, group: Group) -> Iterator[tuple[str, RowBatch]]:
    """Those that need no other rank come first, so that no rank waits for another to write them."""
    mover = Mover(transport_for(group))
    for key, tensor in sorted(save.tensors.items(), key=lambda item: not item[1].has_few_boxes):
        for batch in save.marked[key] if key in save.marked else export(tensor, mover):
            yield from ((key, flat) for flat in flattened(batch, tensor))


def _commit(save: Save, manifest: Manifest, reports: Sequence[Sequence[Any]]) -> str:
    files = {file_name(rank): FileRecord(**record) for rank, (record, _) in enumerate(reports)}
    inherited = set(manifest.inherited)
    whole = {key: (each.flat_shape, each.dtype) for key, each in save.tensors.items() if key not in inherited}
    by_rank = [[Written(*each) for each in written] for _, written in reports]
    files[TORCH_METADATA] = write_metadata(save.draft, whole, by_rank)
    return folder.commit(save.draft, manifest.model_copy(update={"files": files}), save.keep)
