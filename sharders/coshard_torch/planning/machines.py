"""Any topology that the drop-in planner is given, as a `Machine`, less a storage reservation."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import Topology as StockTopology
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation

from coshard.errors import InputError
from coshard.topology.files import as_profile
from coshard.topology.hardware import HardwareProfile
from coshard.topology.machine import Machine
from coshard.topology.settling import capacities_of, needed_figures, resolve, settle
from coshard.topology.topology import OPTIONAL_ARGUMENTS, check_device
from coshard.workload.model import DEFAULT_RESERVE
from coshard_torch.comm.group import Group
from coshard_torch.upstream.torchrec import (
    BasicCommsBandwidths,
    CustomTopologyData,
    job_pod_size,
    make_topology,
)


def machine_of(topology: Any, hardware: HardwareProfile | str | None, group: Group | None = None) -> Machine:
    if topology is None:
        return _of_running_job(as_profile(hardware), group)
    return (
        _of_stock(topology, as_profile(hardware))
        if isinstance(topology, StockTopology)
        else resolve(topology, as_profile(hardware))
    )


def stock_topology(machine: Machine, like: str | None = None, given: Any = None) -> Any:
    """`given`, if that is TorchRec's. Else the machine as TorchRec describes it, which knows no NPU."""
    if isinstance(given, StockTopology):
        return given
    hbm, ddr = machine.capacity(0).astype(int).T.tolist()
    # Given a capacity for each rank, TorchRec's enumerator cuts rows by them, even where all are equal.
    by_rank = {
        "custom_topology_data": CustomTopologyData({"hbm_cap": hbm, "ddr_cap": ddr}, machine.world_size)
    }
    figures = {
        name: getattr(machine, name)
        for name, default in OPTIONAL_ARGUMENTS.items()
        if isinstance(default, float)
    }
    return make_topology(
        world_size=machine.world_size,
        compute_device=like or ("cpu" if machine.on_cpu else "cuda"),
        local_world_size=machine.local_world_size,
        pod_size=machine.pod_size,
        **figures | {"hbm_mem_bw": machine.memory_bw, "intra_host_bw": machine.near_bw},
        **by_rank if len({*zip(hbm, ddr, strict=True)}) > 1 else {"hbm_cap": hbm[0], "ddr_cap": ddr[0]},
    )


def placement_of(rank: int, machine: Machine) -> str:
    index = "" if machine.on_cpu else f":{rank % machine.local_world_size}"
    return f"rank:{rank}/{machine.compute_device}{index}"


def default_reservation() -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return HeuristicalStorageReservation(DEFAULT_RESERVE)


def reserved(
    machine: Machine,
    reservation: Any,
    batch_size: int,
    model: Any,
    sharders: Sequence[Any],
    constraints: Mapping[str, Any],
) -> tuple[Machine, float]:
    """The machine and the workload's `reserve` that leave what the reservation leaves."""
    hbm, ddr = machine.capacity(0).astype(int).T.tolist()
    stock = stock_topology(machine)
    left = _capacities(reservation.reserve(stock, batch_size, model, list(sharders), dict(constraints)))
    usable = left["ddr_cap" if machine.on_cpu else "hbm_cap"]
    if min(usable) <= 0:
        raise InputError("storage_reservation leaves no memory for the tables; reserve less")
    if len(set(usable)) == 1 and (machine.on_cpu or left["ddr_cap"] == ddr):
        return machine, max(0.0, math.ceil((1 - (usable[0] + 1) / hbm[0]) * 1e6) / 1e6)
    names = ["ddr_cap"] if machine.on_cpu else list(left)
    return machine.model_copy(update={name: tuple(left[name]) for name in names}), 0.0


def _capacities(topology: Any) -> dict[str, Any]:
    return {
        f"{name}_cap": [int(getattr(d.storage, name)) for d in topology.devices] for name in ("hbm", "ddr")
    }


def _of_stock(topology: Any, profile: HardwareProfile | None) -> Machine:
    """TorchRec's does not record what was given, so whatever differs from a default counts as explicit."""
    check_device(topology.compute_device)
    if type(topology.comms_bandwidths) is not BasicCommsBandwidths:
        raise InputError(
            "the topology's generalized_comms_bandwidths is not supported; give the two bandwidths"
        )
    # The defaults are those of the installed TorchRec, since vendors patch them: Ascend's has 128 GiB.
    unset = make_topology(
        world_size=topology.world_size, compute_device="cpu" if topology.compute_device == "cpu" else "cuda"
    )
    given = _capacities(topology)
    defaults = _capacities(unset)
    for name in (name for name, default in OPTIONAL_ARGUMENTS.items() if isinstance(default, float)):
        given[name] = getattr(topology, name)
        defaults[name] = getattr(unset, name)
    if topology.compute_device == "cpu":
        del given["hbm_cap"]
    # A default gives way to the profile. Without one it is kept, since it may be a vendor's.
    from_profile = (profile.model_dump(exclude_none=True) if profile else {}) | capacities_of(
        profile, topology.local_world_size
    )
    stated = {
        name: value
        for name, value in given.items()
        if not np.allclose(value, defaults[name], rtol=1e-9) or name not in from_profile
    }
    # TorchRec's sharders form their groups by the job's own pods, so a profile's are not assumed.
    stated["pod_size"] = (
        getattr(topology, "intra_group_size", topology.local_world_size) // topology.local_world_size
    )
    machine = settle(topology.compute_device, topology.world_size, topology.local_world_size, stated, profile)
    bare = tuple(
        name
        for name in needed_figures(machine)
        if name not in from_profile and np.allclose(given[name], defaults[name], rtol=1e-9)
    )
    return machine.model_copy(update={"bare_defaults": bare}) if profile else machine


def _of_running_job(profile: HardwareProfile | None, group: Group | None) -> Machine:
    if not dist.is_initialized():
        raise InputError("no job is running to read the topology from; pass topology=")
    group = group or Group()
    stated: dict[str, Any] = {"pod_size": job_pod_size()}
    if group.device.type != "cpu" and (profile is None or profile.hbm_cap is None):
        stated["hbm_cap"] = (
            torch.get_device_module(group.device.type).get_device_properties(group.device).total_memory
        )
    return settle(
        group.device.type, group.size, math.gcd(get_local_size(group.size), group.size), stated, profile
    )
