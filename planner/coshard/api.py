"""The one call that makes a plan."""

from __future__ import annotations

from os import PathLike

from coshard.errors import InputError
from coshard.files.text import StrPath
from coshard.plan.model import Plan
from coshard.topology.files import as_profile, read_topology
from coshard.topology.hardware import HardwareProfile
from coshard.topology.machine import Machine
from coshard.topology.settling import resolve
from coshard.topology.topology import Cluster, Topology
from coshard.workload.model import Workload, read_workload
from coshard.workload.table import TargetName


def make_plan(
    workload: Workload | StrPath,
    topology: Topology | Cluster | StrPath,
    *,
    hardware: HardwareProfile | str | None = None,
    target: TargetName = "coshard",
    start_from: Plan | None = None,
    tolerance: float | None = None,
    max_moved: int | None = None,
) -> Plan:
    """Plans a workload, or its file, for a topology, a topology file or a preset's name.

    With `start_from`, as few bytes move as keeps the step within `tolerance` of a fresh plan's, and never
    more than `max_moved`; docs/plan-diffs.md gives the defaults. Raises `InputError` for bad input, and
    `NoPlanError` if the tables were not placed.
    """
    from coshard.planning.attempt import draft
    from coshard.planning.planner import search
    from coshard.planning.replan import replan

    if not isinstance(workload, Workload):
        workload = read_workload(workload)
    blank = draft(workload, _described_machine(topology, hardware), target)
    if start_from is None and max_moved is not None:
        raise InputError("max_moved limits what moves from an old plan; pass start_from too")
    return search(blank) if start_from is None else replan(blank, start_from, tolerance, max_moved).plan


def _described_machine(
    topology: Topology | Cluster | StrPath, hardware: HardwareProfile | str | None
) -> Machine:
    if isinstance(topology, str | PathLike):
        described = read_topology(topology)
        return described.model_copy(update={"hardware": as_profile(hardware) or described.hardware}).machine()
    return resolve(topology, as_profile(hardware))
