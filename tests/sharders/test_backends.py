"""Every back end against the reference, primitive by primitive. They need no TorchRec."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from coshard import Mesh, Shard, Workload
from coshard.placement.layout import Layout, Region
from coshard_torch.diagnostics.samples import small_cases
from coshard_torch.diagnostics.trial import PRIMITIVES, Case, first_difference, run_trial
from coshard_torch.kernels.numba import NUMBA, kernels
from coshard_torch.primitives.backend import REFERENCE
from coshard_torch.primitives.data import Batch
from coshard_torch.primitives.indexing import Rows
from coshard_torch.step.context import BatchShape
from tests.support.cases import OPTIMIZERS, random_case
from tests.support.commands import run
from tests.support.devices import ACCELERATOR, needs_accelerator
from tests.support.layouts import layout
from tests.support.recorded import ROOT

CPU = torch.device("cpu")


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in range(0, 150, 25)], ids=str)
def test_numba_equals_the_reference(seeds):
    assert {seed: fault for seed in seeds if (fault := first_difference(random_case(seed), NUMBA, CPU))} == {}


@pytest.mark.parametrize("seeds", [range(30), range(30, 60)], ids=str)
def test_numba_equals_the_reference_on_dynamic_tables(seeds):
    faults = {seed: first_difference(random_case(seed, 60, dynamic=0.7), NUMBA, CPU) for seed in seeds}
    assert faults == dict.fromkeys(seeds)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_back_end_may_supply_any_one_primitive(name):
    mixed = replace(REFERENCE, **{name: getattr(NUMBA, name)})
    assert [first_difference(random_case(seed, dynamic=0.3), mixed, CPU) for seed in range(8)] == [None] * 8


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_comparison_notices_a_primitive_that_is_wrong(name):
    def wrong(*arguments):
        returned = getattr(REFERENCE, name)(*arguments)
        spoilt = {
            "route": lambda: arguments[2][:1],
            "unpack": lambda: returned.rows[:1].copy_(returned.rows[:1] ^ 1).sub_(1),
            "renew": lambda: arguments[0].weights,
            "look_up": lambda: arguments[3].arena,
            "assemble": lambda: arguments[1],
            "scatter": lambda: arguments[0],
            "update": lambda: arguments[0].weights,
            "apply": lambda: arguments[0].weights,
            "mark": lambda: arguments[0].view(torch.uint8).zero_(),
        }.get(name, lambda: arguments[-1][:1])()
        spoilt += 1
        return returned

    assert first_difference(
        small_cases()["dynamic bags"], replace(REFERENCE, **{name: wrong}), CPU
    ).startswith(name)


@pytest.mark.parametrize("threads", [2, 5])
def test_any_number_of_threads_gives_the_same_bits(threads, monkeypatch):
    def results(seed):
        return [
            each
            for call in run_trial(random_case(seed, 150, 12, dynamic=0.3), NUMBA, CPU)
            for each in call.results
        ]

    alone = [results(seed) for seed in range(10)]
    monkeypatch.setattr(kernels, "_LEAST_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.testing.assert_close([results(seed) for seed in range(10)], alone, atol=0, rtol=0)


@pytest.mark.slow
def test_a_later_start_compiles_nothing(tmp_path):
    """It has a cache of its own, since processes that compile at once can drop each other's entries."""
    script = (
        "import torch; from numba.core import event; from coshard_torch.kernels.numba import NUMBA;"
        "from coshard_torch.diagnostics.trial import run_trial; from tests.support.cases import random_case\n"
        "with event.install_recorder('numba:compile') as compiled:\n"
        "    run_trial(random_case(2, dynamic=0.5), NUMBA, torch.device('cpu'))\n"
        "print(len(compiled.buffer))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (run([sys.executable, "-c", script], env=environment) for _ in range(2))
    assert int(first.stdout) > 0
    assert later.stdout.split() == ["0"], later.stderr


@pytest.mark.parametrize("device", [pytest.param(ACCELERATOR, marks=needs_accelerator, id="accelerator")])
def test_the_reference_gives_the_same_on_an_accelerator(device):
    assert [first_difference(random_case(seed), REFERENCE, torch.device(device)) for seed in range(40)] == [
        None
    ] * 40


@pytest.mark.parametrize("exchange", ["dense", "unique"])
def test_buffers_that_are_too_large_for_the_caches_are_written_alike(exchange):
    described = [{"name": name, "num_embeddings": 500, "embedding_dim": 256} for name in "ab"]
    layouts = [layout([0], exchange=exchange), layout([0, 1], Shard(0), exchange=exchange)]
    lengths = torch.arange(20_000) % 7 // 3
    batch = Batch(torch.arange(int(lengths.sum())) * 7 % 500, lengths)
    tables = Workload(batch_size=1, tables=[described[0] | {"pooling": "mean"}, described[1]]).tables
    case = Case(tables, layouts, OPTIMIZERS[0], batch, BatchShape((0, 1), (10_000, 10_000)))
    assert first_difference(case, NUMBA, CPU) is None


def test_one_odd_band_does_not_make_the_reference_move_the_others_in_small_slices(monkeypatch):
    tables = Workload(
        batch_size=1, tables=[{"name": f"t{n}", "num_embeddings": 9, "embedding_dim": 128} for n in range(9)]
    ).tables
    bands = Layout(
        tuple(Region(Mesh([0]), columns=columns) for columns in (range(44), range(44, 128))), "unique"
    )
    batch = Batch(torch.arange(9).repeat(9), torch.ones(81, dtype=torch.int64))
    case = Case(
        tables,
        [bands, *[layout([0], exchange="unique")] * 8],
        OPTIMIZERS[0],
        batch,
        BatchShape(tuple(range(9)), (9,) * 9),
    )
    grains, numbers = set(), Rows.slice_numbers
    monkeypatch.setattr(
        Rows, "slice_numbers", lambda rows, at: grains.add((rows.width, rows.grain)) or numbers(rows, at)
    )
    run_trial(case, REFERENCE, CPU)
    assert {grain for width, grain in grains if width == 128} == {128}


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this one", "without F16C"])
def test_fp16_is_converted_exactly_on_any_processor(processor):
    done = run([sys.executable, ROOT / "tests/support/convert_halves.py"], env=os.environ | processor)
    assert done.returncode == 0, done.stderr
