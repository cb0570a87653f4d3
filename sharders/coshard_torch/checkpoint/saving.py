"""Saves a model under our sharders, under stock ones, or unsharded."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from coshard.errors import CoshardError, InputError
from coshard.files.text import StrPath
from coshard_torch.checkpoint import folder
from coshard_torch.checkpoint.entries import Entry, state_entries
from coshard_torch.checkpoint.finite import not_finite
from coshard_torch.checkpoint.job import AS_GIVEN, Job, job_of, reporting
from coshard_torch.checkpoint.manifest import (
    MANIFEST,
    MANIFEST_KEY,
    FileRecord,
    Manifest,
    OptimizerRecord,
    TableRecord,
)
from coshard_torch.checkpoint.output_order import output_orders
from coshard_torch.checkpoint.rates import rate_record
from coshard_torch.checkpoint.script_state import as_tensor, pack
from coshard_torch.checkpoint.unpickling import to_bytes
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.sharding.row_rules import row_rules_of


def save_checkpoint(
    directory: StrPath,
    model: nn.Module,
    optimizers: Any = (),
    *,
    step: int = 0,
    extra: Mapping[str, Any] | None = None,
    stateful: Mapping[str, Any] | None = None,
    keep: int = 2,
) -> Path:
    """Adds a checkpoint to `directory`, whole or not at all. The newest `keep` stay, and the last finite one.

    Every rank of the model's group calls it, and all must see the directory. The tables' own optimizers are
    found in the model; `optimizers` are the others, one or any list or dict of them. `stateful` names further
    objects whose state is saved, such as schedulers, loaders and random generators. `extra` is data that
    each rank gets back on loading.
    """
    if keep < 1 or step < 0:
        raise InputError(f"keep must be at least 1 and step at least 0, not {keep} and {step}")
    with job_of(model, optimizers) as job:
        script = pack(extra or {}, stateful or {}, job.group)
        entries = _entries(job)
        together(job.group, lambda: _refuse_unreadable(entries))
        manifest = Manifest(
            format="coshard-checkpoint",
            version=Manifest.format_version,
            step=step,
            extra=script.extra,
            files={},
            output_order=output_orders(job.model),
            tables=_table_records(job, entries),
            optimizers=_optimizer_records(job),
            not_finite=_on_any_rank(not_finite(entries), job.group),
            values=script.values,
        )
        values = {key: entry.value for key, entry in entries.items()} | script.entries
        if job.group.rank == 0:
            values[MANIFEST_KEY] = as_tensor(manifest.to_json().encode())
        return _write(Path(directory), values, manifest, keep, job.group)


def diverged(model: nn.Module, optimizers: Any = ()) -> list[str]:
    """The keys of parameters and optimizer state that are not finite. All ranks call it."""
    with job_of(model, optimizers) as job:
        return _on_any_rank(not_finite(_entries(job)), job.group)


def _entries(job: Job) -> dict[str, Entry]:
    entries = job.entries_of(job.model.state_dict())
    for state in job.states:
        entries.update(state_entries(state, {}))
    return entries


def _refuse_unreadable(entries: Mapping[str, Entry]) -> None:
    for key, entry in entries.items():
        if not isinstance(entry.value, Tensor):
            to_bytes(entry.value, key)


def _table_records(job: Job, entries: Mapping[str, Entry]) -> dict[str, TableRecord]:
    collections = dict.fromkeys(table.collection for table in job.tables.values())
    rules = {collection: row_rules_of(collection) for collection in collections}
    return {
        key: TableRecord(name=table.name, ids=rules[table.collection].get(table.name))
        for key, table in job.tables.items()
        if key in entries
    }


def _optimizer_records(job: Job) -> dict[str, OptimizerRecord]:
    """A rank may know only the optimizers of its own shards, so the others add what rank 0 lacks."""
    own = {state.name: OptimizerRecord(kind=state.kind, rate=rate_record(state)) for state in job.states}
    known = set(job.group.broadcast_data(list(own)))
    others = job.group.all_gather_data(
        {name: each.to_data() for name, each in own.items() if name not in known}
    )
    return {name: OptimizerRecord(**data) for each in others for name, data in each.items()} | own


def _on_any_rank(keys: list[str], group: Group) -> list[str]:
    return sorted({key for each in group.all_gather_data(keys) for key in each})


def _write(root: Path, values: dict[str, Any], manifest: Manifest, keep: int, group: Group) -> Path:
    draft = root / _on_rank_0(group, root, lambda: folder.begin(root))

    def record_share() -> dict[str, Any]:
        with reporting(root):
            files = sorted(path for path in draft.iterdir() if path.name != MANIFEST)
            return {path.name: FileRecord.of(path).to_data() for path in files[group.rank :: group.size]}

    try:
        with reporting(root):
            planner = dcp.DefaultSavePlanner(**AS_GIVEN)
            dcp.save(values, checkpoint_id=draft, planner=planner, process_group=group.process_group)
        shares = group.all_gather_data(together(group, record_share))
        files = {name: FileRecord(**data) for each in shares for name, data in each.items()}
        complete = manifest.model_copy(update={"files": files})
        return root / _on_rank_0(group, root, lambda: folder.commit(draft, complete, keep))
    except CoshardError:
        # A job that begins to save here clears this draft away, and that shows as any kind of error.
        together(group, lambda: folder.refuse_if_overtaken(draft))
        raise
    finally:
        if group.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def _on_rank_0(group: Group, root: Path, action: Callable[[], str]) -> str:
    def attempt() -> str:
        with reporting(root):
            return action() if group.rank == 0 else ""

    return str(group.broadcast_data(together(group, attempt)))
