"""The search: its gaps on hosts and clusters, its speed, and its plans beside MLPerf's steps.

python scripts/benchmarks/search.py [gaps] [presets] [mixed] [speed] [mlperf] [--hosts 2,4] [--only WORD]
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import coshard
from coshard.planning.attempt import attempt, draft
from coshard.review.explain import explain
from coshard.topology.files import read_preset
from coshard.topology.presets import preset_names

WORKLOADS = Path(__file__).parents[2] / "examples" / "workloads"
# A preset, its hosts, the global batch, and the least and the most ms of HugeCTR's whole step among the
# entries in mlcommons/training_results v3.0 to v5.1 (Apache-2.0), as derived from their logs' timestamps.
MLPERF = [
    ("a100-80gb", 1, 55_296, 7.15, 7.15),
    ("h100", 1, 55_296, 3.53, 3.85),
    ("h200", 1, 55_296, 3.24, 3.41),
    ("b200", 1, 55_296, 2.13, 2.33),
    ("b300", 1, 55_296, 2.24, 2.24),
    ("l40s", 1, 55_296, 20.29, 20.29),
    ("h100", 8, 135_168, 2.36, 2.96),
    ("gb200", 16, 135_168, 1.43, 1.43),
]


def load(name):
    return coshard.Workload.load(WORKLOADS / f"{name}.json")


def planned(workload, preset, hosts, target="coshard"):
    """The plan, or None if it does not fit, and the seconds that it took."""
    began = time.perf_counter()
    found = attempt(draft(workload, read_preset(preset).machine(hosts=hosts), target))
    return found.plan if found.fits else None, time.perf_counter() - began


def best_single_change(plan):
    """How much quicker the step gets by the best runner-up of any of the ten costliest tables."""
    costliest = sorted(plan.tables, key=lambda name: -plan.estimate.ms_of(plan.estimate.by_table[name]))[:10]
    others = [each.step_ms for name in costliest for each in explain(plan, name).runners_up if each.fits]
    return 1 - min([plan.step_ms, *others]) / plan.step_ms


def gaps(args):
    for name in (
        name for name in ("ads_120", "hugectr_7", "mlperf_dcnv2", "mlperf_dlrmv4") if args.only in name
    ):
        found = []
        for hosts in map(int, args.hosts.split(",")):
            workload = load(name) if args.target == "coshard" else load(name).replace(exchange_dtype="fp32")
            plan, seconds = planned(workload, "h100", hosts, args.target)
            if plan:
                found.append(plan.gap)
                gain = f"runner-up {best_single_change(plan):.1%} quicker" if args.explain else ""
                print(
                    f"{name:14} {hosts:3} hosts {plan.step_ms:8.3f} ms,",
                    f"gap {plan.gap:5.1%}, {seconds:4.1f} s",
                    gain,
                    flush=True,
                )
        if found:
            print(
                f"{name}: median gap {statistics.median(found):.1%},",
                f"range {min(found):.1%} to {max(found):.1%}",
            )


def presets(args):
    """Every example workload on one host of every preset that holds it."""
    found = []
    paths = [*sorted(WORKLOADS.iterdir()), WORKLOADS.parent / "shop.yaml"]
    for path in (path for path in paths if args.only in path.stem):
        workload = coshard.Workload.load(path)
        plans = {preset: planned(workload, preset, 1, args.target)[0] for preset in preset_names()}
        its_gaps = {preset: plan.gap for preset, plan in plans.items() if plan}
        found += its_gaps.values()
        if its_gaps:
            worst = max(its_gaps, key=its_gaps.get)
            print(
                f"{path.stem:16} fits {len(its_gaps):2}; at most {its_gaps[worst]:5.1%}, on {worst}",
                flush=True,
            )
    spread = f"median gap {statistics.median(found):.1%}, range {min(found):.1%} to {max(found):.1%}"
    print(f"{len(found)} plans: {spread}")


def mixed(args):
    """Many unlike tables on more ranks than there are tables, which leaves each rank a few large pieces."""
    for seed in range(3):
        rng = random.Random(seed)
        tables = [
            {
                "name": f"t{number}",
                "num_embeddings": round(100 * 300_000 ** rng.random()),
                "embedding_dim": rng.choice([16, 32, 64, 128]),
                "pooling_factors": [rng.choice([1, 1, 5, 30])],
            }
            for number in range(510)
        ]
        plan, seconds = planned(coshard.Workload(batch_size=2048, tables=tables), "h100", 80, args.target)
        print(f"510 tables on 640 ranks, seed {seed}: gap {plan.gap:.1%}, {seconds:.0f} s", flush=True)


def speed(args):
    cases = [
        ("mlperf_dcnv2", 1, 5),
        ("criteo_terabyte", 1, 5),
        ("mlperf_dcnv2", 1024, 1),
        ("nvidia_colossal", 64, 3),
    ]
    for name, hosts, repeats in cases:
        times = [planned(load(name), "h100", hosts)[1] for _ in range(repeats)]
        print(
            f"{name:16} {8 * hosts:5} ranks: median {statistics.median(times):.2f} s,",
            f"range {min(times):.2f} to {max(times):.2f}",
        )


def mlperf(args):
    """MLPerf's ids are skewed, by an amount that is not published. So both kinds are planned."""
    for preset, hosts, batch_size, least, most in MLPERF:
        uniform = load("mlperf_dcnv2").replace(
            batch_size=None, global_batch_size=batch_size, exchange_dtype="fp16"
        )
        skewed = uniform.replace(
            tables=[dict(table) | {"access": {"zipf": 1.05, "shuffled": True}} for table in uniform.tables]
        )
        ours = (f"{planned(each, preset, hosts)[0].step_ms:6.2f}" for each in (uniform, skewed))
        print(
            f"{hosts:2} hosts of {preset:10} MLPerf {least:.2f} to {most:.2f} ms; ours, uniform and skewed:",
            *ours,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=["gaps", "speed", "mlperf"])
    parser.add_argument("--hosts", default="2,3,4,5,6,7,8")
    parser.add_argument("--only", default="", help="workloads whose name contains this")
    parser.add_argument("--target", default="coshard", choices=["coshard", "torchrec"])
    parser.add_argument("--explain", action="store_true", help="also look for quicker runners-up")
    args = parser.parse_args()
    # The first search loads or compiles its code, which is not what is timed.
    planned(load("taobao"), "h100", 1)
    for benchmark in (gaps, presets, mixed, speed, mlperf):
        if benchmark.__name__ in args.benchmarks:
            benchmark(args)


if __name__ == "__main__":
    main()
