"""All-reduce over send and receive, with a fixed order of summation."""

import torch
from torch import Tensor

from coshard_torch.comm.group import Group


def ring_all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """The sum over the group, the same bit for bit on every rank and in every run.

    Chunk `i` is summed in the order of ranks `i`, `i + 1`, ... around the ring, and then passed on.
    """
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    size = group.size
    rank = group.rank
    chunks = result.view(-1).tensor_split(size)
    following = (rank + 1) % size
    preceding = (rank - 1) % size
    for step in range(2 * (size - 1)):
        sent = chunks[(rank - step) % size]
        target = chunks[(rank - step - 1) % size]
        arrived = group.exchange(
            {following: sent} if len(sent) else {}, {preceding: target} if len(target) else {}
        )
        for chunk in arrived.wait().values():
            if step < size - 1:
                target += chunk
            else:
                target.copy_(chunk)
    return result
