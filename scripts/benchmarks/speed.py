"""Our embedding step against stock TorchRec's, in alternation, with stock against itself as the control.

torchrun --standalone --nproc-per-node 2 scripts/benchmarks/speed.py --topology CALIBRATED_FILE
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import SHRUNKEN, SKEWS, Inputs, Step, peak_bytes, shrunken, start
from judge import meta_model, pooling_constraints
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders

import coshard
import coshard_torch
from coshard_torch import comm
from coshard_torch.commands.model import with_module_names

# For the host's time: a model, and how many of its tables to take.
AT_4_SAMPLES = [("criteo_terabyte", 13), ("criteo_terabyte", 26), ("hugectr_510", 510)]


def torchrec_plan(workload, group, cache):
    """TorchRec's default plan. It takes minutes for 510 tables, so it is kept."""
    if group.rank == 0 and not cache.exists():
        model = meta_model(workload)
        given = {
            "topology": Topology(world_size=group.size, compute_device=group.device.type),
            "batch_size": workload.batch_size,
            "constraints": pooling_constraints(workload),
        }
        stock = EmbeddingShardingPlanner(**given).plan(model, get_default_sharders())
        coshard_torch.import_plan(stock, model, **given).save(cache)
    group.barrier()
    return coshard.Plan.load(cache)


def plans_of(workload, topology, group, folder):
    ours = with_module_names(coshard.make_plan(workload, topology))
    # TorchRec's planner takes no skew, so one plan of its serves for both kinds of ids.
    shape = f"{len(workload.tables)}x{workload.batch_size}-{group.size}"
    theirs = torchrec_plan(ours.workload, group, folder / f"{workload.name}-{shape}.json")
    stock = replace(ours, target="torchrec", layouts=theirs.layouts)
    return {"stock": stock, "control": stock, "same": replace(stock, target="coshard"), "ours": ours}


def race(plans, group, rounds, measure):
    """For each arm, stock's time over its own in each round; and stock's median ms."""
    inputs = Inputs(plans["ours"].workload, group)
    steps = {arm: Step(plan, group, inputs) for arm, plan in plans.items()}
    times = {arm: [] for arm in steps}
    for number in range(1 + rounds):
        order = list(steps)[number % len(steps) :] + list(steps)[: number % len(steps)]
        for arm in order:
            times[arm].append(measure(steps[arm]))
    ratios = {arm: [a / b for a, b in zip(times["stock"], times[arm], strict=True)][1:] for arm in times}
    return ratios, statistics.median(times["stock"][1:])


def spread(ratios):
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:8.2f} ({low:.2f}-{high:.2f})"


def report_times(plans, group, rounds, say):
    say(f"{'model':16} {'stock ms':>9} {'control':>20} {'same layouts':>20} {'our plan':>20}")
    speedups = []
    for name, arms in plans.items():
        ratios, stock_ms = race(arms, group, rounds, lambda step: step.timed(3))
        speedups.append(statistics.median(ratios["ours"]))
        say(f"{name:16} {stock_ms:9.1f}", *(spread(ratios[arm]) for arm in ("control", "same", "ours")))
    say(
        f"Times as fast as stock, with quartiles. Our plan: geometric mean "
        f"{statistics.geometric_mean(speedups):.2f}, median {statistics.median(speedups):.2f}"
    )


def report_host_times(args, group, say):
    say(f"{'tables':>6} {'stock ms':>9} {'control':>20} {'same layouts':>20} {'our plan':>20}")
    for name, count in AT_4_SAMPLES:
        workload = shrunken(name, "uniform")
        workload = workload.replace(tables=workload.tables[:count], batch_size=4)
        plans = plans_of(workload, args.topology, group, args.cache)
        ratios, stock_ms = race(
            plans, group, args.rounds, lambda step: step.timed(20, clock=time.thread_time)
        )
        shares = {arm: [1 / ratio for ratio in each] for arm, each in ratios.items()}
        say(f"{count:6} {stock_ms:9.2f}", *(spread(shares[arm]) for arm in ("control", "same", "ours")))
    say("The main thread's CPU time for a step of 4 samples, as a share of stock's, with quartiles")


def report_memory(plans, group, say):
    say(f"{'model':16} {'stock':>14} {'same layouts':>14} {'our plan':>14}")
    for name, arms in plans.items():
        inputs = Inputs(arms["ours"].workload, group)
        peaks = [
            peak_bytes(partial(Step, arms[arm], group, inputs), group) for arm in ("stock", "same", "ours")
        ]
        say(f"{name:16}", *(f"{max(each) >> 20:7}/{sum(each) >> 20:6}" for each in peaks))
    say("Peak MiB on the fullest rank / on all ranks")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--cache", type=Path, default=Path("out/torchrec-plans"))
    parser.add_argument("--ids", choices=SKEWS, help="only this kind of ids")
    parser.add_argument("--host", action="store_true", help="measure the host's time at 4 samples a batch")
    args, group, say = start(parser)
    if args.host:
        report_host_times(args, group, say)
    for ids in [] if args.host else [args.ids] if args.ids else SKEWS:
        say(f"With {ids} ids")
        chosen = {name: shrunken(name, ids) for name in SHRUNKEN if args.only in name}
        plans = {name: plans_of(each, args.topology, group, args.cache) for name, each in chosen.items()}
        if args.memory:
            report_memory(plans, group, say)
        else:
            report_times(plans, group, args.rounds, say)
    comm.release()


if __name__ == "__main__":
    main()
