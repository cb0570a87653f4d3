"""The plan that users hold, and the one call that makes it."""

from __future__ import annotations

from dataclasses import fields
from functools import cached_property
from os import PathLike

from coshard.errors import InputError
from coshard.files.text import StrPath, write_text
from coshard.plan import model
from coshard.plan_file import format_plan, read_plan
from coshard.topology.files import as_profile, read_topology
from coshard.topology.hardware import HardwareProfile
from coshard.topology.machine import Machine
from coshard.topology.settling import resolve
from coshard.topology.topology import Cluster, Topology
from coshard.workload.model import Workload, read_workload
from coshard.workload.table import TargetName


class Plan(model.Plan):
    """Get one from `make_plan` or `Plan.load`.

    `step_ms` is the modelled time of a step, and no choice among the tables' candidate layouts is quicker
    than `lower_bound_ms`. To the plain value, this class adds files, and a bound where none is known.
    """

    @classmethod
    def of(cls, plan: model.Plan) -> Plan:
        public = cls(*(getattr(plan, field.name) for field in fields(plan)))
        vars(public).update(vars(plan))
        return public

    @classmethod
    def load(cls, path: StrPath) -> Plan:
        """Reads a plan file, and refuses one whose layouts do not cover its tables."""
        return cls.of(read_plan(path))

    def save(self, path: StrPath) -> None:
        write_text(path, self.to_json())

    def to_json(self) -> str:
        return format_plan(self)

    @cached_property
    def lower_bound_ms(self) -> float:
        if self.known_bound_ms is not None:
            return super().lower_bound_ms
        # The search is imported only when it is needed, since loading its compiled code takes a second.
        from coshard.planning.attempt import lower_bound

        return self.with_bound(lower_bound(self)).lower_bound_ms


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
    return Plan.of(
        search(blank) if start_from is None else replan(blank, start_from, tolerance, max_moved).plan
    )


def _described_machine(
    topology: Topology | Cluster | StrPath, hardware: HardwareProfile | str | None
) -> Machine:
    if isinstance(topology, str | PathLike):
        described = read_topology(topology)
        return described.model_copy(update={"hardware": as_profile(hardware) or described.hardware}).machine()
    return resolve(topology, as_profile(hardware))
