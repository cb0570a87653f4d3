import os
import random
import shutil
import signal
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.optim import RowWiseAdagrad

from coshard import InputError, Replicate, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.checkpoint import folder as folders
from coshard_torch.checkpoint.manifest import FileRecord
from coshard_torch.commands.model import unfused_optimizers
from tests.support.layouts import layout, plan_of, random_layout
from tests.support.models import (
    SHAPES,
    TABLES,
    Model,
    assert_same_weights,
    sharded,
    train,
    under_stock_sharders,
    whole,
)
from tests.support.ranks import outcomes_of, run_ranks

ADAPTIVE = {"adagrad": torch.optim.Adagrad, "rowwise_adagrad": RowWiseAdagrad, "adam": torch.optim.Adam}


def adaptive(optimizer="adagrad", **more):
    return Model(False, ADAPTIVE[optimizer], eps=1e-3, **more)


def uninterrupted(steps, optimizer="adagrad"):
    model = adaptive(optimizer)
    train(model, None, range(steps), total=96)
    return model


def built(group, how, optimizer="adagrad"):
    if how == "stock":
        layouts = [
            layout([1]),
            layout(range(group.size), Shard(0) if optimizer != "adagrad" else Replicate()),
        ]
        return under_stock_sharders(
            adaptive(optimizer), plan_of(TABLES, layouts, group.size, target="torchrec")
        )
    rng = random.Random(how)
    while True:
        layouts = [random_layout(rng, table, group.size) for table in TABLES]
        if optimizer != "rowwise_adagrad" or all(
            len(s.columns) == 16 for each in layouts for s in each.strips((9, 16))
        ):
            return sharded(adaptive(optimizer), layouts, group)


