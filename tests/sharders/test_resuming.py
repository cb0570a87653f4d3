"""A resumed job has the rates, the counts and the script's state of one that never stopped."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim import CombinedOptimizer
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import coshard_torch
from coshard import InputError, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.commands import on_ranks
from tests.support.habits import TABLES as TALL
from tests.support.habits import Net, batch, shard
from tests.support.layouts import layout, plan_of
from tests.support.models import TABLES, Model, sharded, train, under_stock_sharders, whole
from tests.support.ranks import run_ranks

SCHEDULERS = {
    "steps": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 7, 9]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=20),
    "function": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "in sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [7]
    ),
}


def dense_job(lr=0.1, kind=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return model, kind([{"params": [model.weight]}, {"params": [model.bias]}], lr=lr, **options)


def advance(model, optimizer, scheduler=None):
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.ones(3)).sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.weight.detach().clone()


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("kept_in", ["stateful", "extra"])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_schedule_goes_on_where_it_stopped(tmp_path, schedule, kept_in):
    model, optimizer = dense_job()
    scheduler = schedule(optimizer)
    advance(model, optimizer, scheduler)
    kept = scheduler if kept_in == "stateful" else scheduler.state_dict()
    save_checkpoint(tmp_path, model, optimizer, **{kept_in: {"schedule": kept}})
    expected = advance(model, optimizer, scheduler)

    model, optimizer = dense_job()
    scheduler = schedule(optimizer)
    if kept_in == "stateful":
        load_checkpoint(tmp_path, model, optimizer, stateful={"schedule": scheduler})
    else:
        scheduler.load_state_dict(load_checkpoint(tmp_path, model, optimizer).extra["schedule"])
    assert torch.equal(advance(model, optimizer, scheduler), expected)


@pytest.mark.parametrize(("first", "expected"), [(0.1, [0.025, 0.1]), (0.3, [0.3, 0.3])])
def test_a_rate_that_the_run_changed_comes_back_and_one_set_anew_stays(tmp_path, first, expected):
    for _ in range(2):
        model, optimizer = dense_job()
        load_checkpoint(tmp_path, model, optimizer)
        optimizer.param_groups[0]["lr"] /= 2
        save_checkpoint(tmp_path, model, optimizer)
    model, optimizer = dense_job(first)
    load_checkpoint(tmp_path, model, optimizer)
    assert rates(optimizer) == expected


def test_a_rate_is_refused_where_nothing_tells_who_changed_it(tmp_path):
    def job(lr):
        model = nn.Linear(3, 2)
        groups = [{"params": [model.weight], "lr": lr}, {"params": [model.bias], "lr": 2 * lr}]
        return model, torch.optim.SGD(groups)

    save_checkpoint(tmp_path, *job(0.1))
    with pytest.raises(InputError, match="not known whether the run or the script changed it"):
        load_checkpoint(tmp_path, *job(0.3))


def rates_of_tables(group, folder):
    layouts = [layout([0, 1], Shard(0))] * 2

    def stock(lr):
        plan = plan_of(TABLES, layouts, 2, target="torchrec")
        return under_stock_sharders(Model(optimizer=torch.optim.SGD, lr=lr), plan)

    def ours(lr):
        return sharded(Model(optimizer=torch.optim.SGD, lr=lr), layouts, group)

    for saver in (stock, ours):
        saved = saver(0.1)
        for each in saved.fused_optimizer.param_groups:
            each["lr"] = 0.01
        saved.fused_optimizer.step()
        path = save_checkpoint(folder / saver.__name__, saved)
        for loader in (stock, ours):
            for first, expected in [(0.1, 0.01), (0.2, 0.2)]:
                loaded = loader(first)
                load_checkpoint(path, loaded)
                train(loaded, group, range(1))
                twin = Model(optimizer=torch.optim.SGD, lr=expected)
                train(twin, None, range(1))
                key = "sparse.embedding_bags.a.weight"
                torch.testing.assert_close(whole(loaded.state_dict()[key], group), twin.state_dict()[key])


def test_the_rate_of_tables_resumes_alike_under_every_sharder(tmp_path):
    run_ranks(2, rates_of_tables, tmp_path)


def test_random_generators_go_on_where_they_stopped(tmp_path):
    def generators(seed):
        torch.manual_seed(seed)
        return {
            "torch": torch.Generator().manual_seed(seed),
            "torch's own": torch.random,
            "numpy": np.random.default_rng(seed),
            "older numpy": np.random.RandomState(seed),
            "python": random.Random(seed),
        }

    def draws(found):
        of_torch = [torch.rand((), generator=found["torch"]).item(), torch.rand(()).item()]
        return of_torch + [found[name].random() for name in ("numpy", "older numpy", "python")]

    model = nn.Linear(1, 1)
    saved = generators(1)
    save_checkpoint(tmp_path, model, stateful=saved)
    expected = draws(saved)
    loaded = generators(2)
    load_checkpoint(tmp_path, model, stateful=loaded)
    assert draws(loaded) == expected
    with pytest.raises(InputError, match="it has no stateful 'other'"):
        load_checkpoint(tmp_path, model, stateful={"other": random.Random()})


EXACT = {
    "whole-number keys": {1: "a"},
    "tuple": (1, (2, 3)),
    "set": {1, 2},
    "counter": Counter([7, 7, 9]),
    "large": 2**80,
    "infinite": float("inf"),
    "float": 1.0,
    "text like a number": "1e3",
    "bytes": b"\0",
    "array": np.arange(3, dtype=np.int16),
    "tensor": torch.arange(3).half(),
    "nothing": None,
}


def test_extra_comes_back_exactly(tmp_path):
    save_checkpoint(tmp_path, nn.Linear(1, 1), extra=EXACT)
    found = load_checkpoint(tmp_path, nn.Linear(1, 1)).extra
    assert {key: repr(found[key]) for key in found} == {key: repr(value) for key, value in EXACT.items()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extra": {1: "a"}}, "must be text, not 1"),
        ({"extra": {"share": Fraction(1, 3)}}, r"extra 'share' holds an object of fractions\.Fraction"),
        ({"extra": {"rule": lambda: 0}}, "extra 'rule' cannot be saved"),
        ({"stateful": {"files": []}}, "stateful 'files' is a list, which has no state_dict"),
    ],
)
def test_what_could_not_come_back_is_refused_at_the_save(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        save_checkpoint(tmp_path, nn.Linear(1, 1), **arguments)
    assert not list(tmp_path.iterdir())


def each_ranks_own(group, folder):
    model = nn.Linear(1, 1)
    loader = random.Random(group.rank)
    extra = {"epoch": 3, "offset": 10 * group.rank} | ({} if group.rank else {"log": "kept by rank 0"})
    save_checkpoint(folder, model, extra=extra, stateful={"loader": loader})
    loaded = random.Random()
    assert load_checkpoint(folder, model, stateful={"loader": loaded}).extra == extra
    assert loaded.random() == loader.random()


def test_each_rank_gets_its_own_back_and_another_number_of_ranks_is_refused_it(tmp_path):
    run_ranks(2, each_ranks_own, tmp_path)
    model = nn.Linear(1, 1)
    with pytest.raises(InputError, match="stateful 'loader' differed between the 2 ranks"):
        load_checkpoint(tmp_path, model, stateful={"loader": random.Random()})
    extra = load_checkpoint(tmp_path, model).extra
    assert extra["epoch"] == 3
    with pytest.raises(InputError, match="extra 'offset' differed between the 2 ranks"):
        extra.get("offset", 0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (torch.optim.RMSprop, {}, "another optimizer, Adam and not RMSprop"),
        (torch.optim.SGD, {}, "another optimizer, Adam and not SGD"),
        (torch.optim.AdamW, {}, "another optimizer, Adam and not AdamW"),
        (torch.optim.Adam, {"amsgrad": True}, "it lacks .*max_exp_avg_sq"),
    ],
)
def test_the_state_of_another_dense_optimizer_is_refused(tmp_path, kind, options, message):
    model, optimizer = dense_job()
    advance(model, optimizer)
    save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path, *dense_job(kind=kind, **options))
    assert load_checkpoint(tmp_path, *dense_job(kind=kind, **options), weights_only=True)


def test_going_back_to_before_the_first_step_empties_the_optimizer(tmp_path):
    model, optimizer = dense_job()
    save_checkpoint(tmp_path, model, optimizer)
    expected = advance(model, optimizer)
    load_checkpoint(tmp_path, model, optimizer)
    assert torch.equal(advance(model, optimizer), expected)


def adam_without_moments(group, folder):
    save_checkpoint(folder, Model(), step=100_000)
    model = sharded(Model(optimizer=torch.optim.Adam), [layout([0, 1], Shard(0))] * 2, group)
    with pytest.warns(UserWarning, match="it has no optimizer state"):
        load_checkpoint(folder, model)
    train(model, group, range(1))
    key = "sparse.embedding_bags.a.weight"
    moved = whole(model.state_dict()[key], group) - Model().state_dict()[key]
    assert float(moved.abs().max()) == pytest.approx(0.1, rel=1e-4)


def test_adam_counts_from_zero_where_it_has_no_moments(tmp_path):
    run_ranks(2, adam_without_moments, tmp_path)


RAW_IDS = torch.randint(-(2**63), 2**63 - 1, (40,), generator=torch.Generator().manual_seed(1))


def managed(seed):
    torch.manual_seed(seed)
    configs = [EmbeddingConfig(240, 8, "m", feature_names=["a"])]
    table = EmbeddingCollection(configs)
    apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": 0.1})
    rows = MCHManagedCollisionModule(240, torch.device("cpu"), LFU_EvictionPolicy(), 1)
    maps = ManagedCollisionCollection({"m": rows}, configs)
    model = nn.ModuleDict({"zch": ManagedCollisionEmbeddingCollection(table, maps)})
    sharders = coshard_torch.sharders()
    plan = coshard_torch.Planner().collective_plan(model, sharders)
    return DistributedModelParallel(model, plan=plan, sharders=sharders)


def vectors_of(model):
    features = KeyedJaggedTensor(["a"], RAW_IDS.clone(), lengths=torch.ones(40, dtype=torch.long))
    return model.module.zch(features)[0]["a"].values()


def managed_on_two_ranks(group, folder):
    model = managed(group.rank)
    for _ in range(3):
        vectors_of(model).sin().sum().backward()
    save_checkpoint(folder, model)
    for options in ({}, {"tables": "m"}):
        loaded = managed(100)
        load_checkpoint(folder, loaded, **options)
        assert torch.equal(vectors_of(loaded.eval()), vectors_of(model.eval()))


def managed_on_three_ranks(group, folder):
    with pytest.raises(InputError, match="resume on as many ranks as saved it"):
        load_checkpoint(folder, managed(100))


def test_a_managed_table_comes_with_its_map_or_is_refused(tmp_path):
    run_ranks(2, managed_on_two_ranks, tmp_path / "saved")
    run_ranks(3, managed_on_three_ranks, tmp_path / "saved")
    plain = nn.ModuleDict({"table": EmbeddingCollection([EmbeddingConfig(240, 8, "m", feature_names=["a"])])})
    with pytest.raises(InputError, match="does not have the same kind of map"):
        load_checkpoint(tmp_path / "saved", plain, tables="m")
    done = on_ranks(1, "coshard_torch.export", tmp_path / "saved", "-o", tmp_path / "out")
    assert "managed-collision map that is right only on the 2 ranks" in done.stderr


def with_first_layer(width):
    model = Model(optimizer=torch.optim.Adagrad, shapes=dict.fromkeys("bc"[: width // 16], (9, 16)))
    model.top = nn.Sequential(nn.Linear(width, 4), nn.Linear(4, 1))
    return model, torch.optim.Adam(model.top.parameters(), lr=0.1)


@pytest.mark.parametrize("skip", ["top.0", ["top.0.*"], ["*0.weight", "top.0.bias"]])
def test_a_layer_that_has_widened_is_left_as_it_is(tmp_path, skip):
    old, old_optimizer = with_first_layer(16)
    old.top(torch.ones(16)).backward()
    old_optimizer.step()
    old_optimizer.param_groups[0]["lr"] = 0.01
    save_checkpoint(tmp_path, old, old_optimizer)
    new, optimizer = with_first_layer(32)
    with pytest.raises(InputError, match=r"top\.0\.weight has the shape .*name it in skip"):
        load_checkpoint(tmp_path, new, optimizer, grow=True)
    with pytest.raises(InputError, match=r"skip has 'top\.7', which is in neither"):
        load_checkpoint(tmp_path, new, optimizer, grow=True, skip="top.7")
    with pytest.warns(UserWarning, match="is new, and keeps its first values"):
        load_checkpoint(tmp_path, new, optimizer, grow=True, skip=skip)
    torch.testing.assert_close(new.top[0].state_dict(), with_first_layer(32)[0].top[0].state_dict())
    torch.testing.assert_close(new.top[1].state_dict(), old.top[1].state_dict())
    assert (set(optimizer.state), rates(optimizer)) == (set(new.top[1].parameters()), [0.01])


class Tempered(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm = nn.BatchNorm1d(2)

    def forward(self, batch):
        return self.norm(self.top(self.sparse(batch.features).values())).sin().mean()


def interrupted_twice(group, folder):
    """With all that lies apart from the model's parameters, and differs from rank to rank or lags."""
    by_rows = layout([0, 1], Shard(0))

    def start(sharding):
        model = sharding()
        temperature = nn.Parameter(torch.ones(()))
        dense = ZeroRedundancyOptimizer(model.module.top.parameters(), torch.optim.Adam, lr=0.05)
        optimizers = [dense, torch.optim.Adam([temperature], lr=0.05), model.fused_optimizer]
        return model, temperature, optimizers, lr_scheduler.ExponentialLR(model.fused_optimizer, 0.7)

    def train_on(job, steps):
        model, temperature, optimizers, scheduler = job
        for step in steps:
            model.zero_grad()
            temperature.grad = None
            (temperature * model(batch(group, step))).backward()
            temperature.grad = group.all_reduce(temperature.grad)
            for each in (*optimizers, scheduler):
                each.step()
        table = whole(model.state_dict()["sparse.embedding_bags.a.weight"], group)
        return [table, temperature, *model.module.top.parameters(), *model.module.norm.buffers()]

    for name, sharding in {
        "fp16": lambda: shard(Tempered(config={"data_type": DataType.FP16}), by_rows, group),
        "stock": lambda: under_stock_sharders(Tempered(), plan_of(TALL, [by_rows] * 2, 2, target="torchrec")),
    }.items():
        expected = train_on(start(sharding), range(6))
        for steps in (range(2), range(2, 4), range(4, 6)):
            job = model, _, optimizers, scheduler = start(sharding)
            load_checkpoint(folder / name, model, optimizers, stateful={"schedule": scheduler})
            found = train_on(job, steps)
            save_checkpoint(folder / name, model, optimizers, stateful={"schedule": scheduler})
        torch.testing.assert_close(
            found, expected, atol=0, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def test_a_job_that_is_interrupted_twice_ends_with_the_very_same_bits(tmp_path):
    run_ranks(2, interrupted_twice, tmp_path)


def warmed_up_under_other_sharders(group, folder):
    def warmed_up(model):
        stages = [WarmupStage(WarmupPolicy.LINEAR, 10, 0.1)]
        return model, WarmupOptimizer(CombinedOptimizer([model.fused_optimizer]), stages, lr=0.1)

    plan = plan_of(TABLES, [layout([0, 1], Shard(0)), layout([1])], 2, target="torchrec")
    stock, saved = warmed_up(under_stock_sharders(Model(optimizer=torch.optim.SGD), plan))
    for _ in range(3):
        saved.step()
    save_checkpoint(folder, stock, saved)
    ours, loaded = warmed_up(sharded(Model(optimizer=torch.optim.SGD), [layout([0])] * 2, group))
    load_checkpoint(folder, ours, loaded)
    assert rates(loaded) == pytest.approx(rates(saved)[:1])


def test_a_warm_up_resumes_under_other_sharders(tmp_path):
    run_ranks(2, warmed_up_under_other_sharders, tmp_path)


def test_a_table_is_skipped_by_its_name(tmp_path):
    saved = Model(optimizer=torch.optim.Adagrad)
    train(saved, None, range(1))
    save_checkpoint(tmp_path, saved)
    shapes = {"a": (40, 16), "b": (9, 4)}
    loaded = Model(optimizer=torch.optim.Adagrad, shapes=shapes)
    load_checkpoint(tmp_path, loaded, skip="b")
    expected = saved.sparse.embedding_bags["a"].weight, Model(shapes=shapes).sparse.embedding_bags["b"].weight
    torch.testing.assert_close(tuple(loaded.parameters()), expected)
