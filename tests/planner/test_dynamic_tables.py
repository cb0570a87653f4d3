"""Planning dynamic tables, and sizing them from a log."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coshard import (
    Dynamic,
    InputError,
    Mesh,
    Replicate,
    Shard,
    Topology,
    Workload,
    id_rows,
    make_plan,
)
from coshard.arrays import mix
from coshard.placement.layout import Layout, Region
from coshard.profile.counting import ColumnCounter
from coshard.profile.forecast import Forecast
from coshard.profile.samples import LoggedClicks
from tests.support.commands import coshard
from tests.support.layouts import layout, plan_of
from tests.support.logs import click_columns, plain_hash, write_csv

SMALL = {"name": "t", "num_embeddings": 100, "embedding_dim": 8, "pooling_factors": [50], "dynamic": True}


def workload(**changes):
    return Workload(batch_size=4096, tables=[SMALL | changes])


def test_copies_are_offered_only_for_inference():
    def copies(described):
        plan = make_plan(described, "h100")
        return max(strip.copies for strip in plan.layouts["t"].strips(plan.tables["t"].shape))

    assert copies(workload(dynamic=False)) > 1
    assert copies(workload()) == 1
    assert copies(workload().replace(inference=True)) > 1
    with pytest.raises(InputError, match="has no layout among replicated"):
        make_plan(workload(constraints={"layouts": ["replicated"]}), "h100")


@pytest.mark.parametrize(("target", "device"), [("torchrec", "cuda"), ("recsdk", "npu")])
def test_the_other_targets_say_what_to_do(target, device):
    with pytest.raises(InputError, match="only Coshard's sharders run dynamic tables; use --target coshard"):
        make_plan(workload(), Topology(2, device), target=target)


@given(st.integers(1, 40), st.integers(1, 8), st.sampled_from([1, 3, 10**6]))
def test_no_layout_cuts_a_bucket(buckets, parts, split_factor):
    table = workload(num_embeddings=64 * buckets - 1).tables[0]
    tiles = layout(range(parts), Shard(0, split_factor=split_factor)).tiles(table.shape)
    runs = sorted((run for tile in tiles for run in tile.rows), key=lambda run: run.start)
    assert [row for run in runs for row in run] == list(range(64 * buckets))
    assert all(run.start % 64 == 0 for run in runs)


def test_a_hand_written_plan_that_cannot_work_is_refused(tmp_path):
    halves = Layout(tuple(Region(Mesh([0]), rows=rows) for rows in (range(50), range(50, 128))))
    faults = {
        "cut a bucket of a dynamic table": halves,
        "copies of a dynamic table": layout([0, 1], Replicate()),
    }
    for message, faulty in faults.items():
        plan_of([SMALL], [faulty], 2).save(tmp_path / "plan.json")
        done = coshard("check", tmp_path / "plan.json")
        assert done.returncode and message in done.stdout + done.stderr


@pytest.mark.parametrize(
    "policy", [{"eviction": "fifo"}, {"ttl_steps": 0}, {"admit_probability": 1.5}, {"seed": -1}]
)
def test_a_bad_policy_is_named(policy, tmp_path):
    file = tmp_path / "workload.json"
    file.write_text(json.dumps({"batch_size": 8, "tables": [SMALL | {"dynamic": policy}]}))
    for make in (lambda: Dynamic(**policy), lambda: Workload.load(file)):
        with pytest.raises(InputError, match=next(iter(policy))):
            make()


def test_a_sheet_states_a_policy_in_columns(tmp_path):
    file = tmp_path / "tables.csv"
    header = "batch_size;8\nname;rows;dim;dynamic;eviction;ttl_steps;admit_probability\n"
    file.write_text(header + "a;64;8;TRUE;LFU;500;0,5\nb;64;8;yes;;;\nc;64;8;;;;\n")
    policies = [table.dynamic and table.dynamic.policy for table in Workload.load(file).tables]
    assert policies == [Dynamic("lfu", 500, 0.5), Dynamic(), None]
    file.write_text(header + "a;64;8;no;;500;\n")
    with pytest.raises(InputError, match=r"tables\.csv:3: ttl_steps is for a table whose dynamic is true"):
        Workload.load(file)


def test_the_commands_know_them(tmp_path):
    for name, dynamic in {"lru": True, "lfu": {"eviction": "lfu", "ttl_steps": 500}, "fixed": False}.items():
        workload(dynamic=dynamic).save(tmp_path / f"{name}-workload.json")
        make_plan(workload(dynamic=dynamic), "h100").save(tmp_path / f"{name}.json")
    lru, lfu, fixed = (tmp_path / f"{name}.json" for name in ("lru", "lfu", "fixed"))
    assert "dynamic (LFU, ids live 500 steps)" in " ".join(coshard("show", lfu).stdout.split())
    assert "copies, which would each meet other ids" in " ".join(coshard("explain", lru, "t").stdout.split())
    changed = coshard("diff", lru, lfu, "--max-slowdown", 100)
    assert (changed.returncode, "eviction is lfu, not lru" in changed.stdout) == (0, True)
    lost = coshard("diff", fixed, lru, "--max-slowdown", 100)
    assert (lost.returncode, "it was fixed, and is now dynamic" in " ".join(lost.stdout.split())) == (1, True)


def test_sizing_counts_the_map(tmp_path):
    """Its 15 bytes a row are nearly as many as these rows' own 16."""
    devices = []
    for dynamic in (False, True):
        table = SMALL | {
            "num_embeddings": 4e9,
            "embedding_dim": 4,
            "pooling_factors": [1],
            "dynamic": dynamic,
        }
        Workload(batch_size=8, optimizer="sgd", tables=[table]).save(tmp_path / "workload.json")
        done = coshard("size", tmp_path / "workload.json", "--topology", "h100", "--json")
        devices.append(
            next(
                each["world_size"]
                for each in json.loads(done.stdout)
                if each["fits"] and not each["host_tables"]
            )
        )
    assert devices == [1, 2]


