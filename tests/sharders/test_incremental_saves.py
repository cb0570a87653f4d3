"""An incremental save has every change, however it was made, and little else."""

import json
import os
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torchrec import KeyedJaggedTensor
from torchrec.optim import RowWiseAdagrad

import coshard_torch
from coshard import InputError, Replicate, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.checkpoint import writing
from coshard_torch.checkpoint.contents import Contents
from tests.support.batches import use_small_batches
from tests.support.habits import LAYOUTS, ROWS, TABLES, A, Net, batch, plan_with, shard
from tests.support.layouts import layout, plan_of
from tests.support.models import ANY_BANDS, Model, sharded, under_stock_sharders
from tests.support.ranks import run_ranks


def tensors_of(checkpoint):
    saved = Contents(checkpoint)
    return {key: saved.read(key) for key in saved.own_key if not key.startswith("coshard.")}


def assert_increment_is_right(folder, model):
    """It must be an increment, and hold the very bits that a full save does."""
    with mock.patch("coshard_torch.checkpoint.chain._MOST_SHARE_OF_FULL", 100):
        increment = save_checkpoint(folder / "run", model, incremental=True)
    assert "parent" in json.loads((increment / "coshard.json").read_text())
    with mock.patch.object(type(model.module.sparse), "start_marks"):
        full = save_checkpoint(folder / "full", model)
    if torch.distributed.get_rank() == 0:
        torch.testing.assert_close(tensors_of(increment), tensors_of(full), atol=0, rtol=0)


def shards_of(value):
    return [each.tensor for each in value.local_shards()] if hasattr(value, "local_shards") else [value]


def changed_in_every_way(group, chosen, folder):
    use_small_batches(8192)
    warnings.simplefilter("ignore")
    model = shard(Net(torch.optim.Adam), chosen, group)
    table = model.module.sparse.embedding_bags["a"]
    held = []

    def write_into(tensors):
        for tensor in tensors:
            tensor.detach().numpy()[:2] += 1

    def state():
        return model.fused_optimizer.state_dict()["state"][A]["a.exp_avg_sq"]

    changes = [
        lambda: model(batch(group, 0))[0].backward(),
        lambda: write_into([table.weight.data]),
        lambda: write_into(shards_of(state())),
        lambda: held.extend([*shards_of(model.state_dict()[A]), table.weight.data]),
        lambda: write_into(held[:-1]),
        lambda: write_into([held.pop()]),
        lambda: held.clear() or model(batch(group, 1))[0].backward(),
        lambda: model.module.sparse.embedding_bags["b"].load_state_dict({"weight": torch.ones(9, 16)}),
        lambda: (
            model(batch(group, 2))[0].backward() or coshard_torch.reshard(model, plan_with(LAYOUTS["grid"]))
        ),
    ]
    save_checkpoint(folder / "run", model, incremental=True)
    for change in changes:
        change()
        assert_increment_is_right(folder, model)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each not in ("row-wise", "row by row")))
        for each in LAYOUTS
    ],
)
def test_every_change_is_saved_however_it_was_made(tmp_path, name):
    run_ranks(4, changed_in_every_way, LAYOUTS[name], tmp_path, local=2)


def size_of(checkpoint):
    return sum(each.stat().st_size for each in checkpoint.iterdir())


def one_percent(group, folder):
    rows = 40_000
    tables = [{"name": "a", "num_embeddings": rows, "embedding_dim": 32}]

    def net():
        return Model(optimizer=RowWiseAdagrad, shapes={"a": (rows, 32)})

    by_rows = layout([0, 1], Shard(0))
    models = {
        "by rows": sharded(net(), [by_rows], group, tables),
        "in fbgemm": sharded(net(), [layout([1, 0], Shard(1))], group, tables, kernel="fbgemm"),
        "row by row": sharded(net(), [layout([0, 1], Shard(0, split_factor=rows))], group, tables),
        "replicated": sharded(net(), [layout([0, 1], Replicate())], group, tables),
        "stock": under_stock_sharders(net(), plan_of(tables, [by_rows], 2, target="torchrec")),
    }
    for name, model in models.items():
        full = save_checkpoint(folder / name, model)
        for step in range(2):
            ids = torch.arange(step + 100 * group.rank, rows, 200)
            model(
                KeyedJaggedTensor(["a", "shared"], ids, lengths=torch.tensor([200, 0]))
            ).values().sum().backward()
            # What a training loop does to all parameters must not count as a write.
            model.zero_grad()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            with mock.patch.object(writing, "changed_rows", wraps=writing.changed_rows) as comparing:
                increment = save_checkpoint(folder / name, model, incremental=True)
            assert size_of(increment) < 0.03 * size_of(full), name
            if step and name not in ("replicated", "stock"):
                assert not comparing.called, name
        whole = save_checkpoint(folder / f"{name}, whole", model)
        torch.testing.assert_close(tensors_of(increment), tensors_of(whole), atol=0, rtol=0)


