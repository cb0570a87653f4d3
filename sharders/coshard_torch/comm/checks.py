"""Each collective that training uses, on values whose result every rank can work out for itself."""

from collections.abc import Callable
from functools import partial

import torch

from coshard_torch.comm.group import Group
from coshard_torch.comm.ring import ring_all_reduce


def _uneven_all_to_all(dtype: torch.dtype, group: Group) -> bool:
    """As in a step: between two slices of one buffer that are not aligned, with nothing for the rank
    itself.
    """

    def values(sender: int, receiver: int) -> list[int]:
        # Large enough that int64 would not survive a trip through float32.
        first = 2**40 if dtype == torch.int64 else 0
        return [
            first + (3 * sender + receiver + n) % 100
            for n in range((sender + 2 * receiver) % 4 * (sender != receiver))
        ]

    sent, expected = (
        [values(*pair) for pair in pairs]
        for pairs in (
            [(group.rank, peer) for peer in range(group.size)],
            [(peer, group.rank) for peer in range(group.size)],
        )
    )
    outgoing, incoming = ([value for each in parts for value in each] for parts in (sent, expected))
    buffer = torch.tensor([0, *outgoing, *[0] * len(incoming)], dtype=dtype).to(group.device)
    sizes = (list(map(len, sent)), list(map(len, expected)))
    middle = 1 + len(outgoing)
    group.start_all_to_all(buffer[1:middle], *sizes, buffer[middle:]).wait()
    return buffer[middle:].tolist() == incoming


def _sum(reduce: Callable[[torch.Tensor, Group], torch.Tensor], group: Group) -> bool:
    total = reduce(torch.arange(5.0, device=group.device) + group.rank, group)
    return total.tolist() == [sum(value + rank for rank in range(group.size)) for value in range(5)]


def _largest(group: Group) -> bool:
    mine = torch.tensor([group.rank, -group.rank], dtype=torch.int32, device=group.device)
    return group.all_reduce(mine, "max").tolist() == [group.size - 1, 0]


COLLECTIVE_CHECKS: dict[str, Callable[[Group], bool]] = {
    **{
        f"uneven all-to-all of {str(dtype).removeprefix('torch.')}": partial(_uneven_all_to_all, dtype)
        for dtype in (torch.int64, torch.uint8, torch.float32, torch.float16, torch.bfloat16)
    },
    "all-reduce of float32": partial(_sum, lambda tensor, group: group.all_reduce(tensor)),
    "largest of int32": _largest,
    "ring of sends and receives": partial(_sum, ring_all_reduce),
}
