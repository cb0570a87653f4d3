"""`train`, `verify` and `calibrate`, on real ranks."""

import json
import random
import re
import sys

import pytest
import torch

from coshard import Workload
from coshard.topology.files import read_topology
from coshard_torch import load_checkpoint
from coshard_torch.commands.clicks import GeneratedClicks
from coshard_torch.commands.comparison import compare
from coshard_torch.commands.loop import auc
from coshard_torch.commands.model import Dlrm, declare_optimizers, with_module_names
from coshard_torch.step.engine import Engine
from coshard_torch.step.vectors import Training
from tests.support.commands import coshard, on_ranks, run, torchrun
from tests.support.layouts import layout, plan_of, random_plan
from tests.support.logs import click_columns, write_csv
from tests.support.ranks import run_ranks
from tests.support.recorded import ROOT, WORKLOADS

ELASTIC = {
    "global_batch_size": 50,
    "optimizer": "adagrad",
    "tables": [
        {"name": "a", "num_embeddings": 3000, "embedding_dim": 16, "pooling_factors": [1, 20]},
        {"name": "b", "num_embeddings": 12, "embedding_dim": 8, "pooling": "mean", "pooling_factors": [2]},
    ],
}
# Runs coshard_torch.train, with rank 1 killed once, in the first attempt's fifth step.
KILLED_ONCE = """
import itertools, os, pathlib, runpy, signal, time
from coshard_torch.step.engine import Engine

def send_counts(*arguments, steps=itertools.count(1), original=Engine.send_counts):
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], next(steps)) == ("1", "0", 5):
        # Step 3 is saved in the background.
        while not pathlib.Path(__file__).with_name("saved").joinpath("checkpoint-000002").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)

Engine.send_counts = send_counts
runpy.run_module("coshard_torch.train", run_name="__main__")
"""


def succeeded(*arguments):
    done = on_ranks(*arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_a_profiled_log_is_planned_and_learned(tmp_path):
    log = write_csv(tmp_path / "log.csv", click_columns(4000))
    coshard("profile", log, "--batch-size", 64, "-o", tmp_path / "w.json")
    coshard("plan", tmp_path / "w.json", "--topology", "cpu", "--world-size", 2, "-o", tmp_path / "plan.json")
    done = succeeded(2, "coshard_torch.train", "--plan", tmp_path / "plan.json", "--data", log, "--steps", 40)
    first, last, held_out_auc = map(
        float, re.search(r"loss (\S+) -> (\S+),.*AUC (\S+)", done.stdout, re.S).groups()
    )
    assert last < first
    assert held_out_auc > 0.8
    assert "held out: 400 samples" in done.stdout


@pytest.mark.slow
def test_elastic_training_on_4_then_2_then_3_ranks_ends_where_the_unsharded_run_does(tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(ELASTIC))
    (tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    flags = "--workload", tmp_path / "w.json", "--checkpoint", tmp_path / "saved", "--checkpoint-every", 3
    succeeded(4, "coshard_torch.train", *flags, "--steps", 1)
    workload = with_module_names(
        plan_of(ELASTIC["tables"], [layout([0])] * 2, 1, optimizer="adagrad")
    ).workload
    tables = list(workload.resolved_tables.values())

    def loaded():
        model = Dlrm(tables, GeneratedClicks.dense_features, torch.device("cpu"))
        declare_optimizers(model.sparse, workload.resolved_tables, lr=0.1)
        dense = torch.optim.Adam(
            [p for name, p in model.named_parameters() if "sparse" not in name], lr=0.01, eps=1e-3
        )
        load_checkpoint(tmp_path / "saved", model, dense)
        return model, dense

    reference, dense = loaded()
    for step in range(1, 10):
        batch = reference.sparse.batch(GeneratedClicks(tables, 0).samples(50 * step, 50), torch.device("cpu"))
        dense.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(reference(batch), batch.labels).backward()
        dense.step()
    restarted = torchrun(2, tmp_path / "killed_once.py", *flags, "--steps", 7, restarts=1)
    assert restarted.returncode == 0, restarted.stderr
    assert re.findall(r"at step (\d+), sample", restarted.stderr) == ["1", "3"]
    succeeded(3, "coshard_torch.train", *flags, "--steps", 10)
    torch.testing.assert_close(loaded()[0].state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_a_plan_for_other_ranks_stops_the_job_with_one_message():
    done = on_ranks(1, "coshard_torch.train", "--plan", ROOT / "tests/plans/cached.json")
    assert done.returncode != 0
    assert "error: the plan is for a world size of 2, and the job has 1" in done.stderr
    assert "coshard_torch/" not in done.stderr


def test_verify_shrinks_a_plan_that_is_too_large_for_the_machine(tmp_path):
    coshard(
        "plan",
        WORKLOADS / "mlperf_dcnv2.json",
        "--topology",
        "h200",
        "--world-size",
        2,
        "-o",
        tmp_path / "plan.json",
    )
    done = succeeded(2, "coshard_torch.verify", "--plan", tmp_path / "plan.json")
    assert "The plan matches" in done.stdout
    assert "shrinking" in done.stderr


def with_a_wrong_gradient(group):
    look_up = Engine.look_up
    Engine.look_up = lambda self, ids, training: look_up(self, ids, Training(1.01 * training.gradient_scale))
    return [each.passes for each in compare(random_plan(random.Random(0), 2), group, batch_size=7)]


def test_the_comparison_notices_a_gradient_that_is_1_percent_off():
    assert not any(run_ranks(2, with_a_wrong_gradient)[0])


@pytest.mark.slow
def test_calibrate_writes_a_topology_that_plans(tmp_path):
    done = succeeded(2, "coshard_torch.calibrate", "-o", tmp_path / "host.json", "--seconds", 0)
    profile = read_topology(tmp_path / "host.json").hardware
    assert f"{profile.calibration.median_error:.1%}" in done.stdout
    assert {"all_to_all", "all_reduce"} <= set(profile.calibration.collectives)
    assert all(source.measured for source in profile.sources.values())
    assert (
        coshard(
            "plan",
            ROOT / "examples/shop.yaml",
            "--topology",
            tmp_path / "host.json",
            "--reserve",
            0,
            "--hosts",
            4,
        ).returncode
        == 0
    )


def test_auc_counts_pairs():
    assert auc(torch.tensor([0.1, 0.4, 0.4, 0.9]), torch.tensor([0, 0, 1, 1])) == pytest.approx(3.5 / 4)


def test_generated_samples_do_not_depend_on_how_they_are_batched():
    clicks = GeneratedClicks(list(Workload(**ELASTIC).resolved_tables.values()), 0)
    everything, tail = clicks.samples(0, 10), clicks.samples(6, 4)
    assert everything.labels[6:].tolist() == tail.labels.tolist()
    assert everything.ids[1][-80:].tolist() == tail.ids[1].tolist()


@pytest.mark.slow
def test_the_self_test_runs_alone_without_torchrec_or_fbgemm(tmp_path):
    script = "import runpy, sys; sys.modules['torchrec'] = sys.modules['fbgemm_gpu'] = None; "
    script += "runpy.run_module('coshard_torch.selftest', run_name='__main__')"
    done = run([sys.executable, "-c", script, "--device", "cpu", "--seconds", "0"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "coshard-selftest.txt").read_text()
    assert re.search(r"^look_up( +[\d.]+){4}$", report, re.M), report
    assert "ok      numba: every primitive on means in fp16" in report
