"""Workloads for serving: their memory and their step against closed forms, and the commands on them."""

import json

import pytest

from coshard import Cluster, Topology, Workload, make_plan
from tests.support.commands import coshard

TABLE = {"name": "t", "num_embeddings": 10**6, "embedding_dim": 64, "pooling_factors": [20]}


def serving(*tables, **settings):
    return Workload(batch_size=2048, inference=True, tables=tables, **settings)


@pytest.mark.parametrize(
    ("data_type", "row_bytes"), [("fp32", 256), ("fp16", 128), ("int8", 80), ("int4", 48)]
)
def test_a_row_is_its_values_and_when_quantised_a_scale_and_a_bias(data_type, row_bytes):
    """Those take 4 bytes, and fbgemm pads a quantised row to a multiple of 16."""
    plan = make_plan(serving(TABLE | {"data_type": data_type, "pooling_factors": [1]}), Topology(1, "cuda"))
    buffers = 2 * 2**20
    assert 10**6 * row_bytes <= plan.estimate.loads[0, 1] <= 10**6 * row_bytes + buffers


@pytest.mark.parametrize("target", ["coshard", "torchrec"])
@pytest.mark.parametrize("data_type", ["fp16", "int8"])
def test_a_step_has_no_backward_pass(target, data_type, tmp_path):
    table = TABLE | {"data_type": data_type, "constraints": {"layouts": "row_wise"}}
    make_plan(serving(table), "h100", target=target).save(tmp_path / "plan.json")
    phases = json.loads(coshard("show", tmp_path / "plan.json", "--json").stdout)["phases"]
    assert min(phases["lookup"], phases["forward_exchange"]) > 0
    assert not [
        name for name, ms in phases.items() if ms and name in ("update", "backward_exchange", "replica_sum")
    ]


def test_copies_cost_serving_nothing_to_keep_equal():
    cluster = Cluster([Topology(2, "cuda")] * 2)
    served, trained = (make_plan(serving(TABLE).replace(inference=flag), cluster) for flag in (True, False))
    assert [served.layouts["t"].strips((10**6, 64))[0].copies, served.step_ms < trained.step_ms / 3] == [
        4,
        True,
    ]


def test_a_quantised_table_cannot_be_trained():
    with pytest.raises(ValueError, match="inference"):
        Workload(batch_size=8, tables=[TABLE | {"data_type": "int8"}])


def test_diff_counts_the_weights_alone(tmp_path):
    for rank in range(2):
        table = TABLE | {"data_type": "int8", "constraints": {"layouts": "table_wise", "ranks": [rank]}}
        make_plan(serving(table), Topology(2, "cuda")).save(tmp_path / f"{rank}.json")
    found = json.loads(coshard("diff", tmp_path / "0.json", tmp_path / "1.json", "--json").stdout)
    assert found["moved_bytes"] == 80 * 10**6


def test_size_meets_a_target_with_copies_of_the_smallest_server(tmp_path):
    serving(TABLE | {"num_embeddings": 10**8, "data_type": "int8"}).save(tmp_path / "w.json")
    sizes = ("size", tmp_path / "w.json", "--topology", "l4", "--json")
    alone = json.loads(coshard(*sizes).stdout)[0]
    wanted = 10.5 * alone["samples_per_second"]
    found = json.loads(coshard(*sizes, "--samples-per-second", wanted).stdout)[0]
    assert (found["world_size"], found["copies"]) == (1, 11)
