"""The devices with every figure settled: what the cost model reads and a plan stores."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from coshard.arrays import Floats
from coshard.files.schema import WHOLE, Flag, Listed, Model, Name, PlacedError
from coshard.limits import MAX_RANKS
from coshard.topology.hardware import (
    Bandwidth,
    Latency,
    Links,
    Multiplier,
    Rates,
    Size,
    Width,
)
from coshard.topology.topology import CAPACITIES

_Ranks = Annotated[int, Field(gt=0, le=MAX_RANKS), WHOLE]
_Sizes = Annotated[tuple[Size, ...], Listed]

_Points = Annotated[tuple[tuple[Size, Latency], ...], Field(min_length=2)]


class Room(NamedTuple):
    """Bytes on each device, and in each pool of host memory. A pool is shared by neighbouring ranks."""

    device: Floats
    host: Floats

    def lack(self, device: Floats, host: Floats) -> Room:
        """What does not fit, of these bytes for each rank."""
        pooled = host.reshape(len(self.host), -1).sum(axis=1)
        return Room(
            np.maximum(np.round(device) - self.device, 0), np.maximum(np.round(pooled) - self.host, 0)
        )


class Machine(Model):
    """`hbm_cap` and `ddr_cap` hold one size for all ranks, or one for each.

    `all_to_all` and `all_reduce` are points of (bytes that a rank sends, ms) on the fast links.
    `bare_defaults` names the figures that neither the topology nor its hardware profile gave.
    """

    compute_device: Name
    world_size: _Ranks
    local_world_size: _Ranks
    pod_size: _Ranks = 1
    devices_per_host: _Ranks | None = None
    hardware: Name | None = None
    bare_defaults: tuple[Name, ...] = ()
    hbm_cap: _Sizes
    ddr_cap: _Sizes
    hbm_mem_bw: Bandwidth
    ddr_mem_bw: Bandwidth
    hbm_to_ddr_mem_bw: Bandwidth
    host_ddr_bw: Bandwidth | None = None
    links: Links = "switched"
    intra_host_bw: Bandwidth
    inter_host_bw: Bandwidth
    all_reduce_bw: Bandwidth | None = None
    inter_host_all_reduce_bw: Bandwidth | None = None
    latency: Latency = 0.0
    inter_host_latency: Latency | None = None
    peer_latency: Latency = 0.0
    slow_start: Size | None = None
    hop_latency: Latency = 0.0
    all_to_all: _Points | None = None
    all_reduce: _Points | None = None
    launch: Latency = 0.0
    host_wait: Latency = 0.0
    width_multiple: Width = 4
    max_width: Width | None = None
    host_memory: Flag = False
    bwd_compute_multiplier: Multiplier = 2.0
    weighted_feature_bwd_compute_multiplier: Multiplier = 1.0
    uneven_sharding_perf_multiplier: Multiplier = 1.0
    rates: Rates | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.world_size % self.local_world_size:
            raise PlacedError(("local_world_size",), f"must divide world_size={self.world_size}")
        if self.hosts % self.pod_size:
            raise PlacedError(
                ("pod_size",), f"must divide the {self.hosts} hosts, so that all pods are alike"
            )
        for name in ("all_to_all", "all_reduce"):
            steps = np.diff(getattr(self, name) or [(0, 0), (1, 1)], axis=0)
            if steps.min() < 0 or not steps[-1].all():
                raise PlacedError((name,), "the points must rise, in bytes and in time")
        for name in CAPACITIES:
            if len(getattr(self, name)) not in (1, self.world_size):
                raise PlacedError((name,), f"give one size, or {self.world_size}: one for each rank")
        return self

    @property
    def hosts(self) -> int:
        return self.world_size // self.local_world_size

    @property
    def pod_ranks(self) -> int:
        """The ranks that share the fast links. Without pods, they are those of one host."""
        return self.local_world_size * self.pod_size

    @property
    def pods(self) -> int:
        return self.world_size // self.pod_ranks

    @property
    def on_cpu(self) -> bool:
        return self.compute_device == "cpu"

    @property
    def memory_bw(self) -> float:
        return self.ddr_mem_bw if self.on_cpu else self.hbm_mem_bw

    @cached_property
    def work_rates(self) -> Rates:
        """The measured rates, or those that the memory's bandwidth implies."""
        return self.rates or Rates.of_bandwidth(self.memory_bw, self.bwd_compute_multiplier)

    @property
    def near_bw(self) -> float:
        """What one device can send at once to the others of its pod."""
        return self.intra_host_bw * (max(self.local_world_size - 1, 1) if self.links == "full_mesh" else 1)

    @property
    def fetch_bw(self) -> float:
        """What one device can read from host memory while the others of its host do the same."""
        return min(self.hbm_to_ddr_mem_bw, (self.host_ddr_bw or np.inf) / self.local_world_size)

    def capacity(self, reserve: float) -> Floats:
        """`[rank, (device, host)]`: the bytes that tables may use. A CPU's device memory is its DDR."""
        hbm, ddr = (np.broadcast_to(sizes, self.world_size) for sizes in (self.hbm_cap, self.ddr_cap))
        return np.stack([np.floor((ddr if self.on_cpu else hbm) * (1 - reserve)), ddr], axis=1)

    def device_capacity(self) -> Floats:
        """For each rank, with nothing reserved."""
        device, _ = self.capacity(0).T
        return device

    def describe(self) -> str:
        devices = f"{self.local_world_size} × {self.hardware or self.compute_device}"
        hosts = devices if self.hosts == 1 else f"{self.hosts} hosts of {devices}"
        return hosts if self.pod_size == 1 else f"{hosts}, in pods of {self.pod_size}"
