"""Measures the running job's machine, and fits the cost model to it."""

import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from coshard.arrays import significant
from coshard.calibration.fit import Timing, fit_rates
from coshard.calibration.probes import probes, smallest_probe
from coshard.cli.console import say
from coshard.plan.model import Plan
from coshard.topology.files import TopologyFile
from coshard.topology.hardware import Calibration, HardwareProfile, Link, Source
from coshard.topology.machine import Machine
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.commands import job
from coshard_torch.commands.measuring import free_memory, measure_collectives, measure_step, slowest_rank_ms
from coshard_torch.diagnostics.samples import scale_for
from coshard_torch.kernels.choice import backend_for

PROBING_SECONDS = 90
# Fewer probes than rates would fit anything.
_FEWEST_PROBES = 28
_COPY_VALUES = 2**24


def calibrated(group: Group, device: str, name: str, seconds: float) -> TopologyFile | None:
    """All ranks call it, and the first gets the result. Steps are timed for about that many `seconds`."""
    local = job.local_world_size(group)
    scale = scale_for(group.device)

    def described(**figures: Any) -> TopologyFile:
        kernel = backend_for(group.device, "auto").name
        kernel += " and fbgemm" * (group.device.type == "cuda" and find_spec("fbgemm_gpu") is not None)
        source = Source(
            origin=f"coshard_torch.calibrate, torch {torch.__version__}, {kernel} kernels", measured=True
        )
        profile = HardwareProfile(name=name, sources=dict.fromkeys(figures, source), **figures)
        return TopologyFile(
            compute_device=device, world_size=local, hosts=group.size // local, hardware=profile
        )

    together(group, lambda: described().machine())
    figures: dict[str, Any] = free_memory(group, local)
    links = measure_collectives(group, local, scale)
    figures |= _link_figures(links, group.size == local) | _memory_bandwidth(group, scale)
    figures |= _host_times(described(**figures).machine(), group)
    measured = _time_probes(described(**figures).machine(), group, scale, seconds)
    if group.rank != 0:
        return None
    fit = fit_rates(measured)
    median, p90 = np.round(np.quantile(fit.errors, [0.5, 0.9]), 4).tolist()
    calibration = Calibration(probes=len(measured), median_error=median, p90_error=p90, collectives=links)
    figures |= _link_figures(links, group.size == local, fit.link_factor)
    return described(**figures, rates=fit.rates, calibration=calibration)


def fit_summary(topology: TopologyFile) -> str:
    assert topology.hardware and topology.hardware.calibration
    fit = topology.hardware.calibration
    return (
        f"over {fit.probes} probes the fit's median error is {fit.median_error:.1%}, "
        f"and 9 in 10 are within {fit.p90_error:.1%}"
    )


def _link_figures(links: dict[str, Link], one_host: bool, slower: float = 1.0) -> dict[str, Any]:
    """A full mesh is recorded as a switch of the same speed, so calibrate at the size that you train at."""
    names = {"all_to_all": "intra_host_bw", "all_to_all_between_hosts": "inter_host_bw"}
    names["all_reduce"] = "all_reduce_bw" if one_host else "inter_host_all_reduce_bw"
    latencies = {"all_to_all": "latency", "all_to_all_between_hosts": "inter_host_latency"}
    figures = {
        figure: significant(links[name].bandwidth / slower) for name, figure in names.items() if name in links
    }
    return figures | {
        figure: significant(links[name].latency * slower)
        for name, figure in latencies.items()
        if name in links
    }


def _host_times(machine: Machine, group: Group) -> dict[str, float]:
    """A step of one sample leaves an accelerator next to idle, so it takes the host's time to issue it."""
    if machine.on_cpu:
        return {}
    plan = smallest_probe(machine)
    word = torch.zeros(1, device=group.device)
    wait_ms = slowest_rank_ms(word.cpu, group)
    overheads = plan.estimate.overheads
    issue_ms = measure_step(plan, group).step - wait_ms * sum(each.waits for each in overheads)
    launch_ms = max(issue_ms, 0) / sum(each.launches + each.collectives for each in overheads)
    return {"launch": significant(launch_ms), "host_wait": significant(wait_ms)}


def _memory_bandwidth(group: Group, scale: float) -> dict[str, float]:
    source, target = torch.ones(2, int(_COPY_VALUES * min(scale, 4)), device=group.device)
    bandwidth = round(2 * source.nbytes / slowest_rank_ms(lambda: target.copy_(source), group))
    if group.device.type == "cpu":
        return {"ddr_mem_bw": bandwidth}
    on_host = source.cpu().pin_memory()
    return {
        "hbm_mem_bw": bandwidth,
        "hbm_to_ddr_mem_bw": round(source.nbytes / slowest_rank_ms(lambda: target.copy_(on_host), group)),
    }


def _time_probes(machine: Machine, group: Group, scale: float, seconds: float) -> list[tuple[Plan, Timing]]:
    measured = []
    start = time.monotonic()
    for plan in probes(machine, scale):
        measured.append((plan, measure_step(plan, group)))
        elapsed = group.broadcast_data(time.monotonic() - start)
        if group.rank == 0 and len(measured) % 25 == 0:
            say(f"timed {len(measured)} probes in {elapsed:.0f} s")
        if elapsed >= seconds and len(measured) >= _FEWEST_PROBES:
            break
    return measured
