"""`verify` and the self-test, on the stand-in for an accelerator."""

import contextlib
import io
import re
import sys
from dataclasses import replace

import pytest
import torch
import typer

from coshard import Mesh, Shard
from coshard.placement.layout import Layout, Region
from coshard.topology.files import read_topology
from coshard_torch import selftest, verify
from coshard_torch.commands import calibration, job, measuring
from coshard_torch.diagnostics import samples, speeds, start_up
from coshard_torch.diagnostics.whole_step import training_fault
from coshard_torch.kernels.numba import NUMBA
from coshard_torch.primitives.routing import locate
from tests.support import standin
from tests.support.devices import needs_interpreter
from tests.support.layouts import layout, plan_of
from tests.support.ranks import outcomes_of, run_ranks
from tests.support.steps import ASCEND

INTERLEAVED = layout([0, 1], Shard(0, split_factor=10**9))


def run_command(group, command, *arguments):
    """The command's function, in the job that is running already."""
    samples._ACCELERATOR_SCALE = 0.002
    job.joined = lambda *_: contextlib.nullcontext(group)
    app, printed = typer.Typer(), io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    app.command()(command)
    with contextlib.redirect_stdout(printed):
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.buffer.getvalue().decode()


def with_truncating_division(group, command, *arguments):
    """As the sharders once divided. On a 910B that is wrong only for ids above 2 ** 24."""
    divide = standin.OnDevice.div
    standin.OnDevice.div = lambda self, other, rounding_mode: divide(
        self,
        other,
        rounding_mode="trunc" if sys._getframe(1).f_code is locate.__code__ else rounding_mode,
    )
    return run_command(group, command, *arguments)


def test_verify_routes_ids_of_the_tables_true_size(tmp_path):
    bands = (
        Region(Mesh([0]), rows=range(2**31 + 5)),
        Region(Mesh([0, 1]), (Shard(0),), range(2**31 + 5, 10**10)),
    )
    tables = [
        {"name": name, "num_embeddings": rows, "embedding_dim": 4}
        for name, rows in [("a", 10**8), ("b", 10**10)]
    ]
    plan_of(tables, [INTERLEAVED, Layout(bands, "unique")], 2).save(tmp_path / "plan.json")
    command = verify.verify, "--plan", tmp_path / "plan.json", "--max-rows", 50, "--batch-size", 2
    assert "The plan matches" in run_ranks(2, run_command, *command, standin=ASCEND)[0]
    failure = outcomes_of(2, with_truncating_division, *command, standin=ASCEND)[0]
    assert failure.message.endswith("differs from the unsharded model in a, b"), failure.trace


def test_the_self_test_passes_on_a_sound_device_and_reports_a_faulty_one(tmp_path):
    command = selftest.selftest, "-o", tmp_path / "report.txt", "--no-timing"
    run_ranks(2, run_command, *command, standin=ASCEND)
    report = (tmp_path / "report.txt").read_text()
    assert report.startswith("2 × npu (stand-in)")
    assert "ok      collective: uneven all-to-all of uint8" in report
    assert report.endswith("All checks passed.\n")
    assert "attach" in outcomes_of(1, with_truncating_division, *command, standin=ASCEND)[0].message
    assert "FAILED  torch: routing ids of up to 2^40: on rank 0," in (tmp_path / "report.txt").read_text()


def rehearsal(group, report):
    """Triton's interpreter is slow, so everything is repeated less."""
    calibration._FEWEST_PROBES = 5
    measuring.slowest_rank_ms.__defaults__ = (1,)
    speeds._REPEATS = 1
    selftest.PROBING_SECONDS = 0
    start_up._fault = lambda *_: None
    return run_command(group, selftest.selftest, "-o", report, "--device", "npu", "--seconds", 1000)


@pytest.mark.slow
@needs_interpreter
def test_one_command_checks_times_tunes_and_calibrates_triton(tmp_path):
    run_ranks(1, rehearsal, tmp_path / "report.txt", standin=ASCEND | {"triton": True}, deadline=900)
    report = (tmp_path / "report.txt").read_text()
    assert "ok      triton: every primitive on many raw ids" in report
    assert "ok      whole steps, unique exchange" in report
    assert re.search(r"^update( +[\d.]+){4}$", report, re.M), report
    assert len(re.findall(r"^\w+=\d+.*( +[\d.]+){4}$", report, re.M)) == len(speeds._SETTINGS), report
    (tmp_path / "host.json").write_text(re.search(r"^{$.*^}$", report, re.M | re.S)[0])
    assert read_topology(tmp_path / "host.json").machine().compute_device == "npu"
    assert report.endswith("All checks passed.\n")


def test_the_self_test_has_cases_past_an_ascends_limits():
    cases = samples.cases_past_limits(samples.scale_for(torch.device("cuda")))
    assert len(cases["many ids"].batch.ids) > max(2**22, 65_535 * 64)
    assert (
        min(len(cases["many bags"].batch.lengths), cases["many bags"].tables[0].num_embeddings) > 65_535 * 8
    )
    assert len(cases["many raw ids"].batch.ids) > 65_535 * 16


def with_a_lost_update(group):
    def update(*arguments):
        if group.rank == 0:
            NUMBA.update(*arguments)

    return training_fault(group, NUMBA, "unique"), training_fault(
        group, replace(NUMBA, update=update), "dense"
    )


def test_whole_steps_notice_a_rank_that_does_not_train():
    for sound, faulty in run_ranks(3, with_a_lost_update):
        assert sound is None
        assert faulty.startswith("the output of step 2 is off by")
