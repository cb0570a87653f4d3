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

from coshard_torch.comm.group import Pending
from coshard_torch.transport.transport import Transport

# It keeps these messages apart from those that the job sends itself.
_TAG = 0x636F73
# gloo's sends and receives must be waited for exactly once, even if nobody wants their result any more.
_waiter = ThreadPoolExecutor(max_workers=1, thread_name_prefix="coshard-exchange")


class _Transfers(NamedTuple):
    done: Future[None]

    def wait(self) -> None:
        self.done.result()


class DuplexTransport(Transport):
    def start_exchange(
        self, outgoing: Tensor, send: Sequence[int], receive: Sequence[int], landing: Tensor | None = None
    ) -> Pending[Tensor]:
        group = self.group
        result = outgoing.new_empty(sum(receive)) if landing is None else landing
        sent = outgoing.split(list(send))
        received = result.split(list(receive))
        peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        works = [
            start(parts[peer], group.to_world_rank(peer), group.process_group, _TAG)
            for start, parts in ((dist.irecv, received), (dist.isend, sent))
            for peer in peers
            if len(parts[peer])
        ]
        received[group.rank].copy_(sent[group.rank])
        return Pending([_Transfers(_waiter.submit(_wait_for, works))], result, outgoing)


def _wait_for(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()
