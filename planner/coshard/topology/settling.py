"""Settles every figure of a `Machine`.

An explicit argument wins over the profile, and that over a default.
"""

from collections.abc import Callable, Mapping
from math import log2
from typing import Any

import numpy as np

from coshard.arrays import significant
from coshard.errors import InputError
from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.topology.hardware import HardwareProfile, Sweeps
from coshard.topology.machine import Machine
from coshard.topology.topology import CAPACITIES, OPTIONAL_ARGUMENTS, Cluster, Topology, stated_arguments

# fbgemm takes widths in multiples of 4, and is reported to return zeros above 1024 on GPUs.
# fbgemm_ascend takes multiples of 8 up to Rec SDK's 4096, and has no tables in host memory.
_KERNEL_LIMITS: dict[str, dict[str, Any]] = {
    "cuda": {"width_multiple": 4, "max_width": 1024, "host_memory": True},
    "npu": {"width_multiple": 8, "max_width": 4096},
}
_DEFAULTS = CAPACITIES | {name: float(v) for name, v in OPTIONAL_ARGUMENTS.items() if isinstance(v, float)}
_SHAPE = {"compute_device", "world_size", "local_world_size"}
_CPU_PRESET = "cpu-measured"
# A profile's rates are taken to be for the default `bwd_compute_multiplier`. Another one scales these.
_BACKWARD_RATES = ("update_id", "update_byte", "gradient_byte", "replica_id", "replica_byte")


def resolve(topology: Topology | Cluster, profile: HardwareProfile | None = None) -> Machine:
    if not isinstance(topology, Topology | Cluster):
        raise InputError(f"topology must be a coshard.Topology or a Cluster, not {type(topology).__name__}")
    cluster = topology if isinstance(topology, Cluster) else Cluster([topology])
    stated = dict(stated_arguments(cluster.hosts[0]))
    stated |= {name: value for name in ("inter_host_bw", "pod_size") if (value := getattr(cluster, name))}
    stated.pop("custom_topology_data", None)
    from_profile = capacities_of(profile, cluster.local_world_size)
    for name, default in CAPACITIES.items():
        sizes = [size for host in cluster.hosts for size in _stated_sizes(host, name)]
        if any(sizes):
            stated[name] = [size or from_profile.get(name, default) for size in sizes]
    return settle(cluster.compute_device, cluster.world_size, cluster.local_world_size, stated, profile)


def capacities_of(profile: HardwareProfile | None, local_world_size: int) -> dict[str, int]:
    """The sizes for each rank that a profile gives."""
    if profile is None:
        return {}
    share = profile.host_ddr_cap and profile.host_ddr_cap // local_world_size
    sizes = {"hbm_cap": profile.hbm_cap, "ddr_cap": profile.ddr_cap or share}
    return {name: size for name, size in sizes.items() if size}


def settle(
    device: str,
    world_size: int,
    local_world_size: int,
    stated: dict[str, Any],
    profile: HardwareProfile | None,
) -> Machine:
    hosts = world_size // local_world_size
    given = dict(stated)
    if profile is not None:
        profile = profile.completed()
        figures = profile.model_dump(exclude_none=True, include=set(Machine.model_fields))
        given = figures | capacities_of(profile, local_world_size) | {"hardware": profile.name} | stated
    if "pod_size" in given:
        most = min(given["pod_size"], hosts)
        # A profile gives the largest pod there can be. 32 hosts in racks of 18 make two pods of 16.
        given["pod_size"] = (
            most if "pod_size" in stated else max(n for n in range(1, most + 1) if not hosts % n)
        )
    if "intra_host_bw" in stated:
        # A Topology's figure is what a device achieves in all, and not the rating of one link in a mesh.
        given["links"] = "switched"
    for name in CAPACITIES:
        if isinstance(given.get(name), list) and len(set(given[name])) == 1:
            given[name] = given[name][0]
    shape = {"compute_device": device, "world_size": world_size, "local_world_size": local_world_size}
    machine = validate(
        Machine, Document("topology", _DEFAULTS | _KERNEL_LIMITS.get(device, {}) | given | shape)
    )
    if profile is None:
        return machine
    more: dict[str, Any] = {
        "bare_defaults": tuple(name for name in needed_figures(machine) if name not in given)
    }
    if profile.sweeps and "intra_host_bw" not in stated and machine.pod_ranks > 1:
        more["all_to_all"] = _points(profile.sweeps, profile.sweeps.all_to_all, 1, float, machine)
        more["all_reduce"] = _points(profile.sweeps, profile.sweeps.all_reduce, 2, log2, machine)
    if profile.rates and profile.hbm_mem_bw and "hbm_mem_bw" in stated and not machine.on_cpu:
        more["rates"] = profile.rates.scaled(profile.hbm_mem_bw / machine.hbm_mem_bw)
    if (
        profile.rates
        and (slower := machine.bwd_compute_multiplier / _DEFAULTS["bwd_compute_multiplier"]) != 1
    ):
        more["rates"] = more.get("rates", profile.rates).scaled(slower, only=_BACKWARD_RATES)
    return machine.model_copy(update=more)


