"""What a save and a load have in common: the model as flat entries, and its ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from coshard_torch.adapter.modules import ShardedCollection
from coshard_torch.adapter.renewed import reset_renewed_rows
from coshard_torch.adapter.wrappers import unwrapped, walk
from coshard_torch.checkpoint.entries import Entry, model_entries, state_entries
from coshard_torch.checkpoint.model_parts import parameter_names, tables_of
from coshard_torch.checkpoint.optimizers import ParameterState, listed, parameter_states
from coshard_torch.comm.alone import Alone
from coshard_torch.comm.group import Group
from coshard_torch.upstream.torchrec import process_group_of


class Job:
    """A model without its wrappers, with its optimizers and the ranks that share it."""

    def __init__(self, model: nn.Module, optimizers: list[Any], group: Group) -> None:
        self.model = model
        self.optimizers = optimizers
        self.group = group
        self.tables = tables_of(model)
        self.collections = _our_collections(model)

    @cached_property
    def states(self) -> list[ParameterState]:
        return parameter_states(self.model, self.tables, self.optimizers)

    def entries(self) -> dict[str, Entry]:
        """The model's, and all of its optimizers'."""
        entries = self.entries_of(self.model.state_dict())
        for optimizer in dict.fromkeys(state.optimizer for state in self.states):
            reset_renewed_rows(optimizer)
        for state in self.states:
            entries.update(state_entries(state, {}))
        return entries

    def entries_of(self, state_dict: dict[str, Any]) -> dict[str, Entry]:
        return model_entries(state_dict, self.tables, set(parameter_names(self.model).values()))


@contextmanager
def job_of(model: nn.Module, optimizers: Any, writes: bool = False) -> Iterator[Job]:
    """All ranks enter it together. Whatever was written into earlier state dicts is taken in first."""
    group = group_of(model)
    with ExitStack() as stack:
        for collection in _our_collections(model):
            stack.enter_context(collection.state_dicts.for_checkpoint(writes))
        yield Job(stack.enter_context(unwrapped(model)), listed(optimizers), group)


def refuse_pending_gradients(model: nn.Module, action: str) -> None:
    for collection in _our_collections(model):
        collection.refuse_pending_gradients(action)


def group_of(model: nn.Module) -> Group:
    """The ranks that share the model. If it does not say, they are all ranks of the job."""
    if not dist.is_initialized():
        return Alone(torch.device("cpu"))
    for _, module in walk(model):
        if isinstance(module, ShardedCollection):
            return module.engine.group
        if isinstance(module, DistributedDataParallel):
            return Group(module.process_group)
        if (found := process_group_of(module)) is not None:
            return Group(found)
    return Group()


def _our_collections(model: nn.Module) -> list[ShardedCollection]:
    return list(dict.fromkeys(module for _, module in walk(model) if isinstance(module, ShardedCollection)))