def test_a_hundredth_of_the_rows_takes_under_three_hundredths_of_the_bytes(tmp_path):
    run_ranks(2, one_percent, tmp_path)


def with_other_bands(group, folder):
    warnings.simplefilter("ignore")
    model = shard_with_bands(group, layout([0, 1], Shard(1)))
    save_checkpoint(folder / "run", model, incremental=True)
    for chosen in (layout([1, 0], Shard(1)), layout([0, 1], Shard(0))):
        model(batch(group, 0))[0].backward()
        coshard_torch.reshard(model, plan_of(TABLES, [chosen, layout([0])], 2, constraints=ANY_BANDS))
        assert_increment_is_right(folder, model)


def shard_with_bands(group, chosen):
    return sharded(Net(RowWiseAdagrad), [chosen, layout([0])], group, TABLES)


def test_a_table_whose_bands_have_changed_is_saved_whole(tmp_path):
    run_ranks(2, with_other_bands, tmp_path)


def chain_of(folder, model, count, rows=1, keep=2):
    """The folder's checkpoints after each of `count` saves, between which so many rows change."""
    listings = []
    for step in range(count):
        model.state_dict()[A][:rows] += 1
        save_checkpoint(folder, model, step=step, incremental=True, keep=keep)
        listings.append(sorted(int(each.name[-6:]) for each in folder.iterdir()))
    return listings


def tall():
    return Model(shapes={"a": (40 * ROWS, 16)})


def test_pruning_keeps_what_is_needed_and_a_long_chain_starts_again(tmp_path):
    listings = chain_of(tmp_path, tall(), 19)
    assert listings[16:] == [list(range(1, 18)), list(range(1, 19)), [18, 19]]


def test_a_chain_that_has_grown_large_starts_again(tmp_path):
    assert chain_of(tmp_path, tall(), 5, rows=12 * ROWS, keep=1) == [[1], [1, 2], [1, 2, 3], [4], [4, 5]]


def flip_a_byte(checkpoint):
    file = checkpoint / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def replace_by_another(checkpoint):
    shutil.rmtree(checkpoint)
    save_checkpoint(checkpoint.parent.with_name("other"), tall()).rename(checkpoint)


@pytest.mark.parametrize("link", [1, 2])
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (shutil.rmtree, ", which is missing"),
        (lambda checkpoint: (checkpoint / "coshard.json").unlink(), ", which has lost its coshard.json"),
        (replace_by_another, ", which has been replaced"),
        (flip_a_byte, "/__0_0.distcp is corrupt"),
        (lambda checkpoint: os.truncate(checkpoint / "__0_0.distcp", 9), "/__0_0.distcp is truncated"),
    ],
)
def test_a_missing_or_damaged_link_is_refused_by_name(tmp_path, link, damage, fault):
    model = tall()
    chain_of(tmp_path / "run", model, 3)
    damage(tmp_path / f"run/checkpoint-00000{link}")
    loaded = tall()
    with pytest.raises(InputError, match=f"checkpoint-00000{link}{fault}"):
        load_checkpoint(tmp_path / "run", loaded)
    assert torch.equal(loaded.state_dict()[A], tall().state_dict()[A])
    if damage is not flip_a_byte:
        # The job that is still running does not build on it.
        save_checkpoint(tmp_path / "run", model, incremental=True)
        load_checkpoint(tmp_path / "run", loaded)
        assert torch.equal(loaded.state_dict()[A], model.state_dict()[A])


def test_after_going_back_an_increment_builds_on_what_was_loaded(tmp_path):
    model = tall()
    chain_of(tmp_path, model, 3, keep=9)
    load_checkpoint(tmp_path / "checkpoint-000001", model)
    saved = save_checkpoint(tmp_path, model, incremental=True, keep=1)
    assert sorted(each.name[-1] for each in tmp_path.iterdir()) == ["1", "4"]
    assert torch.equal(tensors_of(saved)[f"model.{A}"], model.state_dict()[A])


def test_a_chain_grows_and_knows_when_it_has_diverged(tmp_path):
    model = tall()
    chain_of(tmp_path, model, 2)
    taller = Model(shapes={"a": (41 * ROWS, 16)})
    with pytest.warns(UserWarning, match="has grown"):
        load_checkpoint(tmp_path, taller, grow=True)
    assert torch.equal(taller.state_dict()[A][: 40 * ROWS], model.state_dict()[A])
    model.state_dict()[A][-1] = float("nan")
    chain_of(tmp_path, model, 3, keep=1)
    with pytest.raises(InputError, match=r"training had diverged.*checkpoint-000002 to go back"):
        load_checkpoint(tmp_path, model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_loader_fails_on_an_increment_and_never_gives_stale_rows(tmp_path):
    chain_of(tmp_path, tall(), 2)
    with pytest.raises(CheckpointException, match="Missing key"):
        dcp.load({"model": tall().state_dict()}, checkpoint_id=tmp_path / "checkpoint-000002")
