"""The cost model against fbgemm's published times, with each source left out of its own fit.

python scripts/benchmarks/published.py [--rows] [--no-torchrec]

Each time is priced as a user would: a workload is planned for one GPU, and its phase is read. The rates that
are printed last are fitted to all sources, and are those of the preset `h100`.
"""

import argparse
import logging
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
from fbgemm_timings import SOURCES, WIDTH_SWEEP

import coshard
from coshard.report.summary import summarize
from coshard.topology.settling import resolve
from coshard.workload.optimizers import TimedOptimizer

H100 = coshard.HardwareProfile.preset("h100")
BYTE_MS = 1 / H100.hbm_mem_bw
# A fit starts from these, which come from the data sheet and from no timing. It leaves them only as far as
# the times demand, so a figure of which the other sources say nothing stays as it is here.
OF_THE_DEVICE = {
    "kernel_call": 0.01,
    "sort_call": 0.1,
    "lookup_id": 64 * BYTE_MS,
    "lookup_byte": BYTE_MS / 2,
    "write_byte": BYTE_MS,
    "update_id": 256 * BYTE_MS,
    "update_byte": BYTE_MS / 2,
    "row_byte": 2 * BYTE_MS,
}
OF_THE_HOST = {
    "cache_row": 512 / 63e6,
    "host_read_share": 1.0,
    "hbm_to_ddr_mem_bw": 63e6,
}
PULL_OF_THE_GUESS = 0.1
# Errors beyond this share count by their size and not by its square, so that one odd time decides nothing.
SMALL_ERROR = 0.05
ROUNDS = 25
# Some of the benchmarks' tables are larger than their GPU's memory allows for, which is not at issue here.
ONE_GPU = coshard.Topology(1, "cuda", hbm_cap=2**40)


def profile(preset, figures):
    """The preset as it would be if the H100 had these figures."""
    rates = H100.rates.model_dump()
    for name, value in figures.items():
        if name in rates:
            rates[name] = (
                dict.fromkeys(get_args(TimedOptimizer), value) if isinstance(rates[name], dict) else value
            )
    # A byte that goes to or from memory costs the same, whether it is a row's, a vector's or a gradient's.
    # Each read is paid for as if from the processor's cache, so a first read adds only the rest.
    rates["miss_byte"] = max(figures["write_byte"] - figures["lookup_byte"], 0)
    rates["gradient_byte"] = max(figures["write_byte"] - figures["update_byte"], 0)
    own = coshard.HardwareProfile.preset(preset)
    changes = {
        "rates": own.rates_from(H100.model_copy(update={"rates": type(H100.rates)(**rates)})),
        "hbm_to_ddr_mem_bw": own.hbm_to_ddr_mem_bw * figures["hbm_to_ddr_mem_bw"] / H100.hbm_to_ddr_mem_bw,
    }
    return own.model_copy(update=changes)


@cache
def planned(timed):
    return coshard.make_plan(timed.workload(), ONE_GPU, hardware=timed.preset)


def measured(rows):
    return np.array([ms for timed in rows for ms in (timed.lookup_ms, timed.update_ms) if ms])


def modelled(rows, figures=None):
    """In the order of `measured`. Without `figures`, it is by the presets as they are."""
    presets = {timed.preset for timed in rows}
    machines = {name: resolve(ONE_GPU, profile(name, figures)) for name in presets} if figures else None
    found = []
    for timed in rows:
        if machines:
            # The constraints leave one layout, so other rates need no new search.
            phases = replace(planned(timed), machine=machines[timed.preset]).estimate.timeline.phases
        else:
            phases = summarize(planned(timed))["phases"]
        found += [phases["lookup"], phases["update"]][: 1 + bool(timed.update_ms)]
    return np.array(found)


def on_the_same_scale(found, rows):
    """For a GPU that is not known."""
    return found / np.exp(np.median(np.log(found / measured(rows))))


def fit(rows, sweep):
    """The device's figures come from tables in its memory, and then the host's from the others."""
    device = fit_some(OF_THE_DEVICE, OF_THE_HOST, [timed for timed in rows if timed.cache is None], sweep)
    return fit_some(OF_THE_HOST, device, [timed for timed in rows if timed.cache is not None], [])


