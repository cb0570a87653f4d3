"""A save with `wait=False` has the values of its moment, and its failure reaches every rank."""

import itertools
import os
import random
import resource
import signal
import sys
import threading
import warnings

import pytest
import torch

from coshard import CoshardError, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.checkpoint import saving, snapshot
from tests.support.batches import use_small_batches
from tests.support.commands import torchrun
from tests.support.habits import LAYOUTS, ROWS, Net, batch, rows_seen, shard
from tests.support.layouts import layout
from tests.support.ranks import outcomes_of, run_ranks
from tests.support.seeds import quick_and_slow

ROW_BY_ROW = layout([0, 1], Shard(0, split_factor=ROWS))


def hold_back_writing():
    """Saves then write nothing until the event is set."""
    go_on = threading.Event()
    write = saving.write
    saving.write = lambda *arguments: go_on.wait() and write(*arguments)
    return go_on, lambda: setattr(saving, "write", write)


def trained_on_meanwhile(group, chosen, folder):
    use_small_batches(4096)
    model = shard(Net(), chosen, group)
    dense = torch.optim.Adam(model.module.top.parameters())

    def train(step):
        model(batch(group, step))[0].backward()
        dense.step()

    for incremental in (False, True, True):
        train(0)
        extra = {"seen": [1]}
        expected = (
            rows_seen(model),
            model.module.top.weight.clone(),
            dense.state_dict()["state"][0]["exp_avg"].clone(),
        )
        go_on, restore = hold_back_writing()
        future = save_checkpoint(folder, model, dense, extra=extra, wait=False, incremental=incremental)
        train(1)
        extra["seen"].append(2)
        assert not future.done()
        go_on.set()
        train(2)
        future.result()
        restore()
        loaded = Net()
        optimizer = torch.optim.Adam(loaded.top.parameters())
        assert load_checkpoint(folder, loaded, optimizer).extra == {"seen": [1]}
        found = rows_seen(loaded), loaded.top.weight, optimizer.state_dict()["state"][0]["exp_avg"]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["uneven", "copies row by row"])
def test_the_files_are_those_of_the_moment_however_training_goes_on(tmp_path, name):
    run_ranks(4, trained_on_meanwhile, LAYOUTS[name], tmp_path, local=2)


def limit_files_to(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def failing_on_one_rank(group, folder):
    use_small_batches(1024)
    model = shard(Net(), ROW_BY_ROW, group)
    save_checkpoint(folder, model, step=1, incremental=True)
    model(batch(group, 0))[0].backward()
    for askers in ([0, 1], [0], []):
        if group.rank == 1:
            limit_files_to(1000)
        future = save_checkpoint(folder, model, step=2, wait=False, incremental=bool(askers))
        if group.rank in askers:
            with pytest.raises(CoshardError, match=r"on rank 1: .*the disk is full"):
                future.result()
        if askers != [0, 1]:
            with pytest.raises(
                CoshardError, match=r"the last save in the background failed.*the disk is full"
            ):
                save_checkpoint(folder, model, step=3)
        limit_files_to(resource.RLIM_INFINITY)
    # The rows that the failed saves had are in the next one.
    save_checkpoint(folder, model, step=4, wait=False, incremental=True)
    loaded = shard(Net(), layout([0]), group)
    assert load_checkpoint(folder, loaded).step == 4
    assert torch.equal(rows_seen(loaded), rows_seen(model))


def test_a_failure_reaches_every_rank_at_the_future_or_at_the_next_save(tmp_path):
    run_ranks(2, failing_on_one_rank, tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint-000001", "checkpoint-000002"]


def without_room(group, folder):
    model = shard(Net(), ROW_BY_ROW, group)
    if group.rank == 1:
        snapshot.available_host_memory = lambda: ROWS * 16 * 4
    with pytest.warns(UserWarning, match="this save blocks, because a snapshot needs"):
        future = save_checkpoint(folder, model, wait=False)
    assert future.result(timeout=0) == folder / "checkpoint-000001"


def test_a_snapshot_that_would_not_fit_makes_the_save_block(tmp_path):
    run_ranks(2, without_room, tmp_path)


ENDS_AT_ONCE = """
import os, resource, signal, sys, time
import torch, torch.distributed as dist
import coshard_torch
from coshard_torch.checkpoint import saving

dist.init_process_group("gloo")
write = saving.write
saving.write = lambda *arguments: time.sleep(1) or write(*arguments)
if sys.argv[2] == "fails":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
coshard_torch.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), step=7, wait=False)
os.chdir("/")
dist.destroy_process_group()
"""


@pytest.mark.parametrize("outcome", ["succeeds", pytest.param("fails", marks=pytest.mark.slow)])
def test_the_end_of_the_process_waits_for_the_save_and_tells_of_its_failure(tmp_path, outcome):
    (tmp_path / "script.py").write_text(ENDS_AT_ONCE)
    done = torchrun(2, "script.py", "run", outcome, cwd=tmp_path)
    assert (done.returncode != 0, "the save to run failed" in done.stderr) == (outcome == "fails",) * 2, (
        done.stderr
    )
    restored = load_checkpoint(tmp_path / "run", torch.nn.Linear(2, 2))
    assert (restored and restored.step) == (7 if outcome == "succeeds" else None)


def killed_at_random(group, folder, seed):
    """One rank dies at some call that a save makes to the file system, and the other soon after."""
    use_small_batches(8192)
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    model = shard(Net(), rng.choice([ROW_BY_ROW, layout([1, 0], Shard(1))]), group)
    restored = load_checkpoint(folder, model)
    victim = rng.randrange(2)
    calls = iter(range(rng.randrange(20 if victim else 120)))

    def count(event, arguments):
        is_of_save = event in ("open", "os.rename", "os.remove", "os.mkdir") and "coshard-saving" in str(
            arguments
        )
        if is_of_save and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    if group.rank == victim:
        sys.addaudithook(count)
    for step in itertools.count(restored.step if restored else 0):
        model(batch(group, step))[0].backward()
        save_checkpoint(folder, model, step=step + 1, wait=rng.random() < 0.3, incremental=rng.random() < 0.7)


@pytest.mark.parametrize("seeds", quick_and_slow(5, 40))
def test_ranks_that_are_killed_at_random_leave_checkpoints_that_load_and_are_right(tmp_path, seeds):
    twin = Net()
    by_step = [rows_seen(twin)]
    for seed in seeds:
        outcomes = outcomes_of(2, killed_at_random, tmp_path, seed)
        assert sorted(each.kind for each in outcomes) in (
            ["CoshardError", "Death"],
            ["Death", "RuntimeError"],
        )
        for checkpoint in tmp_path.glob("checkpoint-*"):
            loaded = Net()
            step = load_checkpoint(checkpoint, loaded).step
            while len(by_step) <= step:
                twin(batch(None, len(by_step) - 1))[0].backward()
                by_step.append(rows_seen(twin))
            torch.testing.assert_close(rows_seen(loaded), by_step[step], atol=1e-5, rtol=0)
    assert len(by_step) > len(seeds)