@given(st.lists(st.integers(-(2**64), 2**64).map(str) | st.text("0a-+", min_size=1, max_size=4), max_size=8))
def test_a_raw_id_is_its_number_or_else_its_hash_whatever_else_is_in_the_batch(texts):
    def expected(text):
        is_number = text.removeprefix("-").isdigit() and str(int(text)) == text
        if is_number and -(2**63) <= int(text) < 2**63:
            return int(text)
        return (plain_hash(text) + 2**63) % 2**64 - 2**63

    assert id_rows(texts)[0].tolist() == list(map(expected, texts))


def profiled(folder, samples, *flags):
    log = write_csv(folder / f"{samples}.csv", click_columns(samples))
    done = coshard("profile", log, "-o", log.with_suffix(".json"), *flags)
    assert done.returncode == 0, done.stderr
    return Workload.load(log.with_suffix(".json")), " ".join(done.stderr.split())


def test_by_default_a_log_gives_dynamic_tables_that_take_later_ids(tmp_path):
    described, said = profiled(tmp_path, 600, "--samples", "3e3")
    assert all(table.dynamic for table in described.tables)
    assert "The forecast is for 3,000 samples, 5 times the logs" in said
    later = click_columns(3000) | {"item_id": [2**62 + 1, "sku-1"] * 1500}
    samples = next(
        LoggedClicks([write_csv(tmp_path / "later.csv", later)], described).training(0, 2, range(2))
    )
    assert samples.ids[1].tolist() == [2**62 + 1, *id_rows(["sku-1"])[0]]
    assert described.tables[0].num_embeddings > len(set(later["user"])) / 0.6


def test_hashing_says_how_many_ids_share_a_row(tmp_path):
    described, said = profiled(tmp_path, 2000, "--rows-per-id", 1)
    rule = described.row_rules["user"]
    rows, _ = id_rows(sorted(set(click_columns(2000)["user"]) - {None}), rule.rows, rule.salt)
    assert f"hashed, {np.mean(np.bincount(rows)[rows] > 1):.1%} share a row" in said


def test_profiling_again_keeps_the_policy_and_grows_by_a_whole_factor(tmp_path):
    old, _ = profiled(tmp_path, 100, "--samples", 100)
    old.replace(tables=[dict(table) | {"dynamic": Dynamic("lfu")} for table in old.tables]).save(
        tmp_path / "old.json"
    )
    new, said = profiled(tmp_path, 3000, "--from", tmp_path / "old.json")
    assert new.row_rules == old.row_rules
    assert new.tables[0].dynamic.policy == Dynamic("lfu")
    assert new.tables[0].num_embeddings % old.tables[0].num_embeddings == 0
    refused = coshard("profile", tmp_path / "3000.csv", "--from", tmp_path / "old.json", "--rows-per-id", 2)
    assert "--rows-per-id would do nothing" in refused.stderr
    assert "load them with --grow or grow=True: user" in said


def test_a_long_log_still_tells_that_its_ids_keep_arriving():
    counter = ColumnCounter()
    for part in np.split(np.arange(8_000_000, dtype=np.uint64) // 10, 80):
        counter.add(mix(part), None)
    counter.flush()
    assert Forecast.of(counter).ids(10) == pytest.approx(8_000_000, rel=0.15)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, count: rng.zipf(1.1, count),
        lambda rng, count: rng.zipf(1.5, count),
        lambda rng, count: rng.integers(50_000, size=count),
        lambda rng, count: np.arange(count) // 40,
    ],
    ids=["a long tail", "a short tail", "a closed set", "newcomers with many samples each"],
)
def test_the_forecast_at_ten_times_a_log_is_within_a_quarter_or_too_high(draw):
    ids = draw(np.random.default_rng(0), 300_000).astype(np.uint64)
    counter = ColumnCounter()
    counter.add(mix(ids[:30_000]), None)
    counter.flush()
    assert 0.75 < Forecast.of(counter).ids(10) / len(np.unique(ids)) < 3
