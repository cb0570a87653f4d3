"""What a step on dynamic tables asks of the host, the device and the links."""

import pytest
import torch
from torchrec.distributed import TrainPipelineSparseDist

import coshard_torch
from coshard import Shard
from coshard_torch.tables import id_maps
from tests.support.devices import needs_interpreter
from tests.support.dynamic import SAMPLES, Tables, raw_bags, train_on_raw_ids, whole_state
from tests.support.layouts import layout, plan_of
from tests.support.models import loss_of
from tests.support.ranks import run_ranks
from tests.support.steps import ASCEND, WITH_TRITON, Batch, counted, one_step

LAYOUTS = [
    *(layout([0, 1], Shard(0), exchange=name) for name in ("dense", "sparse", "unique")),
    layout([0, 1], Shard(1)),
]


def plan_with(dynamic, layouts=LAYOUTS, rows=256, **settings):
    table = {"num_embeddings": rows, "embedding_dim": 16, "pooling_factors": [3], "dynamic": dynamic}
    tables = [table | {"name": f"t{number}"} for number in range(len(layouts))]
    return plan_of(tables, layouts, 2, device="npu", optimizer="adagrad", **settings)


@needs_interpreter
def test_a_step_waits_once_and_makes_the_launches_that_the_plan_counts():
    plans = [plan_with(False), plan_with(True), plan_with({"eviction": "lfu"}, LAYOUTS * 3)]
    fixed, dynamic, many = (
        whole for _, whole in run_ranks(2, one_step, plans, "auto", standin=WITH_TRITON)[0]
    )
    assert dynamic.waits == many.waits == {"copy to the host": 1}
    assert many.launches["triton _find"] == many.launches["triton _insert"] == 1
    modelled = [sum(each.launches for each in plan.estimate.overheads) for plan in plans]
    assert dynamic.launches.total() - fixed.launches.total() == modelled[1] - modelled[0], (
        dynamic.launches - fixed.launches
    )


def test_the_reference_leaves_nothing_to_an_ascends_ai_cpu():
    plans = [plan_with({"eviction": "lfu", "admit_probability": 0.5}), plan_with(False)]
    (routing, dynamic), (_, fixed) = run_ranks(2, one_step, plans, "auto", standin=ASCEND)[0]
    assert not routing.waits
    assert not dynamic.on_ai_cpu
    assert dynamic.waits == fixed.waits


def test_a_step_has_four_collectives_and_sends_what_is_predicted():
    plans = [plan_with(True, [each], rows=64_000, batch_size=400) for each in (layout([0]), *LAYOUTS)]
    found = counted(plans)
    assert [collectives for _, collectives in found] == [4] * len(plans)
    assert found[0][0].tolist() == plans[0].traffic().tolist()
    assert [sent.sum() for sent, _ in found] == pytest.approx([p.traffic().sum() for p in plans], rel=0.05)


def statistics_with_a_tally_of(group, most):
    id_maps._MOST_IN_TALLY = most
    model = Tables("sum", 64).sharded(LAYOUTS[:3], group)
    train_on_raw_ids(model, group, range(4))
    return coshard_torch.dynamic_stats(model)


def test_a_tally_is_emptied_before_it_overflows_and_loses_nothing():
    assert run_ranks(2, statistics_with_a_tally_of, 1) == run_ranks(2, statistics_with_a_tally_of, 2**31 - 1)


class WithLoss(Tables):
    def forward(self, batch):
        loss = 2 * loss_of(self.sparse(batch.features)) / SAMPLES
        return loss, loss.detach()


def pipelined(group):
    reference = Tables("sequence", 64)
    model = WithLoss("sequence", 64).sharded([LAYOUTS[2], LAYOUTS[0], layout([1])], group)
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, group.device)
    batches = iter([Batch(raw_bags(step, range(SAMPLES)[group.rank :: 2])) for step in range(6)])
    for step in range(3):
        pipeline.progress(batches)
        train_on_raw_ids(reference, None, [step])
    torch.testing.assert_close(whole_state(model, group), whole_state(reference), atol=1e-5, rtol=0)
    assert model.module.sparse.forward.__class__.__name__ == "PipelinedForward"


def test_ids_that_a_pipeline_sends_ahead_take_no_row_until_their_step():
    run_ranks(2, pipelined)
