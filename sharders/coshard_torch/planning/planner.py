"""The drop-in replacement for TorchRec's `EmbeddingShardingPlanner`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan, ShardingPlanner

from coshard.errors import CoshardError, InputError, NoPlanError
from coshard.files.document import parse_document
from coshard.files.text import StrPath
from coshard.plan.model import Plan
from coshard.topology.files import as_profile
from coshard.topology.hardware import HardwareProfile
from coshard.workload.model import Pipeline, Workload, read_workload
from coshard_torch.comm.group import Group
from coshard_torch.planning.collections import (
    DEFAULT_BATCH_SIZE,
    TableKey,
    collections_to_shard,
    find_collections,
    with_only,
)
from coshard_torch.planning.conversion import to_sharding_plan
from coshard_torch.planning.machines import default_reservation, machine_of
from coshard_torch.planning.request import Request, Wishes
from coshard_torch.planning.unsharded import passing_over


class _Refused(PlannerError, InputError):
    """Code that catches TorchRec's `PlannerError` catches ours too."""


class _Unplanned(PlannerError, NoPlanError):
    pass


class Planner(ShardingPlanner):
    """Built and called like `EmbeddingShardingPlanner`. It plans for the sharders that it is given.

    `topology` is TorchRec's, a `coshard.Topology`, a `Cluster`, or None for the running job's.
    `hardware` is a profile or a preset's name. `dense_ms`, `pipeline` and `micro_batches` are a
    workload's, so `batch_size` is that of all micro-batches together. A cache with `prefetch_pipeline`
    implies the prefetching pipeline. After planning, `last_plan` is the `coshard.Plan`.

    `start_from` is the plan that runs now: a `ShardingPlan`, a `coshard.Plan` or its file. The new plan stays
    close to it, and the checkpoints that were saved under it still load. `workload` is a `coshard.Workload`
    or its file, and gives the tables their measured skew and pooling.

    Cutting a table's columns changes what a row-wise optimizer does. So it is done only where the
    constraints or `start_from` ask for it, or with `column_splits`.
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
        micro_batches: int | None = None,
        start_from: Any = None,
        workload: Workload | StrPath | None = None,
        column_splits: bool = False,
    ) -> None:
        unsupported = {
            "performance_model": (performance_model, "Coshard judges a plan by its own timeline"),
            "callbacks": (callbacks, "last_plan would no longer be the plan that runs"),
            "timeout_seconds": (timeout_seconds, "the search is bounded by work, so that plans repeat"),
            "plan_loader": (plan_loader, "load a saved plan with coshard_torch.sharding_plan"),
        }
        with _as_planner_errors():
            for name, (value, reason) in unsupported.items():
                if value:
                    raise InputError(f"the argument {name} is not supported: {reason}; remove it")
            self._hardware = as_profile(hardware)
            self._machine = None if topology is None else machine_of(topology, self._hardware)
            measured = (
                workload if workload is None or isinstance(workload, Workload) else read_workload(workload)
            )
        replaced = [
            name for name, value in {"proposer": proposer, "partitioner": partitioner}.items() if value
        ]
        if replaced and not (dist.is_initialized() and dist.get_rank()):
            names = " and the ".join(replaced)
            warnings.warn(
                f"Coshard's own search takes the place of the {names}, which it does not use", stacklevel=2
            )
        step = {"dense_ms": dense_ms, "pipeline": pipeline, "micro_batches": micro_batches}
        self._wishes = Wishes(
            topology,
            batch_size or DEFAULT_BATCH_SIZE,
            constraints or {},
            enumerator,
            storage_reservation or default_reservation(),
            stats if isinstance(stats, list) else [stats] * (stats is not None),
            debug,
            start_from,
            measured,
            column_splits,
            {name: value for name, value in step.items() if value},
        )
        self.last_plan: Plan | None = None
        self._selected_options: Callable[[], list[Any]] = list

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Any:
        """The `ShardingPlan`. It is the same on every rank that is given the same inputs."""
        sharders = get_default_sharders() if sharders is None else sharders
        with _as_planner_errors():
            return self._adopt(*self._search(module, sharders, None), module, sharders)

    def collective_plan(
        self, module: nn.Module, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> Any:
        """Plans on the group's rank 0, and shares the plan. If that fails, every rank raises."""
        if not dist.is_initialized():
            raise _Refused("collective_plan needs a running job; call plan() instead")
        sharders = get_default_sharders() if sharders is None else sharders
        group = Group(pg)
        outcome: dict[str, Any] = {}
        cause = None
        if group.rank == 0:
            try:
                plan, stated = self._search(module, sharders, group)
                # As in TorchRec, a sharder's own entries travel pickled, since they may be of any class.
                outcome = {"plan": plan and plan.to_json(), "stated": stated}
            except Exception as error:  # Whatever it was, the other ranks must not be left waiting.
                expected = isinstance(error, CoshardError | PlannerError)
                outcome["error"] = str(error) if expected else f"planning failed on rank 0: {error!r}"
                outcome["proved"] = getattr(error, "proved", None)
                cause = error
                outcome["constraints_at_fault"] = getattr(error, "constraints_at_fault", False)
        shared = [outcome]
        dist.broadcast_object_list(shared, group.to_world_rank(0), group.process_group, group.device)
        (outcome,) = shared
        with _as_planner_errors():
            if "error" not in outcome:
                plan = outcome["plan"] and Plan.from_document(parse_document(outcome["plan"], "plan.json"))
                return self._adopt(plan, outcome["stated"], module, sharders)
            if outcome["proved"] is None:
                raise InputError(outcome["error"]) from cause
            raise NoPlanError(
                outcome["error"], outcome["proved"], constraints_at_fault=outcome["constraints_at_fault"]
            )

    def get_selected_options(self) -> list[Any]:
        """The last plan as TorchRec's `ShardingOption`s. As there, only the rank that planned has them."""
        return self._selected_options()

    def get_search_space(self) -> None:
        """Coshard's candidates are not `ShardingOption`s; `coshard explain` lists them."""

    def _search(
        self, model: nn.Module, sharders: Sequence[Any], group: Group | None
    ) -> tuple[Plan | None, dict[TableKey, Any]]:
        """The plan, and the entries of the tables that were enumerated. There is no plan without tables."""
        self._selected_options = list
        if not find_collections(model, sharders):
            return None, {}
        request = Request(
            self._wishes, model, sharders, self._machine or machine_of(None, self._hardware, group)
        )
        if not request.collections:
            return None, {}
        plan = request.plan()
        request.report(plan)
        self._selected_options = partial(request.selected_options, plan)
        return plan, request.stated_entries(plan)

    def _adopt(
        self, plan: Plan | None, stated: dict[TableKey, Any], model: nn.Module, sharders: Sequence[Any]
    ) -> Any:
        self.last_plan = plan
        unsharded = plan.workload.unsharded if plan else ()
        collections = collections_to_shard(model, passing_over(unsharded, model, sharders))
        if plan is None:
            return ShardingPlan({})
        if self._wishes.enumerator is not None:
            paths = {name: table.module or "" for name, table in plan.tables.items()}
            planned = {(path, name.removeprefix(f"{path}.")) for name, path in paths.items()}
            collections = with_only(collections, planned)
        return to_sharding_plan(plan, collections, stated)


@contextmanager
def _as_planner_errors() -> Iterator[None]:
    try:
        yield
    except NoPlanError as error:
        kind = PlannerErrorType.INSUFFICIENT_STORAGE if error.proved else PlannerErrorType.PARTITION
        unplanned = _Unplanned(
            str(error), PlannerErrorType.STRICT_CONSTRAINTS if error.constraints_at_fault else kind
        )
        unplanned.proved = error.proved
        unplanned.constraints_at_fault = error.constraints_at_fault
        raise unplanned from None
    except InputError as error:
        raise _Refused(str(error), PlannerErrorType.STRICT_CONSTRAINTS) from error.__cause__
