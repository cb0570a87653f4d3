"""The plan file: JSON with inputs, decisions and estimates apart, and one line for each table."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from coshard.errors import InputError
from coshard.files.document import Document, format_json, format_place
from coshard.files.schema import NUMBER, WHOLE, Flag, Model, suggest, validate
from coshard.placement.layout import Layout
from coshard.plan.layout_data import LayoutData
from coshard.targets.stated import shard_ranks
from coshard.topology.machine import Machine
from coshard.workload.codecs import ExchangeDtypeField
from coshard.workload.model import Workload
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


def format_plan(inputs: object, decisions: object, estimates: object) -> str:
    sections = [
        f'"format": "{FORMAT}"',
        f'"version": {PlanFile.format_version}',
        f'"inputs": {format_json(inputs, depth=3, indent="  ")}',
        f'"decisions": {format_json(decisions, depth=2, indent="  ")}',
        f'"estimates": {format_json(estimates, depth=2, indent="  ")}',
    ]
    return "{\n  " + ",\n  ".join(sections) + "\n}\n"


class CoverError(InputError):
    """The file is well formed, but its layouts do not cover its tables: for `check`, a true "no"."""


def parse_plan(document: Document) -> tuple[PlanFile, dict[str, Layout]]:
    origin = document.origin
    if not isinstance(document.data, dict) or document.data.get("format") != FORMAT:
        raise InputError(f"{origin}: not a Coshard plan; make one with `coshard plan`")
    file = validate(PlanFile, document)
    tables = file.inputs.workload.resolved_tables
    machine = file.inputs.topology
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
    return file, layouts
