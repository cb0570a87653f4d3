"""No save loses what a job has trained, and no load takes in what is damaged or runs what it reads."""

import json
import os
import pickle
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from coshard import InputError, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from tests.support.commands import on_ranks
from tests.support.layouts import layout
from tests.support.models import Model, assert_same_weights, sharded, train
from tests.support.ranks import outcomes_of, run_ranks

NAN = float("nan")


def with_top(**options):
    model = Model(optimizer=torch.optim.Adagrad, eps=1e-3, **options)
    model.top = nn.Linear(3, 1)
    return model


def steps_in(folder):
    return sorted(json.loads(each.read_text())["step"] for each in folder.glob("checkpoint-*/coshard.json"))


def diverges_on_one_rank(group, folder):
    for name, key in {"table": "sparse.embedding_bags.a.weight", "dense": "top.bias"}.items():
        model = sharded(with_top(), [layout([0, 1], Shard(0))] * 2, group)
        save_checkpoint(folder / name, model, step=1)
        sound = save_checkpoint(folder / name, model, step=2)
        value = model.state_dict()[key]
        if group.rank == 1 or name == "dense":
            (value.local_shards()[0].tensor if name == "table" else value)[0] = float("inf")
        for step in (3, 4, 5):
            save_checkpoint(folder / name, model, step=step)
        assert steps_in(folder / name) == [2, 4, 5]
        with pytest.raises(InputError, match=f"{key} is not finite; load {sound} to go back"):
            load_checkpoint(folder / name, model)
        assert load_checkpoint(sound, model).step == 2
        for step in (6, 7):
            save_checkpoint(folder / name, model, step=step)
        assert steps_in(folder / name) == [6, 7]


def test_the_last_finite_checkpoint_is_never_pruned(tmp_path):
    run_ranks(2, diverges_on_one_rank, tmp_path)


def test_a_checkpoint_whose_optimizer_state_is_finite_stays_too(tmp_path):
    model = with_top()
    optimizer = torch.optim.Adagrad(model.top.parameters())
    model.register_buffer("mask", torch.tensor([-float("inf")]))
    save_checkpoint(tmp_path, model, optimizer, step=1, keep=1)
    optimizer.state[model.top.bias]["sum"].fill_(NAN)
    save_checkpoint(tmp_path, model, optimizer, step=2, keep=1)
    model.top.bias.data.fill_(NAN)
    save_checkpoint(tmp_path, model, optimizer, step=3, keep=1)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_train_stops_when_it_diverges_and_keeps_what_was_sound(tmp_path):
    workload = tmp_path / "small.yaml"
    tables = [{"name": name, "num_embeddings": 50, "embedding_dim": 8} for name in "ab"]
    workload.write_text(json.dumps({"batch_size": 16, "tables": tables}))
    flags = ["--workload", workload, "--checkpoint", tmp_path / "run", "--checkpoint-every", 2]
    assert on_ranks(1, "coshard_torch.train", *flags, "--steps", 4).returncode == 0
    done = on_ranks(1, "coshard_torch.train", *flags, "--steps", 10**6, "--lr", "1e30")
    assert (done.returncode, "training diverged by step 6" in done.stderr) == (1, True), done.stderr
    assert steps_in(tmp_path / "run") == [2, 4]


def saves_twice(group, folder):
    for step in (90, 100):
        save_checkpoint(folder, with_top(), step=step)


@pytest.mark.parametrize("partly", [None, {"weights_only": True}, {"tables": "a"}], ids=str)
def test_a_job_that_has_not_resumed_from_a_folder_may_not_save_into_it(tmp_path, partly):
    run_ranks(1, saves_twice, tmp_path)
    model = with_top()
    if partly:
        load_checkpoint(tmp_path, model, **partly)
    with pytest.raises(InputError, match="this one has not resumed from it"):
        save_checkpoint(tmp_path, model, step=1)
    assert steps_in(tmp_path) == [90, 100]


def test_another_model_of_the_same_process_may_not_save_into_the_folder(tmp_path):
    save_checkpoint(tmp_path, with_top(), step=1000)
    with pytest.raises(InputError, match="it has the checkpoints of another model"):
        save_checkpoint(tmp_path, Model(shapes={"other": (4, 4)}), keep=1)
    assert steps_in(tmp_path) == [1000]