def fit_some(guesses, known, rows, sweep):
    """The figures with the least sum of errors in the logarithm, by reweighted steps of Gauss and Newton."""

    def figures_at(moves):
        values = np.array(list(guesses.values())) * np.exp(moves)
        return known | dict(zip(guesses, values.tolist(), strict=True))

    def errors_at(moves):
        errors = np.log(modelled(rows, figures_at(moves)) / measured(rows))
        if not sweep:
            return errors
        shape = np.log(modelled(sweep, figures_at(moves)) / measured(sweep))
        return np.append(errors, shape - shape.mean())

    moves = np.zeros(len(guesses))
    units = np.eye(len(moves))
    for _ in range(ROUNDS):
        errors = errors_at(moves)
        slopes = np.array([(errors_at(moves + 0.02 * unit) - errors) / 0.02 for unit in units]).T
        weighted = slopes.T / np.maximum(np.abs(errors), SMALL_ERROR)
        step = np.linalg.solve(
            weighted @ slopes + PULL_OF_THE_GUESS * units, weighted @ errors + PULL_OF_THE_GUESS * moves
        )
        moves -= np.clip(step, -0.5, 0.5)
        if np.abs(step).max() < 0.005:
            break
    return figures_at(moves)


def by_torchrec(rows):
    """Its estimators are told the same bandwidths, and where each table lies."""
    from judge import meta_model
    from torchrec.distributed.planner import ParameterConstraints, Topology
    from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
    from torchrec.distributed.sharding_plan import get_default_sharders
    from torchrec.distributed.types import CacheParams

    logging.disable(logging.WARNING)
    found = []
    for timed in rows:
        workload = timed.workload()
        device = coshard.HardwareProfile.preset(timed.preset)
        wanted = ParameterConstraints(
            sharding_types=["table_wise"],
            compute_kernels=[
                "fused" if timed.cache is None else "fused_uvm" + "_caching" * (timed.cache > 0)
            ],
            pooling_factors=list(workload.tables[0].pooling_factors),
            is_weighted=timed.weighted,
            cache_params=CacheParams(load_factor=timed.cache) if timed.cache else None,
        )
        topology = Topology(
            1, "cuda", hbm_mem_bw=device.hbm_mem_bw, hbm_to_ddr_mem_bw=device.hbm_to_ddr_mem_bw
        )
        model = meta_model(workload.replace(tables=workload.tables[:1]))
        enumerator = EmbeddingEnumerator(topology, workload.batch_size, {"t0": wanted})
        (option,) = enumerator.enumerate(model, get_default_sharders())
        perf = option.shards[0].perf
        times = [perf.fwd_compute + perf.prefetch_compute, perf.bwd_compute]
        found += [timed.tables * ms for ms in times[: 1 + bool(timed.update_ms)]]
    return np.array(found)


def report(name, rows, columns):
    errors = [np.abs(found / measured(rows) - 1) for found in columns]
    cells = [f"{np.median(each):.1%} ({each.min():.0%} to {each.max():.0%})" for each in errors]
    print(f"{name:32}{len(errors[0]):6}", *(f"{cell:>24}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="also print each time")
    parser.add_argument("--no-torchrec", action="store_true")
    args = parser.parse_args()
    np.set_printoptions(suppress=True)
    everything = [timed for rows in SOURCES.values() for timed in rows]

    def columns_for(rows, figures):
        return [modelled(rows, figures), modelled(rows), *([] if args.no_torchrec else [by_torchrec(rows)])]

    def show(name, rows, columns):
        report(name, rows, columns)
        if args.rows:
            print(np.column_stack([measured(rows), *columns]).round(3))

    print(f"{'source':32} times", *(f"{each:>24}" for each in ("left out", "the presets", "TorchRec")))
    by_source = []
    for name, rows in SOURCES.items():
        by_source.append(
            columns_for(rows, fit([each for each in everything if each not in rows], WIDTH_SWEEP))
        )
        show(name, rows, by_source[-1])
    columns = [np.concatenate(column) for column in zip(*by_source, strict=True)]
    report("all of those", everything, columns)
    is_on_device = np.repeat([timed.cache is None for timed in everything], 2)
    on_device = [timed for timed in everything if timed.cache is None]
    report("those in device memory", on_device, [column[is_on_device] for column in columns])
    sweeps = columns_for(WIDTH_SWEEP, fit(everything, []))
    show("widths, in proportion", WIDTH_SWEEP, [on_the_same_scale(each, WIDTH_SWEEP) for each in sweeps])
    for name, value in fit(everything, WIDTH_SWEEP).items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
