"""Our step between hosts, against that of a TorchRec that is told the links' speed, and against our model.

scripts/benchmarks/slow-links 2 2 200 python -m coshard_torch.calibrate -o cluster.json
scripts/benchmarks/slow-links 2 2 200 python scripts/benchmarks/cluster.py --topology cluster.json
"""

import argparse
import statistics
from dataclasses import replace

from common import SKEWS, Inputs, Step, shrunken, start
from judge import meta_model, pooling_constraints
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders

import coshard
import coshard_torch
from coshard_torch import comm
from coshard_torch.commands.model import with_module_names

MODELS = ("mlperf_dcnv2", "criteo_terabyte", "nvidia_tiny")
# On a CPU, TorchRec's planner offers no row splits. So it is also asked as if the ranks were GPUs.
DEVICES = ("cpu", "cuda")


def torchrec_layouts(plan, device):
    machine = plan.machine
    model = meta_model(plan.workload)
    figures = {
        name: getattr(machine, name) for name in ("local_world_size", "intra_host_bw", "inter_host_bw")
    }
    memory = dict.fromkeys(("hbm_mem_bw", "ddr_mem_bw"), machine.ddr_mem_bw)
    given = {
        "topology": Topology(machine.world_size, device, **figures, **memory),
        "batch_size": plan.workload.batch_size,
        "constraints": pooling_constraints(plan.workload),
    }
    stock = EmbeddingShardingPlanner(**given).plan(model, get_default_sharders())
    return coshard_torch.import_plan(stock, model, **given).layouts


def race(plans, group, rounds):
    """Each plan's ms in each round, taken in turns."""
    inputs = Inputs(plans[0].workload, group)
    steps = [Step(plan, group, inputs) for plan in plans]
    return list(zip(*([step.timed(1) for step in steps] for _ in range(1 + rounds)), strict=True))


def spread(values, form):
    return f"median {statistics.median(values):{form}}, range {min(values):{form}} to {max(values):{form}}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args, group, say = start(parser)
    say(f"{'':26} {'stock ms':>15} {'ours':>7} {'modelled':>9} {'times as fast':>14}  same layouts")
    speedups = {ids: [] for ids in SKEWS}
    errors = []
    for name in (name for name in MODELS if args.only in name):
        theirs = []
        for ids in SKEWS:
            ours = with_module_names(coshard.make_plan(shrunken(name, ids), args.topology))
            theirs = theirs or [torchrec_layouts(ours, device) for device in DEVICES]
            stock = [replace(ours, target="torchrec", layouts=layouts) for layouts in theirs]
            same = replace(stock[-1], target="coshard")
            *stock_ms, ours_ms, same_ms = (
                statistics.median(each[1:]) for each in race([*stock, ours, same], group, args.rounds)
            )
            speedups[ids].append(min(stock_ms) / ours_ms)
            errors += [abs(ours.step_ms / ours_ms - 1), abs(same.step_ms / same_ms - 1)]
            say(
                f"{name + ', ' + ids:26} {stock_ms[0]:7.0f} {stock_ms[1]:7.0f}",
                f"{ours_ms:7.0f} {ours.step_ms:9.0f}",
                f"{speedups[ids][-1]:14.2f}   {same_ms:.0f} / {same.step_ms:.0f}",
            )
    for ids, ratios in speedups.items():
        say(f"With {ids} ids, times as fast as the better TorchRec plan:", spread(ratios, ".2f"))
    say("The model's error on the plans that the search picks:", spread(errors[::2], ".1%"))
    say("The model's error on all plans:", spread(errors, ".1%"))
    comm.release()


if __name__ == "__main__":
    main()
