"""Says how many bytes a plan lacks, where, and what would make it fit.

Each remedy is planned before it is given.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, floor
from typing import Any

from coshard.cost.loads import Load
from coshard.errors import NoPlanError
from coshard.files.quantities import format_bytes
from coshard.limits import MAX_DEVICES_PER_HOST
from coshard.plan.check import shortages
from coshard.plan.model import Plan
from coshard.planning.attempt import Attempt, can_fit
from coshard.planning.counts import device_counts, fewest, is_hopeless
from coshard.topology.machine import Machine
from coshard.workload.constraints import Constraints

_LOOSEN = "loosen the tables' constraints"
_MIB = 2**20


def no_plan_error(failed: Attempt) -> NoPlanError:
    closest = failed.plan
    machine = failed.plan.machine.describe()
    verdict = (
        f"the tables cannot fit on {machine}"
        if failed.proved
        else f"no plan was found for {machine}, though one may exist"
    )
    sizes = {name: float(cost.held[Load.WEIGHTS :].sum()) for name, cost in closest.estimate.by_table.items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:3]
    remedies = [*_more_devices(closest), *(words for words, changed in _changes(closest) if can_fit(changed))]
    lines = [
        f"{verdict}. In the tightest packing found:",
        *(f"  {shortage}" for shortage in shortages(closest)),
        "  the largest tables are " + ", ".join(f"{name} ({format_bytes(sizes[name])})" for name in largest),
        "Any one of these makes them fit:" if remedies else "No single change that was tried makes them fit.",
        *(f"  - {remedy}" for remedy in remedies),
    ]
    return NoPlanError("\n".join(lines), failed.proved, constraints_at_fault=_LOOSEN in remedies)


def _more_devices(plan: Plan) -> Iterator[str]:
    machine = plan.machine
    if len(machine.hbm_cap) > 1 or len(machine.ddr_cap) > 1:
        return
    per_host = (
        machine.local_world_size if machine.hosts > 1 else machine.devices_per_host or MAX_DEVICES_PER_HOST
    )

    def on(count: int) -> Plan:
        return replace(plan, machine=_resized(machine, min(count, per_host), count))

    counts = [count for count in device_counts(per_host) if count > plan.world_size]
    if count := fewest(
        counts, lambda count: not is_hopeless(on(count), False), lambda count: can_fit(on(count))
    ):
        hosts = f" --hosts {count // per_host}" * (count > per_host)
        yield f"use {count} devices (--world-size {min(count, per_host)}{hosts})"


def _resized(machine: Machine, per_host: int, count: int) -> Machine:
    """A hardware profile gives a host's memory, which more devices in the host do not add to."""
    hosts = count // per_host
    is_shared = machine.hardware is not None and not machine.on_cpu
    ddr_cap = machine.ddr_cap[0] * machine.local_world_size // per_host if is_shared else machine.ddr_cap[0]
    pod_size = max(size for size in range(1, machine.pod_size + 1) if hosts % size == 0)
    return machine.model_copy(
        update={
            "world_size": count,
            "local_world_size": per_host,
            "pod_size": pod_size,
            "ddr_cap": (ddr_cap,),
        }
    )


def _changes(plan: Plan) -> Iterator[tuple[str, Plan]]:
    machine = plan.machine
    workload = plan.workload
    tables = plan.tables.values()
    lack = plan.overflow()

    def with_tables(**fields: Any) -> Plan:
        return replace(
            plan, workload=workload.replace(tables=[t.model_copy(update=fields) for t in workload.tables])
        )

    if any(table.constraints != Constraints() for table in tables) or workload.together:
        free = with_tables(constraints=Constraints(column_splits=True), dense_kernel=False)
        yield _LOOSEN, replace(free, workload=free.workload.replace(constraints=[], together=[]))
    if plan.runner.is_stock:
        yield "use --target coshard, which can cut tables more finely", replace(plan, target="coshard")
    if lack.device.any():
        # A little is added, so that the search need not find the one packing that is this tight.
        needed = 1.01 * float(plan.estimate.device_bytes.max())
        needed += plan.staging_bytes(1.02 * needed)
        size = ceil(needed / (1 - workload.reserve) / _MIB) * _MIB
        larger = machine.model_copy(update={"ddr_cap" if machine.on_cpu else "hbm_cap": (size,)})
        yield f"use devices of {size // _MIB:,} MiB ({format_bytes(size)})", replace(plan, machine=larger)
        if (spare := floor(100 * (1 - needed / machine.device_capacity().min()))) >= 0:
            words = f"lower --reserve, for the dense model, from {workload.reserve:.0%} to {spare}%"
            yield words, replace(plan, workload=workload.replace(reserve=spare / 100))
    if lack.host.any():
        size = (
            ceil(1.01 * (plan.room.host + lack.host).max() * len(lack.host) / plan.world_size / _MIB) * _MIB
        )
        larger = machine.model_copy(update={"ddr_cap": (size,)})
        yield (
            f"give each host {size // _MIB:,} MiB of memory for each device (ddr_cap)",
            replace(plan, machine=larger),
        )
    if workload.inference and not any(table.is_quantised for table in tables):
        yield "store the tables as int8 (data_type)", with_tables(data_type="int8")
    elif any(table.data_type == "fp32" for table in tables):
        yield "store the tables as fp16 (data_type)", with_tables(data_type="fp16")
    if any(table.state_bytes(table.embedding_dim) > 4 for table in tables):
        yield "train with rowwise_adagrad, which has less state", with_tables(optimizer="rowwise_adagrad")
    if any(table.growth for table in tables):
        yield "leave no room for growth", with_tables(growth=0.0)
    buffers = plan.estimate.cost[Load.BUFFERS]
    batch_size = workload.local_batch_size(plan.world_size)
    if smaller := floor(0.95 * batch_size * max(0, 1 - (lack.device / buffers.clip(1)).max())):
        words = f"use a batch of {smaller:,} on each rank (--batch-size), which needs smaller buffers"
        yield words, replace(plan, workload=workload.replace(batch_size=smaller, global_batch_size=None))
