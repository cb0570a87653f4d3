"""The plan file: JSON with inputs, decisions and estimates apart, and one line for each table."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from coshard.arrays import significant
from coshard.cost.loads import COST_MODEL_REVISION
from coshard.errors import InputError
from coshard.files.document import Document, format_json, format_place, read_document
from coshard.files.schema import NUMBER, WHOLE, Flag, Model, suggest, validate
from coshard.files.text import StrPath
from coshard.plan.layout_data import LayoutData
from coshard.plan.model import Plan, digest_of
from coshard.targets.stated import shard_ranks
from coshard.topology.machine import Machine
from coshard.workload.model import ExchangeDtypeField, Workload
from coshard.workload.table import TargetField

FORMAT = "coshard-plan"


class Inputs(Model):
    target: TargetField = "coshard"
    mix_types: Flag = False
    topology: Machine
    workload: Workload


class Decisions(Model):
    exchange_dtype: ExchangeDtypeField = "fp32"
    tables: dict[str, LayoutData]


class Estimates(Model):
    """For reviewers. On reading, all is worked out again but the bound, which holds for `inputs_digest`."""

    cost_model: str | None = None
    inputs_digest: str | None = None
    step_ms: Annotated[float, NUMBER] | None = None
    lower_bound_ms: Annotated[float, Field(ge=0), NUMBER] | None = None
    gap_percent: Annotated[float, NUMBER] | None = None
    phases: dict[str, Any] = Field(default={})
    ranks: tuple[dict[str, Any], ...] = ()


class PlanFile(Model):
    format_version = 1

    format: Literal["coshard-plan"]
    version: Annotated[int, Field(ge=1), WHOLE]
    inputs: Inputs
    decisions: Decisions
    estimates: Estimates = Estimates()


def format_plan(plan: Plan) -> str:
    estimates = {
        "cost_model": plan.estimate.model.formulas.name,
        "inputs_digest": _inputs_digest(plan),
        "step_ms": plan.step_ms,
        "lower_bound_ms": plan.lower_bound_ms,
        "gap_percent": round(100 * plan.gap, 2),
        "phases": {name: significant(ms) for name, ms in plan.estimate.timeline.phases.items() if ms},
        "ranks": [plan.estimate.rank(rank) for rank in range(plan.world_size)],
    }
    sections = [
        f'"format": "{FORMAT}"',
        f'"version": {PlanFile.format_version}',
        f'"inputs": {format_json(plan.inputs(), depth=3, indent="  ")}',
        f'"decisions": {format_json(plan.decisions(), depth=2, indent="  ")}',
        f'"estimates": {format_json(estimates, depth=2, indent="  ")}',
    ]
    return "{\n  " + ",\n  ".join(sections) + "\n}\n"


class CoverError(InputError):
    """The file is well formed, but its layouts do not cover its tables: for `check`, a true "no"."""


def read_plan(path: StrPath) -> Plan:
    return parse_plan(read_document(path))


def parse_plan(document: Document) -> Plan:
    origin = document.origin
    if not isinstance(document.data, dict) or document.data.get("format") != FORMAT:
        raise InputError(f"{origin}: not a Coshard plan; make one with `coshard plan`")
    file = validate(PlanFile, document)
    tables, machine = file.inputs.workload.resolved_tables, file.inputs.topology
    layouts = {}
    for name in {**file.decisions.tables, **tables}:
        try:
            if name not in tables:
                raise InputError(f"no such table in inputs.workload; {suggest(name, tables)}")
            if name not in file.decisions.tables:
                raise InputError("missing; every table needs a layout")
            layouts[name] = file.decisions.tables[name].layout()
            layouts[name].check(tables[name].shape, machine.world_size, tables[name].pooled)
            if tables[name].options or layouts[name].option is not None:
                shard_ranks(tables[name], layouts[name])
        except InputError as error:
            raise CoverError(f"{origin}: {format_place(('decisions', 'tables', name))}: {error}") from None
    inputs, bound = file.inputs, file.estimates.lower_bound_ms
    parts = inputs.workload, machine, inputs.target, layouts, file.decisions.exchange_dtype, inputs.mix_types
    bound_holds = file.estimates.inputs_digest == _inputs_digest(Plan(*parts))
    return Plan(*parts, known_bound_ms=bound if bound_holds else None)


def _inputs_digest(plan: Plan) -> str:
    """Names the cost model too, so that a bound from an older one is not set against a new step time."""
    return digest_of([plan.inputs(), plan.exchange_dtype, COST_MODEL_REVISION])
