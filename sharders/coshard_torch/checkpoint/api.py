"""Saving and loading, for a model under our sharders, under stock ones, or unsharded."""

from __future__ import annotations

import errno
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.nn.parallel import DistributedDataParallel

from coshard.errors import CoshardError, InputError
from coshard.files.quantities import format_bytes
from coshard.files.text import StrPath
from coshard_torch.checkpoint import folder
from coshard_torch.checkpoint.entries import model_entries, on_every_rank, state_entries
from coshard_torch.checkpoint.folder import FileRecord, Manifest
from coshard_torch.checkpoint.keys import MODEL, matching_tables
from coshard_torch.checkpoint.loading import Loading, Saved
from coshard_torch.checkpoint.optimizers import listed, parameter_states, tell_of_loading
from coshard_torch.checkpoint.output_order import changed_orders, keep_orders, output_orders
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.sharding.modules import ShardedCollection
from coshard_torch.upstream.torch import LazyShardedTensor
from coshard_torch.upstream.torchrec import process_group_of

# The entries are flat already, and an optimizer's lists have to come back whole.
_AS_GIVEN: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


@dataclass(frozen=True)
class Restored:
    path: Path
    step: int
    extra: dict[str, Any]


def save_checkpoint(
    directory: StrPath,
    model: nn.Module,
    optimizers: Any = (),
    *,
    step: int = 0,
    extra: Mapping[str, Any] | None = None,
    keep: int = 2,
) -> Path:
    """Adds a checkpoint to `directory`, whole or not at all, and keeps the newest `keep`.

    Every rank of the model's group calls it, and all must see the directory. The tables' own optimizers are
    found in the model; `optimizers` are the others, one or any list or dict of them. `extra` is JSON data to
    get back on loading.
    """
    root, group = Path(directory), _group_of(model)
    rank, size = (group.rank, group.size) if group else (0, 1)
    try:
        extra = json.loads(json.dumps(dict(extra or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"extra must be JSON data: {error}") from None
    if keep < 1 or step < 0:
        raise InputError(f"keep must be at least 1 and step at least 0, not {keep} and {step}")
    states = parameter_states(model, listed(optimizers))
    with _as_sharded_tensors(model):
        entries = model_entries(model.state_dict())
        for state in states:
            entries.update(state_entries(state, {}))
    draft = root / _on_rank_0(group, root, lambda: folder.begin(root))

    def record_share() -> dict[str, Any]:
        with _reporting(root):
            return {path.name: folder.record(path).to_data() for path in sorted(draft.iterdir())[rank::size]}

    try:
        with _reporting(root):
            values = {key: entry.value for key, entry in entries.items()}
            dcp.save(
                values, checkpoint_id=draft, planner=dcp.DefaultSavePlanner(**_AS_GIVEN), **_among(group)
            )
        share = together(group, record_share)
        shares = group.all_gather_data(share) if group else [share]
        manifest = Manifest(
            format="coshard-checkpoint",
            version=Manifest.format_version,
            step=step,
            extra=extra,
            files={name: FileRecord(**data) for each in shares for name, data in each.items()},
            output_order=output_orders(model),
        )
        return root / _on_rank_0(group, root, lambda: folder.commit(draft, manifest, keep))
    except CoshardError:
        # A job that saves here first also clears this draft away, and that shows as any kind of error.
        folder.refuse_if_overtaken(draft)
        raise
    finally:
        if rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def load_checkpoint(
    directory: StrPath,
    model: nn.Module,
    optimizers: Any = (),
    *,
    grow: bool = False,
    keep_output_order: bool = False,
    required: bool = False,
    weights_only: bool = False,
    tables: str | Sequence[str] | None = None,
) -> Restored | None:
    """Loads the newest checkpoint in `directory`, or the one that it is. None if there is none yet.

    The plan and the world size need not be those that saved it, and it may be a plain
    `torch.distributed.checkpoint` folder. With `grow`, the model may have more rows and more tables.
    A checkpoint that is damaged or does not suit the model is refused before anything is changed.
    With `keep_output_order`, each `KeyedTensor` keeps the order of keys that it had when it was saved.
    With `required`, it is an error if nothing has been saved.

    With `weights_only`, no optimizer's state is read or changed. `tables` are names or patterns. With them,
    only those tables are loaded, and the rest of the model may be another one.
    """
    group, optimizers = _group_of(model), listed(optimizers)
    found = together(group, lambda: folder.newest_checkpoint(Path(directory)))
    if group and len(set(group.all_gather_data(found and found.name))) > 1:
        raise InputError(f"{directory}: the ranks see different checkpoints there; use a shared folder")
    if found is None and required:
        raise InputError(f"{directory}: no checkpoint has been saved there; check the path")
    if found is None:
        return None
    path: Path = found
    share = slice(group.rank, None, group.size) if group else slice(None)
    manifest = together(group, lambda: folder.verified(path, share))
    saved = together(group, lambda: Saved(path))
    with _as_sharded_tensors(model):
        state_dict = model.state_dict()
        entries = model_entries(state_dict)
        if tables is not None:
            wanted = matching_tables(entries, [tables] if isinstance(tables, str) else tables, "the model")
            entries = {key: entries[key] for key in wanted}
            saved.keep_tables(wanted)
        if weights_only:
            saved.keep_weights()
        for state in () if weights_only else parameter_states(model, optimizers):
            if tables is None or MODEL + state.name in entries:
                entries.update(state_entries(state, saved.not_yet_made(state)))
    # Ranks make the shards of some tables together, which must not be left to a step that can fail on one.
    for entry in entries.values():
        if isinstance(entry.value, LazyShardedTensor):
            entry.value.local_shards()
    if group:
        entries = on_every_rank(entries, group)
    restored = Restored(path, manifest.step, manifest.extra) if manifest else Restored(path, 0, {})
    with _reporting(path):
        loading = together(group, lambda: Loading(saved, entries, group, grow, restored.step))
        dcp.load(
            loading.targets, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(**_AS_GIVEN), **_among(group)
        )
        loading.finish()
    model.load_state_dict(state_dict)
    if tables is None and not weights_only:
        tell_of_loading(optimizers)
    if manifest is None:
        message = (
            f"{path}: it has no {folder.MANIFEST}, so its files were not checked, and its step is taken as 0"
        )
        warnings.warn(message, stacklevel=2)
    elif keep_output_order:
        keep_orders(model, manifest.output_order)
    elif tables is None and (changed := changed_orders(model, manifest.output_order)):
        warnings.warn(
            f"{path}: the output of {', '.join(changed)} has its keys in another order than when this was "
            "saved. If the model uses values() and not the keys, it now predicts wrongly; "
            "pass keep_output_order=True",
            stacklevel=2,
        )
    return restored


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # torch warns of a job of one process, and of ShardedTensor, which TorchRec's keys require.
            warnings.filterwarnings("ignore", "torch.distributed is disabled|Please use DTensor")
            yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items(), key=lambda failure: failure[0])
        raise CoshardError(
            f"{path}: rank {rank} failed: {_why(cause, path)}. No earlier checkpoint was changed"
        ) from None
    except OSError as error:
        raise CoshardError(f"{path}: {_why(error, path)}. No earlier checkpoint was changed") from None


def _why(error: BaseException, path: Path) -> str:
    """When a write fails, torch may report only that its archive has the wrong length."""
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not (is_full or re.search("unexpected pos|file write failed", str(error))):
        return str(error)
    free = format_bytes(shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free)
    return f"the disk is full, or a quota is spent ({free} is free); make room, or save elsewhere"


@contextmanager
def _as_sharded_tensors(model: nn.Module) -> Iterator[None]:
    """Takes in earlier writes, and has our collections give `ShardedTensor`s whatever `output_dtensor`
    says.
    """
    meshes = {
        each.states: each.states.device_mesh
        for each in _modules(model)
        if isinstance(each, ShardedCollection)
    }
    try:
        for states in meshes:
            states.settle()
            states.device_mesh = None
        yield
    finally:
        for states, mesh in meshes.items():
            states.device_mesh = mesh


def _group_of(model: nn.Module) -> Group | None:
    """The ranks that share the model. If it does not say, they are all ranks of the job."""
    if not dist.is_initialized():
        return None
    for module in _modules(model):
        if isinstance(module, ShardedCollection):
            return module.states.engine.group
        found = (
            module.process_group if isinstance(module, DistributedDataParallel) else process_group_of(module)
        )
        if found is not None:
            return Group(found)
    return Group()


def _modules(model: nn.Module) -> Iterator[nn.Module]:
    """`DistributedModelParallel.named_modules` leaves itself out."""
    return chain([model], model.modules())


def _among(group: Group | None) -> dict[str, Any]:
    return {"process_group": group.process_group} if group else {}


def _on_rank_0(group: Group | None, root: Path, action: Callable[[], str]) -> str:
    def attempt() -> str:
        with _reporting(root):
            return action() if group is None or group.rank == 0 else ""

    name = together(group, attempt)
    return str(group.broadcast_data(name) if group else name)
