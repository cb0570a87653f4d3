"""Our planner against TorchRec's on 20 cases, both for stock sharders, judged by TorchRec's estimators.

python scripts/benchmarks/planning.py [--only WORD] [--fresh] [--targets]
"""

import argparse
import json
import logging
import math
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

from common import WORKLOADS
from judge import critical_ms, meta_model, pooling_constraints, torchrec_loads, torchrec_options
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.sharding_plan import get_default_sharders

import coshard
import coshard_torch

GIB = 1024**3
RESERVE = 0.15


def judged(planner, workload, topology):
    """The slowest rank's ms and the critical path's by TorchRec's estimators, and the seconds that
    planning took.
    """
    model = meta_model(workload)
    constraints = pooling_constraints(workload)
    reservation = FixedPercentageStorageReservation(RESERVE)
    began = time.perf_counter()
    built = planner(topology, workload.batch_size, storage_reservation=reservation, constraints=constraints)
    plan = built.plan(model, get_default_sharders())
    seconds = time.perf_counter() - began
    ms, hbm, ddr = torchrec_loads(plan, model, topology, workload.batch_size, constraints).max(axis=0)
    if hbm > (1 - RESERVE) * topology.devices[0].storage.hbm or ddr > topology.devices[0].storage.ddr:
        raise SystemExit(f"{type(built).__name__}'s plan for {workload.name} does not fit")
    return ms, critical_ms(torchrec_options(plan, model, topology, workload.batch_size, constraints)), seconds


def against_torchrec(case, workload, topology, fresh):
    """Without `fresh`, TorchRec's prices are those recorded in cases.json."""
    # TorchRec's planner cuts columns under a row-wise optimizer too, so ours may.
    planner = partial(coshard_torch.Planner, column_splits=True)
    ours, critical, seconds = judged(planner, workload, topology)
    known = case["torchrec_ms"]
    recorded = known["default"], known.get("default_critical", math.nan), None
    default, their_critical, their_seconds = (
        judged(EmbeddingShardingPlanner, workload, topology) if fresh else recorded
    )
    row = {
        "default/ours": default / ours,
        "critical": their_critical / critical,
        "tuned/ours": known["tuned"] / ours,
        "ours/best": ours / case["best_ms"],
    }
    row |= {"ours/floor": ours / known["floor"], "our seconds": seconds}
    return row | ({"their seconds": their_seconds} if fresh else {})


def across_targets(case, workload, topology, fresh):
    """Both targets under our own cost model, which an empty hardware profile selects."""
    times = {}
    for target, sharders in (("torchrec", get_default_sharders()), ("coshard", coshard_torch.sharders())):
        options = {
            "storage_reservation": FixedPercentageStorageReservation(RESERVE),
            "constraints": pooling_constraints(workload),
        }
        planner = coshard_torch.Planner(
            topology, workload.batch_size, hardware=coshard.HardwareProfile(), **options
        )
        planner.plan(meta_model(workload), sharders)
        times[f"{target} ms"] = planner.last_plan.step_ms
    return times | {"ratio": times["torchrec ms"] / times["coshard ms"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose name contains this")
    parser.add_argument("--fresh", action="store_true", help="run TorchRec's default planner too (slow)")
    parser.add_argument("--targets", action="store_true", help="compare our two targets instead (modelled)")
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    rows = []
    for case in json.loads(Path(__file__).with_name("cases.json").read_text()):
        if args.only not in case["name"]:
            continue
        workload = coshard.Workload.load(WORKLOADS / case["workload"])
        topology = Topology(
            case["world_size"], "cuda", case["hbm_gib"] * GIB, local_world_size=case.get("local_world_size")
        )
        rows.append(
            (across_targets if args.targets else against_torchrec)(case, workload, topology, args.fresh)
        )
        if len(rows) == 1:
            print(" " * 24, *(f"{name:>13}" for name in rows[0]))
        print(f"{case['name']:24}", *(f"{value:13.3f}" for value in rows[-1].values()), flush=True)
    columns = [[row[name] for row in rows if not math.isnan(row[name])] or [math.nan] for name in rows[0]]
    for summary in (median, min, max):
        print(f"{summary.__name__:24}", *(f"{summary(column):13.3f}" for column in columns))


if __name__ == "__main__":
    main()
