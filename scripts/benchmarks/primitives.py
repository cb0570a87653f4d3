"""Each primitive against the machine's memory bandwidth, and a whole step on one rank by number of threads.

python scripts/benchmarks/primitives.py
"""

import argparse
import statistics
import time

import torch
from common import SHRUNKEN, SKEWS, Inputs, Step, shrunken

import coshard
from coshard import Mesh, Shard
from coshard.placement.layout import Layout, Region
from coshard_torch import comm
from coshard_torch.commands.job import keep_freed_memory, quiet_torchrec
from coshard_torch.commands.measuring import generated_batch
from coshard_torch.commands.model import with_module_names
from coshard_torch.diagnostics.timing import copy_bandwidth, time_calls
from coshard_torch.diagnostics.trial import PRIMITIVES, Case, run_trial
from coshard_torch.kernels.choice import backend_for
from coshard_torch.step.context import BatchShape
from coshard_torch.tables.optimizer import OptimizerSpec

ROUNDS = 9
OF_FIXED_TABLES = [name for name in PRIMITIVES if name not in ("resolve", "renew", "mark")]


def case_of(workload, group):
    """Every table is cut in two by rows, so that each primitive has work to do."""
    tables = list(workload.resolved_tables.values())
    size = workload.batch_size
    layouts = [Layout((Region(Mesh([0, 1]), (Shard(0),)),))] * len(tables)
    features = sum(len(table.pooling_factors) for table in tables)
    shape = BatchShape(tuple(range(features)), (size,) * features)
    optimizer = OptimizerSpec(workload.optimizer, lr=1e-6, eps=1e-3)
    return Case(tables, layouts, optimizer, generated_batch(tables, size, 0, group), shape)


def report_primitives(workloads, group, kernel):
    bandwidth = copy_bandwidth(group.device)
    print(f"A copy moves {bandwidth / 1e6:.1f} GB/s. Below are ms, and the share of that rate")
    print(f"{'model':16}", *(f"{name:>13}" for name in OF_FIXED_TABLES))
    for name, workload in workloads.items():
        calls = run_trial(case_of(workload, group), backend_for(group.device, kernel), group.device, False)
        timed = time_calls(calls, group.device)
        print(
            f"{name:16}",
            *(
                f"{timed[p].ms:8.2f} {timed[p].least_bytes / timed[p].ms / bandwidth:4.2f}"
                for p in OF_FIXED_TABLES
            ),
        )


def report_threads(workloads, group, kernel):
    print(f"{'model':16} {'1 thread, ms':>13} {'2 threads, times as fast (range)':>34}")
    for name, workload in workloads.items():
        plan = with_module_names(coshard.make_plan(workload, coshard.Topology(1, "cpu")))
        step = Step(plan, group, Inputs(plan.workload, group), kernel=kernel)
        times = {1: [], 2: []}
        for threads in [1, 2] * ROUNDS:
            torch.set_num_threads(threads)
            times[threads].append(step.timed(3, warm_up=1))
        ratios = [one / two for one, two in zip(times[1], times[2], strict=True)]
        print(
            f"{name:16} {statistics.median(times[1]):13.1f} "
            f"{statistics.median(ratios):22.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )
    print(f"On 2 threads a copy moves {copy_bandwidth(group.device) / 1e6:.1f} GB/s")


def report_start(workloads, group, kernel):
    began = time.perf_counter()
    workload = next(iter(workloads.values())).replace(batch_size=4)
    workload = workload.replace(tables=workload.tables[:2])
    case = case_of(workload, group)
    layouts = [Layout(case.layouts[0].regions, exchange) for exchange in ("dense", "unique")]
    run_trial(
        Case(**vars(case) | {"layouts": layouts}), backend_for(group.device, kernel), group.device, False
    )
    print(f"The first step, with every kernel compiled or loaded, took {time.perf_counter() - began:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="models whose name contains this")
    parser.add_argument("--ids", choices=SKEWS, default="uniform")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--threads", action="store_true", help="time whole steps on 1 and 2 threads")
    args = parser.parse_args()
    quiet_torchrec()
    keep_freed_memory()
    torch.set_num_threads(1)
    comm.init("cpu")
    workloads = {name: shrunken(name, args.ids) for name in SHRUNKEN if args.only in name}
    report_start(workloads, comm.world(), args.kernel)
    (report_threads if args.threads else report_primitives)(workloads, comm.world(), args.kernel)
    comm.release()


if __name__ == "__main__":
    main()