def two_more_steps(group, folder, how, optimizer):
    """Batches of 96 read every row, so that dense Adam is the reference for ours."""
    model = built(group, how, optimizer) if group else adaptive(optimizer)
    tables = plan_of(TABLES, [layout([0])] * 2, 1, optimizer=optimizer).tables
    unfused = unfused_optimizers(model, tables, lr=0.1)
    restored = load_checkpoint(folder, model, unfused)
    step = restored.step if restored else 0
    train(model, group, range(step, step + 2), total=96, optimizers=unfused)
    save_checkpoint(folder, model, unfused, step=step + 2, extra={"by": how})
    return step + 2


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_training_goes_on_across_world_sizes_plans_and_sharders(tmp_path, optimizer):
    for world_size, how in [
        (4, 1),
        (2, 2),
        (3, 3),
        (2, "stock"),
        (3, 4),
        (0, None),
        (2, "stock"),
        (0, None),
        (4, 5),
    ]:
        arguments = tmp_path, how, optimizer
        steps = (
            run_ranks(world_size, two_more_steps, *arguments)[0]
            if world_size
            else two_more_steps(None, *arguments)
        )
    final = adaptive(optimizer)
    assert load_checkpoint(tmp_path, final).extra == {"by": 5}
    assert_same_weights(final, uninterrupted(steps, optimizer), None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-000008", "checkpoint-000009"]


def straight_through(group, folder):
    model = built(group, 9, "adam")
    train(model, group, range(6), total=96)
    resumed = built(group, 8, "adam")
    load_checkpoint(folder, resumed)
    for found, expected in zip(resumed.state_dict().values(), model.state_dict().values(), strict=True):
        torch.testing.assert_close(whole(found, group), whole(expected, group), atol=1e-5, rtol=0)


def test_adams_moments_and_step_count_are_carried(tmp_path):
    for world_size in (4, 2, 3):
        run_ranks(world_size, two_more_steps, tmp_path, world_size, "adam")
    run_ranks(2, straight_through, tmp_path)
    unsharded = adaptive("adam")
    load_checkpoint(tmp_path, unsharded)
    (optimizer,) = unsharded.sparse.embedding_bags["a"].weight._in_backward_optimizers
    (state,) = optimizer.state.values()
    assert (state["step"], bool(state["exp_avg_sq"].any())) == (6, True)


def plain_dcp_both_ways(group, folder):
    """A script that calls torch.distributed.checkpoint itself, on stock sharders."""
    layouts = [layout([0, 1], Shard(1)), layout([0, 1], Shard(0))]
    stock = under_stock_sharders(adaptive(), plan_of(TABLES, layouts, 2, target="torchrec"))

    def state():
        return {"model": stock.state_dict(), "optimizer": stock.fused_optimizer.state_dict()}

    train(stock, group, range(2), total=96)
    dcp.save(state(), checkpoint_id=folder / "theirs")
    ours = built(group, 1)
    load_checkpoint(folder / "theirs", ours)
    train(ours, group, range(2, 4), total=96)
    dcp.load(state(), checkpoint_id=save_checkpoint(folder / "ours", ours))
    train(stock, group, range(4, 6), total=96)
    assert_same_weights(stock, uninterrupted(6), group)


def test_plain_checkpoints_of_stock_torchrec_load_both_ways(tmp_path):
    run_ranks(2, plain_dcp_both_ways, tmp_path)


def banded(group, folder):
    model = sharded(adaptive("rowwise_adagrad"), [layout([0, 1], Shard(1))] * 2, group)
    train(model, group, range(1), total=96)
    save_checkpoint(folder, model)
    other = sharded(
        adaptive("rowwise_adagrad"),
        [layout([1, 0], Shard(0, split_factor=20)), layout([0, 1], Replicate())],
        group,
    )
    with pytest.warns(UserWarning, match="mean of the old ones"):
        load_checkpoint(folder, other)
    found = other.fused_optimizer.state_dict()["state"]["sparse.embedding_bags.a.weight"]["a.momentum1"]
    (optimizer,) = (
        uninterrupted(1, "rowwise_adagrad").sparse.embedding_bags["a"].weight._in_backward_optimizers
    )
    expected = next(iter(optimizer.state.values()))["sum"][:, 0]
    torch.testing.assert_close(whole(found, group), expected)

    stock = under_stock_sharders(
        adaptive("rowwise_adagrad"), plan_of(TABLES, [layout([1])] * 2, 2, target="torchrec")
    )
    with pytest.warns(UserWarning, match="mean of the old ones"):
        load_checkpoint(folder, stock)
    if group.rank == 1:
        found = stock.fused_optimizer.state_dict()["state"]["sparse.embedding_bags.a.weight"]["a.momentum1"]
        torch.testing.assert_close(found.local_tensor(), expected)


def test_accumulators_of_other_bands_are_converted_with_a_warning(tmp_path):
    run_ranks(2, banded, tmp_path)


def grown(group, folder):
    warnings.simplefilter("ignore")
    shapes = SHAPES | {"a": (55, 16), "c": (40, 16)}
    tables = [
        {"name": name, "num_embeddings": rows, "embedding_dim": dim} for name, (rows, dim) in shapes.items()
    ]
    model = sharded(adaptive(shapes=shapes), [layout([0, 1], Shard(0))] * 3, group, tables)
    with pytest.raises(InputError, match="allow growth"):
        load_checkpoint(folder, model)
    load_checkpoint(folder, model, grow=True)
    key = "sparse.embedding_bags.a.weight"
    expected = torch.cat([uninterrupted(2).state_dict()[key], adaptive(shapes=shapes).state_dict()[key][40:]])
    torch.testing.assert_close(whole(model.state_dict()[key], group), expected)


def test_a_grown_model_loads_only_when_asked(tmp_path):
    two_more_steps(None, tmp_path, None, "adagrad")
    run_ranks(2, grown, tmp_path)


def killed_while_saving(group, folder, where):
    if group.rank == (where == "of"):
        setattr(
            folders if where == "commit" else FileRecord,
            where,
            lambda *_: os.kill(os.getpid(), signal.SIGKILL),
        )
    two_more_steps(group, folder, 7, "adagrad")


@pytest.mark.parametrize("where", ["of", "commit"])
def test_a_rank_killed_during_a_save_costs_only_the_steps_since_the_last(tmp_path, where):
    run_ranks(2, two_more_steps, tmp_path, 1, "adagrad")
    assert {each.kind for each in outcomes_of(2, killed_while_saving, tmp_path, where)} == {
        "Death",
        "RuntimeError",
    }
    assert run_ranks(3, two_more_steps, tmp_path, 2, "adagrad") == [4] * 3
    final = adaptive()
    load_checkpoint(tmp_path, final)
    assert_same_weights(final, uninterrupted(4), None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def truncate(folder):
    os.truncate(folder / "checkpoint-000002/__0_0.distcp", 100)


def flip_a_byte(folder):
    path = folder / "checkpoint-000002/__0_0.distcp"
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")


def make_foreign(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "model.pt").write_text("someone else's")


@pytest.mark.parametrize(
    ("damage", "model", "message"),
    [
        (truncate, adaptive, "__0_0.distcp is truncated.*go back to checkpoint-000001"),
        (flip_a_byte, adaptive, "__0_0.distcp is corrupt"),
        (lambda folder: (folder / "checkpoint-000002/.metadata").unlink(), adaptive, ".metadata is missing"),
        (make_foreign, adaptive, "not a checkpoint, and not empty"),
        (
            id,
            lambda: adaptive(shapes={"a": (40, 16)}),
            "it has model.sparse.embedding_bags.b.weight, which this model lacks",
        ),
        (id, lambda: adaptive(shapes=SHAPES | {"b": (9, 8)}), r"has the shape \(9, 16\) there"),
        (id, lambda: adaptive("rowwise_adagrad"), "another optimizer"),
        (id, lambda: adaptive("adam"), "with another optimizer"),
        (id, lambda: Model(optimizer=torch.optim.SGD), "another optimizer, adagrad and not sgd"),
        (id, Model, "which this optimizer lacks"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_by_name_and_left_as_it_was(
    tmp_path, damage, model, message
):
    for _ in range(2):
        two_more_steps(None, tmp_path, None, "adagrad")
    damage(tmp_path)
    before, target = contents(tmp_path), model()
    with pytest.raises(InputError, match=message) as raised:
        load_checkpoint(tmp_path, target)
    assert str(tmp_path) in str(raised.value)
    assert contents(tmp_path) == before
    assert_same_weights(target, model(), None, tolerance=0)
