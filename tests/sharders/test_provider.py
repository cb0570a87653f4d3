"""`PlannerProvider`, under the executor and the dry run of TorchRec 1.9."""

import pytest
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology
from torchrec.distributed.sharding_plan import get_default_sharders

import coshard_torch
from coshard import InputError
from coshard_torch.upstream.torchrec import DefaultPlannerProvider
from tests.support.devices import needs_torchrec
from tests.support.models import Model, bags_of, loss_of
from tests.support.ranks import run_ranks

SHAPES = {"a": (10**8, 256), "b": (9, 16)}
GIB = 2**30


@pytest.mark.parametrize("sharders", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
def test_the_selected_options_have_every_tables_bytes_on_its_ranks(sharders):
    planner = coshard_torch.Planner(Topology(8, "cuda"))
    assert planner.get_selected_options() == []
    entries = planner.plan(Model(device="meta", shapes=SHAPES), sharders()).plan["sparse"]
    a, b = planner.get_selected_options()
    assert (a.fqn, a.sharding_type, b.fqn) == ("sparse.a", entries["a"].sharding_type, "sparse.b")
    assert {shard.rank for shard in a.shards} == set(entries["a"].ranks)
    assert a.total_storage.hbm + a.total_storage.ddr == pytest.approx(4 * 256 * 10**8, rel=0.01)


def test_the_provider_is_refused_by_a_torchrec_without_the_interface(monkeypatch):
    monkeypatch.setattr("coshard_torch.planning.provider.DefaultPlannerProvider", object)
    with pytest.raises(InputError, match=r"needs TorchRec 1\.9"):
        coshard_torch.PlannerProvider()


@needs_torchrec((1, 9), "has no planner interface")
@pytest.mark.parametrize("sharders", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
def test_a_dry_run_plans_each_sku_on_its_own_hardware(sharders):
    from torchrec.distributed.planner.dry_run.api import DryRunOrchestrator
    from torchrec.distributed.planner.dry_run.types import DryRunRequest
    from torchrec.distributed.planner.executor import DefaultPlannerExecutor
    from torchrec.distributed.planner.types import PlannerSessionContext

    provider = coshard_torch.PlannerProvider({"OLD": "v100-16gb"})
    assert isinstance(provider, DefaultPlannerProvider)
    model = Model(device="meta", shapes=SHAPES)
    request = DryRunRequest(
        model, sharders(), 2, 2, 512, ddr_gb=1, training_framework="apf", sku_list=["H100", "OLD"]
    )
    context = PlannerSessionContext(request=request, results={})
    results = DryRunOrchestrator(DefaultPlannerExecutor(provider)).plan(request, context)
    assert results["H100"].success
    assert results["H100"].estimated_max_hbm_bytes == pytest.approx(2 * 256 * 10**8, rel=0.01)
    assert results["H100"].critical_path_ms > 0
    assert provider.planners["H100"].last_plan.machine.hbm_cap[0] > 70 * GIB
    assert not results["OLD"].success
    assert results["OLD"].planner_error_type.name == "INSUFFICIENT_STORAGE"


@needs_torchrec((1, 9), "has no planner interface")
def test_a_size_in_the_request_counts_even_if_it_is_torchrecs_default():
    from torchrec.distributed.planner.executor import DefaultPlannerExecutor
    from torchrec.distributed.planner.types import PlannerSessionContext, ShardingPlanRequest

    provider = coshard_torch.PlannerProvider()
    request = ShardingPlanRequest(Model(device="meta"), get_default_sharders(), 2, 2, 8, hbm_gb=32)
    DefaultPlannerExecutor(provider).run("H100", PlannerSessionContext(request=request, results={}))
    assert provider.planners["H100"].last_plan.machine.hbm_cap == (32 * GIB,)


def under_the_executor(group):
    from torchrec.distributed.planner.api import ProductionPlannerOrchestrator
    from torchrec.distributed.planner.executor import DefaultPlannerExecutor
    from torchrec.distributed.planner.types import PlannerSessionContext, ShardingPlanRequest

    model = Model()
    sharders = coshard_torch.sharders()
    request = ShardingPlanRequest(model, sharders, 2, 2, 8, compute_device="cpu")
    orchestrator = ProductionPlannerOrchestrator(
        DefaultPlannerExecutor(coshard_torch.PlannerProvider()), "H100"
    )
    result = orchestrator.plan(request, PlannerSessionContext(request=request, results={}))["H100"]
    assert len(result.sharding_options) == (0 if group.rank else 2)
    sharded = DistributedModelParallel(model, plan=result.sharding_plan, sharders=sharders)
    batch = bags_of(range(4))
    assert loss_of(sharded(batch)).item() == pytest.approx(loss_of(Model()(batch)).item(), abs=1e-5)


@needs_torchrec((1, 9), "has no planner interface")
def test_a_job_runs_the_plan_that_the_executor_gives():
    run_ranks(2, under_the_executor)