def dies_while_saving(group, folder):
    model = with_top()
    load_checkpoint(folder, model)
    os.fsync = lambda _: os._exit(9)
    save_checkpoint(folder, model)


def test_drafts_of_killed_saves_do_not_pile_up(tmp_path):
    run_ranks(1, saves_twice, tmp_path)
    for _ in range(3):
        assert [each.kind for each in outcomes_of(1, dies_while_saving, tmp_path)] == ["Death"]
        assert len(list(tmp_path.glob(".*"))) == 1
    run_ranks(1, resumes_and_saves, tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint-000002", "checkpoint-000003"]


def resumes_and_saves(group, folder):
    model = with_top()
    save_checkpoint(folder, model, step=load_checkpoint(folder, model).step + 1)


def encoder(seed):
    """Its dense layers have the keys of a collection's tables."""
    model = Model(optimizer=torch.optim.Adagrad, eps=1e-3)
    torch.manual_seed(seed)
    model.embeddings = nn.ModuleDict({"positions": nn.Embedding(4, 8), "LayerNorm": nn.LayerNorm(8)})
    model.embedding_bags = nn.ModuleDict({"words": nn.EmbeddingBag(5, 8)})
    return model


def with_names_of_tables(group, folder):
    saved = sharded(encoder(1), [layout([0, 1], Shard(0))] * 2, group)
    dense = [*saved.module.embeddings.parameters(), *saved.module.embedding_bags.parameters()]
    optimizer = torch.optim.Adam(dense)
    sum(each.sum() for each in dense).backward()
    optimizer.step()
    save_checkpoint(folder, saved, optimizer)
    loaded = encoder(2)
    other = torch.optim.Adam([*loaded.embeddings.parameters(), *loaded.embedding_bags.parameters()])
    load_checkpoint(folder, loaded, other)
    assert_same_weights(saved, loaded, group, tolerance=0)
    torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
    with pytest.raises(InputError, match="no table 'positions'"):
        load_checkpoint(folder, loaded, tables="positions")


def test_a_dense_layer_is_no_table_whatever_its_name(tmp_path):
    run_ranks(2, with_names_of_tables, tmp_path)


def save_plainly(folder, model, **more):
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        dcp.save({"model": model.state_dict() | more}, checkpoint_id=folder)


@pytest.mark.parametrize("key", ["sparse.embedding_bags.a.weight", "top.weight"])
def test_a_plain_folder_is_checked_by_its_own_checksums(tmp_path, key):
    model = with_top()
    train(model, None, range(2))
    save_plainly(tmp_path, model)
    (file,) = tmp_path.glob("*.distcp")
    row = model.state_dict()[key][0].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    loaded = with_top()
    with pytest.raises(InputError, match=r"__0_0\.distcp is corrupt"):
        load_checkpoint(tmp_path, loaded)
    assert_same_weights(loaded, with_top(), None, tolerance=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class WithExtraState(Model):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_reading_a_checkpoint_calls_nothing_that_it_names(tmp_path):
    call = MakesAFolder(tmp_path / "ran")
    save_plainly(tmp_path / "in a value", Model(), _extra_state=call)
    (tmp_path / "in the metadata").mkdir()
    (tmp_path / "in the metadata/.metadata").write_bytes(pickle.dumps(call))
    with pytest.raises(InputError, match="cannot be read without running code"):
        load_checkpoint(tmp_path / "in a value", WithExtraState())
    with pytest.raises(InputError, match=r"it would call posix\.mkdir"):
        load_checkpoint(tmp_path / "in the metadata", Model())
    assert not call.path.exists()


def test_a_modules_extra_state_comes_back_or_is_refused_at_the_save(tmp_path):
    model = WithExtraState()
    model.state = Namespace(temperature=1.7)
    with pytest.raises(InputError, match=r"_extra_state holds an object of argparse\.Namespace"):
        save_checkpoint(tmp_path, model)
    with torch.serialization.safe_globals([Namespace]):
        save_checkpoint(tmp_path, model)
        loaded = WithExtraState()
        load_checkpoint(tmp_path, loaded)
    assert loaded.state == model.state
