"""How long a collective takes, from what its busiest rank sends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import log2

import numpy as np

from coshard.arrays import Floats
from coshard.topology.machine import Machine


@dataclass(frozen=True)
class Curve:
    """A phase's ms at each of `loads`, from 0 on. Past the last, each ms of load adds one ms."""

    loads: tuple[float, ...] = (0.0,)
    times: tuple[float, ...] = (0.0,)

    @property
    def latency(self) -> float:
        return self.times[0]

    def in_parts(self, parts: int) -> Curve:
        """For a load that is sent in so many equal collectives."""
        return Curve(tuple(parts * each for each in self.loads), tuple(parts * each for each in self.times))

    def __call__(self, load: Floats) -> Floats:
        return np.interp(load, self.loads, self.times) + np.maximum(load - self.loads[-1], 0)


@dataclass(frozen=True)
class Transport:
    """A kind of collective on one level of links. `bandwidth` is what the largest messages reach."""

    bandwidth: float
    curve: Curve

    @classmethod
    def of(
        cls, bandwidth: float, latency: float, points: Sequence[tuple[int, float]] | None = None
    ) -> Transport:
        """Measured `points` take the place of the bandwidth. They are raised if the latency is above them."""
        if points is None:
            return cls(bandwidth, Curve(times=(latency,)))
        sizes, times = np.array([(0, points[0][1]), *points]).T
        bandwidth = float((sizes[-1] - sizes[-2]) / (times[-1] - times[-2]))
        times += max(0.0, latency - times[0])
        return cls(bandwidth, Curve(tuple((sizes / bandwidth).tolist()), tuple(times.tolist())))


@dataclass(frozen=True)
class Network:
    """All-to-alls on the `near` and the `far` links, which work at once, and the all-reduce of all ranks."""

    near: Transport
    far: Transport
    all_reduce: Transport

    @classmethod
    def of(cls, machine: Machine) -> Network:
        near = Transport.of(machine.near_bw, machine.latency, machine.all_to_all)
        crossing = max(machine.inter_host_latency or 0, near.curve.latency)
        far = _between_pods(machine, crossing)
        points = None if machine.all_reduce_bw else machine.all_reduce
        inside = Transport.of(machine.all_reduce_bw or machine.near_bw, machine.latency, points)
        if machine.pods == 1:
            return cls(near, far, inside)
        # NCCL runs one ring through each device's own link between hosts, so their bandwidths add up.
        between = machine.inter_host_bw * machine.pod_ranks
        rings = between if machine.pod_ranks == 1 else min(between, inside.bandwidth)
        # A small all-reduce goes up a tree of the pods, and down again.
        latency = max(crossing, inside.curve.latency) + log2(machine.pods) * machine.hop_latency
        return cls(near, far, Transport.of(machine.inter_host_all_reduce_bw or rings, latency))

    def latency(self, machine: Machine) -> float:
        """Of the smallest all-to-all among all ranks."""
        return (self.far if machine.pods > 1 else self.near).curve.latency * (machine.world_size > 1)


def _between_pods(machine: Machine, crossing_ms: float) -> Transport:
    """An all-to-all has a message for each peer, and a rank's link starts them one after another."""
    peers = machine.world_size - machine.pod_ranks
    latency = crossing_ms + peers * machine.peer_latency
    if not (slow_ms := peers * (machine.slow_start or 0) / machine.inter_host_bw):
        return Transport.of(machine.inter_host_bw, latency)
    return Transport(machine.inter_host_bw, Curve((0.0, slow_ms), (latency, latency + 2 * slow_ms)))
