"""Which transport a group's messages take."""

import torch

from coshard_torch.comm.group import Group
from coshard_torch.transport.duplex import DuplexTransport
from coshard_torch.transport.transport import Transport


def transport_for(group: Group, device: torch.device | None = None) -> Transport:
    """For buffers on `device`, which by default is the group's."""
    device = device or group.device
    is_duplex = device.type == "cpu" and group.size > 1 and group.is_gloo_between_hosts
    return DuplexTransport(group, device) if is_duplex else Transport(group, device)
