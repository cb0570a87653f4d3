"""An all-to-all for gloo between hosts that uses its links in both directions at once.

gloo sends data only after the receiver has said that it is ready. Its own all-to-all starts each send before
it says so for the matching receive. That word then waits behind the data on the same connection, so the two
directions take turns, and a slow link reaches half of its rate. Here every receive is started before any
send.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from coshard_torch.comm.group import Group, Pending

# It keeps these messages apart from those that the job sends itself.
_TAG = 0x636F73
# gloo's sends and receives must be waited for exactly once, even if nobody wants their result any more.
_waiter = ThreadPoolExecutor(max_workers=1, thread_name_prefix="coshard-exchange")


class _Transfers(NamedTuple):
    done: Future[None]

    def wait(self) -> None:
        self.done.result()


def start_exchange(
    group: Group, tensor: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor | None = None
) -> Pending[Tensor]:
    """As `group.start_all_to_all`, for a flat tensor."""
    if group.size == 1 or not tensor.is_cpu or not group.is_gloo_between_hosts:
        return group.start_all_to_all(tensor, send, receive, out)
    result = tensor.new_empty(sum(receive)) if out is None else out
    outgoing, incoming = tensor.split(list(send)), result.split(list(receive))
    peers = [(group.rank + step) % group.size for step in range(1, group.size)]
    works = [
        start(parts[peer], group.to_world_rank(peer), group.process_group, _TAG)
        for start, parts in ((dist.irecv, incoming), (dist.isend, outgoing))
        for peer in peers
        if len(parts[peer])
    ]
    incoming[group.rank].copy_(outgoing[group.rank])
    return Pending([_Transfers(_waiter.submit(_wait_for, works))], result, tensor)


def _wait_for(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()
