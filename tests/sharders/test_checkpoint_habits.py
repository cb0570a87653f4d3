"""Checkpoints as jobs really use them: in subgroups, beside other jobs, with any optimizer, on a full
disk.
"""

import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv
from torchrec.optim import (
    CombinedOptimizer,
    GradientClipping,
    GradientClippingOptimizer,
    KeyedOptimizerWrapper,
)
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import coshard_torch
from coshard import CoshardError, InputError, Replicate, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.checkpoint.manifest import FileRecord, Manifest
from coshard_torch.comm import Group
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.habits import KEYS, ROWS, TABLES, Net, batch, rows_seen, shard
from tests.support.layouts import layout, plan_of
from tests.support.models import under_stock_sharders
from tests.support.ranks import run_ranks


def in_a_subgroup(world, folder):
    half = world.rank // 2
    process_group = [dist.new_group([0, 1]), dist.new_group([2, 3])][half]
    group, env = Group(process_group), ShardingEnv.from_process_group(process_group)
    # The two halves save different numbers of times, so neither may wait for the other.
    for number, chosen in enumerate([layout([0, 1], Shard(0, split_factor=ROWS)), layout([1])][: 1 + half]):
        model, other = shard(Net(), chosen, group, env), shard(Net(), layout([0, 1], Shard(1)), group, env)
        model(batch(group, half))[0].backward()
        save_checkpoint(folder / f"{half}-{number}", model)
        load_checkpoint(folder / f"{half}-{number}", other)
        assert torch.equal(rows_seen(other), rows_seen(model))


def test_a_model_on_a_subgroup_saves_and_loads_within_it(tmp_path):
    run_ranks(4, in_a_subgroup, tmp_path)


def test_a_job_that_finds_anothers_checkpoint_in_its_folder_is_refused(tmp_path):
    save_checkpoint(tmp_path, Net(), keep=1)
    shutil.copytree(tmp_path / "checkpoint-000001", tmp_path / "checkpoint-000002")
    with pytest.raises(InputError, match="another job has saved checkpoint-000002"):
        save_checkpoint(tmp_path, Net(), keep=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-000001", "checkpoint-000002"]
    load_checkpoint(tmp_path, Net())
    assert save_checkpoint(tmp_path, Net()).name == "checkpoint-000003"


def test_of_two_saves_at_once_one_is_whole_and_the_other_refused(tmp_path, monkeypatch):
    first, second, record = Net(), Net(), FileRecord.of
    torch.nn.init.ones_(second.top.weight)

    def meanwhile(path):
        monkeypatch.setattr(FileRecord, "of", record)
        found = record(path)
        save_checkpoint(tmp_path, second)
        return found

    monkeypatch.setattr(FileRecord, "of", meanwhile)
    with pytest.raises(CoshardError, match="another job has saved"):
        save_checkpoint(tmp_path, first)
    load_checkpoint(tmp_path, first)
    assert first.top.weight.unique().tolist() == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]


@pytest.mark.parametrize(
    "name", ["checkpoint-000001", "checkpoint-3", "chekpoint-000003", "3", "typo/checkpoint-000003"]
)
def test_a_pruned_or_mistyped_checkpoint_is_not_taken_for_a_fresh_start(tmp_path, name):
    for step in range(3):
        save_checkpoint(tmp_path, Net(), step=step)
    with pytest.raises(InputError, match="there is no such checkpoint"):
        load_checkpoint(tmp_path / name, Net())
    assert load_checkpoint(tmp_path / "best", Net()) is None
    with pytest.raises(InputError, match="no checkpoint has been saved there"):
        load_checkpoint(tmp_path / "best", Net(), required=True)


def test_a_lost_manifest_never_passes_in_silence(tmp_path):
    saved = save_checkpoint(tmp_path / "run", Net(), step=7)
    (saved / "coshard.json").unlink()
    for path in (saved, saved.parent):
        with pytest.raises(InputError, match=r"coshard\.json is missing"):
            load_checkpoint(path, Net())
    assert load_checkpoint(saved.rename(tmp_path / "renamed"), Net()).step == 7


