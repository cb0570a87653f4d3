import random
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from coshard import Cluster, Replicate, Shard, Topology, Workload, diff_plans, make_plan
from coshard.placement.layout import Layout, Region
from coshard.placement.mesh import Mesh
from coshard.plan.check import problems
from tests.support.layouts import layout, plan_of, random_layout, random_table
from tests.support.recorded import WORKLOADS

TABLE = {"name": "t", "num_embeddings": 100, "embedding_dim": 8}


def diff_of(old, new, before=TABLE, after=TABLE, worlds=(4, 4), **settings):
    return diff_plans(
        plan_of([before], [old], worlds[0], **settings), plan_of([after], [new], worlds[1], **settings)
    )


def held_values(chosen, shape, world_size):
    held = np.zeros((world_size, *shape), dtype=bool)
    for tile in chosen.tiles(shape):
        held[np.ix_(tile.holders, list(chain(*tile.rows)), tile.columns)] = True
    return held


@pytest.mark.parametrize("seed", range(40))
def test_moved_bytes_equal_a_count_value_by_value(seed):
    rng = random.Random(seed)
    table = random_table(rng, "t", num_embeddings=rng.randint(1, 200))
    shape, worlds = (table["num_embeddings"], table["embedding_dim"]), (rng.randint(1, 8), rng.randint(1, 8))
    old, new = (random_layout(rng, table, world) for world in worlds)
    lacking = held_values(new, shape, 8) & ~held_values(old, shape, 8)
    assert diff_of(old, new, table, table, worlds, optimizer="adam").moved_bytes == 12 * lacking.sum()


def test_two_spellings_of_one_layout_do_not_differ():
    by_hand = Layout((Region(Mesh([1]), rows=range(50, 100)), Region(Mesh([0]), rows=range(50))))
    assert not diff_of(layout([0, 1], Shard(0)), by_hand).differs


def test_new_rows_count_nothing():
    found = diff_of(layout([0, 1], Shard(0)), layout([0, 1], Shard(0)), after=TABLE | {"num_embeddings": 120})
    assert [(change.change, change.moved_bytes) for change in found.tables] == [("grown", 10 * 8 * 4)]


def test_a_change_of_exchange_differs_and_moves_nothing():
    found = diff_of(layout([0]), layout([0], exchange="unique"))
    assert (found.differs, found.moved_bytes, found.tables[0].change) == (True, 0, "exchange")


def test_changes_of_arithmetic_are_called_out():
    found = diff_of(
        layout([0, 1], Replicate()), layout([0, 1], Shard(1)), worlds=(4, 2), optimizer="rowwise_adagrad"
    )
    assert ["global batch" in found.arithmetic[0], "each band" in found.arithmetic[1]] == [True, True]
    assert [rank["new"] is None for rank in found.ranks()] == [False, False, True, True]


def test_other_inputs_are_listed_but_are_no_decision():
    found = diff_of(layout([0]), layout([0]), after=TABLE | {"pooling_factors": [5]})
    assert (found.differs, found.inputs) == (False, ("tables.t.pooling_factors: 1.0 -> 5.0",))


@pytest.fixture(scope="module")
def running():
    return make_plan(WORKLOADS / "nvidia_small.json", "h100")


def test_replanning_the_same_inputs_changes_nothing(running):
    rotated = {
        name: replace(
            each,
            regions=tuple(
                replace(r, mesh=Mesh(r.mesh.array() * 0)) if r.mesh.shape == (1,) else r for r in each.regions
            ),
        )
        for name, each in running.layouts.items()
    }
    for old in (running, replace(running, layouts=rotated)):
        assert make_plan(running.workload, "h100", start_from=old).to_json() == old.to_json()


def test_one_more_table_moves_little_and_costs_little(running):
    added = {"name": "added", "num_embeddings": 1_000_000, "embedding_dim": 128}
    grown = running.workload.replace(tables=[*running.workload.tables, added])
    near, fresh = make_plan(grown, "h100", start_from=running), make_plan(grown, "h100")
    existing = sum(t.num_embeddings * t.row_bytes(t.embedding_dim) for t in running.tables.values())
    assert diff_plans(running, near).moved_bytes < 0.05 * existing
    assert near.step_ms <= 1.03 * fresh.step_ms


@pytest.mark.parametrize(
    "topology", [Topology(3, "cuda"), Topology(6, "cuda"), Cluster([Topology(4, "cuda")] * 2)]
)
def test_replanning_for_other_ranks_is_valid_and_moves_no_more_than_a_fresh_plan(topology):
    workload = Workload.load(WORKLOADS / "criteo_terabyte.json")
    old = make_plan(workload, Topology(4, "cuda"), hardware="h100")
    near, fresh = (make_plan(workload, topology, hardware="h100", start_from=start) for start in (old, None))
    assert problems(near) == []
    assert near.step_ms <= 1.02 * fresh.step_ms
    assert diff_plans(old, near).moved_bytes <= diff_plans(old, fresh).moved_bytes
