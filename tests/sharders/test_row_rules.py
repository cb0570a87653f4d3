"""How raw ids become rows is part of a table, and no load, export or reshard changes it in silence."""

import json

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel

import coshard_torch
from coshard import InputError, Topology, Workload, make_plan
from coshard_torch import load_checkpoint, save_checkpoint
from tests.support.commands import coshard, on_ranks
from tests.support.logs import click_columns, write_csv
from tests.support.ranks import run_ranks


def workload(rows=100, **rule):
    return Workload(
        batch_size=4,
        tables=[{"name": "user", "num_embeddings": rows, "embedding_dim": 8}],
        data={"hash_version": 1, "ids": {"user": rule}},
    )


def plan_for(described):
    return make_plan(described, Topology(1, "cpu"))


def unsharded(rows):
    config = EmbeddingBagConfig(rows, 8, "user", feature_names=["user"])
    return torch.nn.ModuleDict({"sparse": EmbeddingBagCollection([config])})


def under(described):
    model = unsharded(described.tables[0].num_embeddings)
    sharders = coshard_torch.sharders()
    plan = coshard_torch.sharding_plan(plan_for(described), model, sharders)
    return DistributedModelParallel(model, plan=plan, sharders=sharders)


def under_other_rules(group, folder):
    model = under(workload(salt=1))
    save_checkpoint(folder / "hashed", model)
    for other, change in [
        (workload(salt=2), "salt 2, and had 1"),
        (workload(120, salt=1), "rows 120, and had 100"),
        (workload(salt=1, separator="|"), "separator '|', and had None"),
        (workload(), "were hashed, and are now row numbers"),
    ]:
        for options in ({"grow": True}, {"weights_only": True}, {"tables": "user"}):
            with pytest.raises(InputError, match=f"would read other ids' rows, for .*{change}.*--from"):
                load_checkpoint(folder / "hashed", under(other), **options)
    with pytest.raises(InputError, match=r"would lose what it learned: .*salt 2"):
        coshard_torch.reshard(model, plan_for(workload(salt=2)))
    # A model that states no rule takes the checkpoint's, and hands it on.
    with pytest.raises(InputError, match="rows 120, and had 100"):
        load_checkpoint(folder / "hashed", unsharded(120), grow=True)
    heir = unsharded(100)
    load_checkpoint(folder / "hashed", heir)
    save_checkpoint(folder / "heir", heir)
    with pytest.raises(InputError, match="salt 2, and had 1"):
        load_checkpoint(folder / "heir", under(workload(salt=2)))

    save_checkpoint(folder / "numbered", under(workload()))
    with pytest.warns(UserWarning, match="has grown"):
        assert load_checkpoint(folder / "numbered", under(workload(120)), grow=True)


def test_a_rule_that_would_move_trained_ids_is_refused(tmp_path):
    run_ranks(1, under_other_rules, tmp_path)


def test_a_model_trains_on_from_new_logs_only_if_every_id_keeps_its_row(tmp_path):
    monday = write_csv(tmp_path / "monday.csv", click_columns(600))
    tuesday = write_csv(tmp_path / "tuesday.csv", click_columns(1500))
    old, anew, kept = (tmp_path / f"{name}.json" for name in ("old", "anew", "kept"))
    coshard("profile", monday, "--batch-size", 32, "--rows-per-id", 1, "-o", old)
    coshard("profile", tuesday, "--batch-size", 32, "--rows-per-id", 1, "-o", anew)
    coshard("profile", tuesday, "--from", old, "-o", kept)

    def trained(described, log, steps):
        flags = "--workload", described, "--data", log, "--steps", steps, "--checkpoint", tmp_path / "run"
        return on_ranks(1, "coshard_torch.train", *flags, "--grow")

    def exported(described):
        flags = "-o", tmp_path / "out", "--workload", described
        return on_ranks(1, "coshard_torch.export", tmp_path / "run", *flags)

    assert trained(old, monday, 3).returncode == 0
    assert "would read other ids' rows" in trained(anew, tuesday, 6).stderr
    assert "resumed from" in trained(kept, tuesday, 6).stderr
    assert "was not trained from this workload" in exported(anew).stderr
    assert exported(kept).returncode == 0
    tables = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["tables"]
    salts = {table["ids"]["column"]: table["ids"]["salt"] for table in tables.values()}
    assert salts == {name: column.salt for name, column in Workload.load(old).data.ids.items()}
