"""What a save and a load have in common: the model as flat entries, its ranks, and their errors."""

from __future__ import annotations

import errno
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.nn.parallel import DistributedDataParallel

from coshard.errors import CoshardError
from coshard.files.quantities import format_bytes
from coshard_torch.checkpoint.entries import Entry, model_entries
from coshard_torch.checkpoint.model_parts import parameter_names, tables_of
from coshard_torch.checkpoint.optimizers import ParameterState, listed, parameter_states
from coshard_torch.comm.alone import Alone
from coshard_torch.comm.group import Group
from coshard_torch.sharding.modules import ShardedCollection
from coshard_torch.sharding.wrappers import unwrapped, walk
from coshard_torch.upstream.torchrec import process_group_of

# The entries are flat already, and an optimizer's lists have to come back whole.
AS_GIVEN: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


class Job:
    """A model without its wrappers, with its optimizers and the ranks that share it."""

    def __init__(self, model: nn.Module, optimizers: list[Any], group: Group) -> None:
        self.model = model
        self.optimizers = optimizers
        self.group = group
        self.tables = tables_of(model)

    @cached_property
    def states(self) -> list[ParameterState]:
        return parameter_states(self.model, self.tables, self.optimizers)

    def entries_of(self, state_dict: dict[str, Any]) -> dict[str, Entry]:
        return model_entries(state_dict, self.tables, set(parameter_names(self.model).values()))


@contextmanager
def job_of(model: nn.Module, optimizers: Any) -> Iterator[Job]:
    """All ranks enter it together. Whatever was written into earlier state dicts is taken in first."""
    group = _group_of(model)
    with ExitStack() as stack:
        for module in dict.fromkeys(module for _, module in walk(model)):
            if isinstance(module, ShardedCollection):
                stack.enter_context(module.states.for_checkpoint())
        yield Job(stack.enter_context(unwrapped(model)), listed(optimizers), group)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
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


def _group_of(model: nn.Module) -> Group:
    """The ranks that share the model. If it does not say, they are all ranks of the job."""
    if not dist.is_initialized():
        return Alone(torch.device("cpu"))
    for _, module in walk(model):
        if isinstance(module, ShardedCollection):
            return module.states.engine.group
        if isinstance(module, DistributedDataParallel):
            return Group(module.process_group)
        if (found := process_group_of(module)) is not None:
            return Group(found)
    return Group()
