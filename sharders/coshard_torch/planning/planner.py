"""The drop-in replacement for TorchRec's `EmbeddingShardingPlanner`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan, ShardingPlanner

from coshard.api import Plan
from coshard.errors import CoshardError, InputError, NoPlanError
from coshard.files.document import parse_document
from coshard.plan_file import parse_plan
from coshard.planning.attempt import draft
from coshard.planning.planner import search
from coshard.report.summary import banded_accumulators
from coshard.topology.files import as_profile
from coshard.topology.hardware import HardwareProfile
from coshard.workload.model import Pipeline
from coshard_torch.comm.group import Group
from coshard_torch.planning.collections import (
    DEFAULT_BATCH_SIZE,
    Collection,
    describe,
    find_collections,
    target_of,
)
from coshard_torch.planning.conversion import to_sharding_plan
from coshard_torch.planning.machines import machine_of, reserved


class _Refused(PlannerError, InputError):
    """Code that catches TorchRec's `PlannerError` catches ours too."""


class _Unplanned(PlannerError, NoPlanError):
    pass


class Planner(ShardingPlanner):
    """Built and called like `EmbeddingShardingPlanner`. It plans for the sharders that it is given.

    `topology` is TorchRec's, a `coshard.Topology`, a `Cluster`, or None for the running job's.
    `hardware` is a profile or a preset's name. `dense_ms` and `pipeline` are a workload's; a cache with
    `prefetch_pipeline` implies the prefetching pipeline. After planning, `last_plan` is the `coshard.Plan`.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int | None = None,
        enumerator: Any = None,
        storage_reservation: Any = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: Any = None,
        stats: Any = None,
        constraints: Mapping[str, Any] | None = None,
        debug: bool = True,
        callbacks: Any = None,
        timeout_seconds: int | None = None,
        plan_loader: Any = None,
        *,
        hardware: HardwareProfile | str | None = None,
        dense_ms: float = 0.0,
        pipeline: Pipeline | None = None,
    ) -> None:
        own_search = "Coshard has its own candidates, costs and search"
        unsupported = {
            "enumerator": (enumerator, own_search),
            "proposer": (proposer, own_search),
            "partitioner": (partitioner, own_search),
            "performance_model": (performance_model, own_search),
            "callbacks": (callbacks, own_search),
            "stats": (stats, "save last_plan, and read it with `coshard show`"),
            "timeout_seconds": (timeout_seconds, "the search is bounded by work, so that plans repeat"),
            "plan_loader": (plan_loader, "load a saved plan with coshard_torch.sharding_plan"),
        }
        with _as_planner_errors():
            for name, (value, reason) in unsupported.items():
                if value:
                    raise InputError(f"the argument {name} is not supported: {reason}; remove it")
            self._hardware = as_profile(hardware)
            self._machine = None if topology is None else machine_of(topology, self._hardware)
        self._batch_size = batch_size or DEFAULT_BATCH_SIZE
        self._reservation, self._constraints = storage_reservation, constraints or {}
        self._step = {"dense_ms": dense_ms} | ({"pipeline": pipeline} if pipeline else {})
        self.last_plan: Plan | None = None

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Any:
        """The `ShardingPlan`. It is the same on every rank that is given the same inputs."""
        sharders = get_default_sharders() if sharders is None else sharders
        if not (collections := find_collections(module, sharders)):
            return ShardingPlan({})
        with _as_planner_errors():
            return self._adopt(self._search(module, sharders, collections, None), collections)

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> Any:
        """Plans on the group's rank 0, and shares the plan. If that fails, every rank raises."""
        if not dist.is_initialized():
            raise _Refused("collective_plan needs a running job; call plan() instead")
        sharders = get_default_sharders() if sharders is None else sharders
        group, collections = Group(pg), find_collections(module, sharders)
        if not collections:
            return ShardingPlan({})
        outcome: dict[str, Any] = {}
        cause = None
        if group.rank == 0:
            try:
                outcome["plan"] = self._search(module, sharders, collections, group).to_json()
            except Exception as error:  # Whatever it was, the other ranks must not be left waiting.
                expected = isinstance(error, CoshardError | PlannerError)
                outcome["error"] = str(error) if expected else f"planning failed on rank 0: {error!r}"
                outcome["proved"], cause = getattr(error, "proved", None), error
                outcome["constraints_at_fault"] = getattr(error, "constraints_at_fault", False)
        outcome = group.broadcast_data(outcome)
        with _as_planner_errors():
            if "plan" in outcome:
                return self._adopt(
                    Plan.of(parse_plan(parse_document(outcome["plan"], "plan.json"))), collections
                )
            if outcome["proved"] is None:
                raise InputError(outcome["error"]) from cause
            raise NoPlanError(
                outcome["error"], outcome["proved"], constraints_at_fault=outcome["constraints_at_fault"]
            )

    def _search(
        self, model: nn.Module, sharders: Sequence[Any], collections: list[Collection], group: Group | None
    ) -> Plan:
        machine = self._machine or machine_of(None, self._hardware, group)
        workload = describe(collections, self._batch_size, self._constraints, machine.compute_device)
        machine, reserve = reserved(
            machine, self._reservation, self._batch_size, model, sharders, self._constraints
        )
        wire = next((c.sharder.exchange_dtype for c in collections if c.is_ours), None)
        rules = [{"tables": "*", "column_splits": True}]
        workload = workload.replace(reserve=reserve, exchange_dtype=wire, constraints=rules, **self._step)
        plan = Plan.of(search(draft(workload, machine, target_of(collections))))
        if split := banded_accumulators(plan):
            warnings.warn(
                "as in TorchRec, a column split gives each band its own row-wise Adagrad accumulator, which "
                f"changes the arithmetic of {', '.join(split)}; min_partition can forbid it",
                stacklevel=3,
            )
        return plan

    def _adopt(self, plan: Plan, collections: list[Collection]) -> Any:
        self.last_plan = plan
        return to_sharding_plan(plan, collections, self._constraints)


@contextmanager
def _as_planner_errors() -> Iterator[None]:
    try:
        yield
    except NoPlanError as error:
        kind = PlannerErrorType.INSUFFICIENT_STORAGE if error.proved else PlannerErrorType.PARTITION
        unplanned = _Unplanned(
            str(error), PlannerErrorType.STRICT_CONSTRAINTS if error.constraints_at_fault else kind
        )
        unplanned.proved, unplanned.constraints_at_fault = error.proved, error.constraints_at_fault
        raise unplanned from None
    except InputError as error:
        raise _Refused(str(error), PlannerErrorType.STRICT_CONSTRAINTS) from error.__cause__
