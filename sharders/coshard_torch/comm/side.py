"""A second connection between a group's ranks, for a thread that works beside the training."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from coshard.errors import CoshardError
from coshard_torch.comm.agreement import common_name, together
from coshard_torch.comm.alone import Alone
from coshard_torch.comm.group import Group, Pending, Reduce, reduce_op
from coshard_torch.upstream.torch import job_store, timeout_of

_CPU = torch.device("cpu")
# One rank may have far more to write than another. A rank that dies is noticed at once all the same.
_LEAST_TIMEOUT_SECONDS = 3600.0
_by_process_group: WeakKeyDictionary[Any, Group] = WeakKeyDictionary()


def side_group(group: Group) -> Group:
    """All ranks call it. Its collectives run on the CPU, in no order with those of any other group."""
    if group.size == 1:
        return Alone(_CPU)
    if group.process_group not in _by_process_group:
        name = common_name(group)
        _by_process_group[group.process_group] = together(group, lambda: _SideGroup(group, name))
    return _by_process_group[group.process_group]


class _SideGroup(Group):
    """It is unknown to `torch.distributed`, so only its own ranks make it, and it outlasts the job's groups.

    It has only the collectives that a save uses.
    """

    def __init__(self, group: Group, name: str) -> None:
        self.process_group = None
        self.name = f"beside {group.name}"
        self.ranks = group.ranks
        self.rank = group.rank
        self.device = _CPU
        self.is_gloo_between_hosts = False
        seconds = timeout_of(group.process_group, group.device)
        store = dist.PrefixStore(f"coshard/{name}", job_store())
        try:
            self._gloo: Any = dist.ProcessGroupGloo(store, group.rank, group.size, timedelta(seconds=seconds))
        except RuntimeError as error:
            raise CoshardError(
                f"gloo could not connect the ranks ({error}); set GLOO_SOCKET_IFNAME"
            ) from None
        self._timeout = timedelta(seconds=max(seconds, _LEAST_TIMEOUT_SECONDS))

    def start_all_reduce(self, tensor: Tensor, op: Reduce = "sum") -> Pending[Tensor]:
        options = dist.AllreduceOptions()
        options.reduceOp = reduce_op(op)
        options.timeout = self._timeout
        return Pending([self._gloo.allreduce([tensor], options)], tensor)

    def start_all_to_all(
        self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor | None = None
    ) -> Pending[Tensor]:
        result = tensor.new_empty((sum(receive), *tensor.shape[1:])) if out is None else out
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        work = self._gloo.alltoall_base(result, tensor, list(receive), list(send), options)
        return Pending([work], result, tensor)
