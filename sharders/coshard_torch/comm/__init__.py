"""A thin, typed layer over `torch.distributed`. It needs neither torchrec nor fbgemm.

device = comm.init("cpu")
total = comm.world().all_reduce(torch.ones(3, device=device))
comm.release()
"""

from typing import TYPE_CHECKING

from coshard.lazy import lazy_exports
from coshard.schedule.groups import RankGroup, split_ranks
from coshard_torch.comm.devices import Device
from coshard_torch.comm.group import Group, Pending
from coshard_torch.comm.job import create_group, destroy_group, get_group, init, release, world
from coshard_torch.comm.ring import ring_all_reduce

if TYPE_CHECKING:
    from coshard_torch.comm.meter import METERED_BACKEND, Traffic, metering

__all__ = [
    "METERED_BACKEND",
    "Device",
    "Group",
    "Pending",
    "RankGroup",
    "Traffic",
    "create_group",
    "destroy_group",
    "get_group",
    "init",
    "metering",
    "release",
    "ring_all_reduce",
    "split_ranks",
    "world",
]

# The meter registers a back end with torch, so it is loaded only for those who ask for it.
__getattr__ = lazy_exports(__name__, {"meter": ("METERED_BACKEND", "Traffic", "metering")})