def with_cpu_profile(machine: Machine) -> Machine:
    """CPU ranks that have no profile take a measured one, since TorchRec's defaults are a GPU's links.

    A figure that the topology has changed from its default stays.
    """
    if not machine.on_cpu or machine.hardware is not None or machine.rates is not None:
        return machine
    profile = HardwareProfile.preset(_CPU_PRESET)
    assert profile.rates and profile.ddr_mem_bw
    stated = {
        name: value
        for name, value in machine.model_dump(exclude_defaults=True, exclude=_SHAPE).items()
        if value not in (_DEFAULTS.get(name), (_DEFAULTS.get(name),))
    }
    changes: dict[str, Any] = {}
    if "intra_host_bw" in stated:
        changes["all_reduce_bw"] = None
    if "ddr_mem_bw" in stated:
        changes["rates"] = profile.rates.scaled(profile.ddr_mem_bw / machine.ddr_mem_bw)
    return settle(
        "cpu", machine.world_size, machine.local_world_size, stated, profile.model_copy(update=changes)
    )


def needed_figures(machine: Machine) -> list[str]:
    """The figures that bear on this machine's plans."""
    needs = {
        "hbm_cap": not machine.on_cpu,
        "ddr_cap": machine.on_cpu or machine.host_memory,
        "hbm_mem_bw": not machine.on_cpu and machine.rates is None,
        "ddr_mem_bw": machine.on_cpu and machine.rates is None,
        "hbm_to_ddr_mem_bw": machine.host_memory,
        "intra_host_bw": machine.pod_ranks > 1,
        "inter_host_bw": machine.pods > 1,
    }
    return [name for name, is_needed in needs.items() if is_needed]


def _points(
    sweeps: Sweeps,
    by_ranks: Mapping[int, tuple[float, ...]],
    passes: int,
    steps: Callable[[int], float],
    machine: Machine,
) -> tuple[tuple[int, float], ...]:
    """Among n ranks, each sends (n - 1) / n of its buffer in each pass, and there are `steps(n)` steps.

    Between two numbers of ranks that were timed, the times are interpolated. Past the most, each further
    step adds the latency that a step added among those.
    """
    timed = sorted(by_ranks)
    ranks = int(np.clip(machine.pod_ranks, timed[0], timed[-1]))
    sent = passes * (ranks - 1) / ranks * machine.near_bw / sweeps.link_bw
    times = np.array([by_ranks[each] for each in timed]).T
    added = 0.0
    if len(timed) > 1 and machine.pod_ranks > ranks:
        each_step = max(times[0, -1] - times[0, 0], 0) / (steps(timed[-1]) - steps(timed[0]))
        added = each_step * (steps(machine.pod_ranks) - steps(ranks))
    return tuple(
        (max(1, round(size * sent)), significant(float(np.interp(ranks, timed, at_size) + added)))
        for size, at_size in zip(sweeps.sizes, times, strict=True)
    )


def _stated_sizes(host: Topology, name: str) -> list[int | None]:
    stated = stated_arguments(host)
    return list(stated.get("custom_topology_data", {}).get(name) or [stated.get(name)] * host.world_size)
