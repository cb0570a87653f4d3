"""Which transport a group's messages take."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from coshard_torch.comm.group import Group
from coshard_torch.transport.duplex import DuplexTransport
from coshard_torch.transport.peers import meet
from coshard_torch.transport.post import Post
from coshard_torch.transport.shared import SharedMemoryTransport
from coshard_torch.transport.transport import Transport
from coshard_torch.upstream.torch import is_plain_gloo, timeout_of

# By process group, whose collections share one. None if its ranks cannot share memory.
_posts: WeakKeyDictionary[Any, Post | None] = WeakKeyDictionary()


def transport_for(group: Group, device: torch.device | None = None) -> Transport:
    """Through the process group, for buffers on `device`, which by default is the group's."""
    device = device or group.device
    is_duplex = device.type == "cpu" and group.size > 1 and group.is_gloo_between_hosts
    return DuplexTransport(group, device) if is_duplex else Transport(group, device)


def transport_for_steps(group: Group, device: torch.device | None = None) -> Transport:
    """Shared memory where it can serve. All ranks call it."""
    device = device or group.device
    post = _post_of(group) if device.type == "cpu" and group.size > 1 else None
    return SharedMemoryTransport(group, device, post) if post else transport_for(group, device)


def _post_of(group: Group) -> Post | None:
    """A group that is wrapped or metered is meant to see every message."""
    if not is_plain_gloo(group.process_group):
        return None
    if group.process_group not in _posts:
        timeout = timeout_of(group.process_group, torch.device("cpu"))
        is_one_host = all(group.all_gather_data(group.local_size == group.size))
        met = meet(group, timeout) if is_one_host else None
        _posts[group.process_group] = met and Post(*met, timeout)
    return _posts[group.process_group]