class Counting(torch.optim.SGD):
    """Keeps a count in its groups, as Prodigy and schedule-free optimizers do."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for parameter in group["params"]:
                parameter.grad /= group["k"]
        return super().step(closure)


def keyed(parameters, kind=torch.optim.Adam):
    return KeyedOptimizerWrapper(dict(parameters), lambda each: kind(each, lr=0.05))


def warmed_up(optimizer):
    return WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, 10, 0.1)], lr=0.05)


def plain(kind, **options):
    return lambda model, top: [kind(top.parameters(), **options)]


DENSE = {
    "amsgrad": plain(torch.optim.Adam, amsgrad=True),
    **{
        kind.__name__: plain(kind)
        for kind in (
            torch.optim.NAdam,
            torch.optim.Adafactor,
            torch.optim.RAdam,
            torch.optim.ASGD,
            torch.optim.Rprop,
        )
    },
    "centred": plain(torch.optim.RMSprop, centered=True, momentum=0.9),
    "lists of tensors": plain(torch.optim.LBFGS, lr=0.1, max_iter=1),
    "state in groups": plain(Counting, lr=0.1, momentum=0.9),
    "sharded by rank": plain(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam),
    "two for one parameter": lambda model, top: [
        torch.optim.Adam(top.parameters(), betas=(b, 0.9)) for b in (0.1, 0.8)
    ],
    "keys that clash": lambda model, top: [keyed({"p": top.weight}), keyed({"p": top.bias})],
    "over all parameters": lambda model, top: [torch.optim.Adagrad(model.parameters())],
    "warm-up": lambda model, top: [warmed_up(keyed(top.named_parameters()))],
    "wrapped twice around both": lambda model, top: [
        warmed_up(
            GradientClippingOptimizer(
                CombinedOptimizer([model.fused_optimizer, keyed(top.named_parameters(), torch.optim.NAdam)]),
                GradientClipping.NONE,
            )
        )
    ],
    "in backward": lambda model, top: (
        apply_optimizer_in_backward(torch.optim.Adam, top.parameters(), {}) or []
    ),
}


def resumed_exactly(group, folder):
    def start(make):
        model = shard(Net(), layout([0, 1], Shard(0)), group)
        return model, make(model, model.module.top)

    def train(model, optimizers, steps):
        for step in steps:
            model.zero_grad()
            # Outside DDP, which cannot serve an optimizer that is applied in backward. The ranks stay equal.
            loss, _ = model.module(batch(None, step))
            loss.backward()
            for optimizer in optimizers:
                optimizer.step(*[lambda loss=loss: loss] * isinstance(optimizer, torch.optim.LBFGS))
        return model.module.top.weight.detach(), model.module.top.bias.detach(), rows_seen(model)

    for name, make in DENSE.items():
        model, optimizers = start(make)
        train(model, optimizers, range(3))
        save_checkpoint(folder / name, model, dict(enumerate(optimizers)))
        resumed = start(make)
        load_checkpoint(folder / name, resumed[0], [resumed[1]])
        pairs = zip(train(*resumed, range(3, 6)), train(model, optimizers, range(3, 6)), strict=True)
        assert all(torch.equal(*pair) for pair in pairs), name


def test_any_dense_optimizers_resume_exactly(tmp_path):
    run_ranks(2, resumed_exactly, tmp_path)


def test_what_is_no_optimizer_is_refused(tmp_path):
    net = Net()
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net.top.parameters()), 1)
    with pytest.raises(InputError, match="a StepLR is no optimizer"):
        save_checkpoint(tmp_path, net, [scheduler.optimizer, scheduler])


class ByPosition(Net):
    def forward(self, batch):
        loss = self.top(self.sparse(batch.features).values()).sin().mean()
        return loss, loss.detach()


def order_of_the_output(group, folder):
    def stock(*layouts):
        return under_stock_sharders(ByPosition(), plan_of(TABLES, layouts, 2, target="torchrec"))

    def loss(model):
        with torch.no_grad():
            return getattr(model, "module", model)(batch(group, 0))[1]

    first = stock(layout([1]), layout([0]))
    assert first.module.sparse(batch(group, 0).features).keys() != KEYS
    save_checkpoint(folder / "stock", first)
    for model in (
        stock(layout([0]), layout([1])),
        ByPosition(),
        shard(ByPosition(), layout([0, 1], Replicate()), group),
    ):
        load_checkpoint(folder / "stock", model, keep_output_order=False)
        assert not torch.allclose(loss(model), loss(first))
        load_checkpoint(folder / "stock", model)
        torch.testing.assert_close(loss(model), loss(first))
    # The order that was kept is saved in turn, outlives a reshard, and holds under a pipeline.
    save_checkpoint(folder / "ours", model)
    assert Manifest.read(folder / "ours/checkpoint-000001").output_order["sparse"] != KEYS
    coshard_torch.reshard(model, plan_of(TABLES, [layout([0])] * 2, 2))
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, group.device)
    torch.testing.assert_close(pipeline.progress(iter([batch(group, 0)])), loss(first))


def test_the_order_of_the_output_is_recorded_and_kept(tmp_path):
    run_ranks(2, order_of_the_output, tmp_path)


def on_a_full_disk(group, folder):
    model = shard(Net(), layout([0, 1], Shard(0)), group)
    save_checkpoint(folder, model, step=1)
    if group.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    with pytest.raises(CoshardError, match=r"on rank 1: .*the disk is full, or a quota is spent"):
        save_checkpoint(folder, model, step=2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert load_checkpoint(folder, model).step == 1


def test_a_disk_that_fills_is_named_and_the_draft_removed(tmp_path):
    run_ranks(2, on_a_full_disk, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
