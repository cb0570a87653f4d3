"""`Planner` in the place of TorchRec's, and the stock sharders running what it plans."""

import random

import numpy as np
import pytest
import torch
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim.optimizers import in_backward_optimizer_filter

import coshard
import coshard_torch
from coshard import Mesh, Shard
from coshard.placement.layout import Layout, Region
from coshard.plan.check import problems
from coshard.plan.estimate import CostModel
from coshard.planning.attempt import draft
from coshard.planning.narrowing import Scope
from coshard.planning.options import Pricer
from coshard_torch import Planner
from coshard_torch.commands.comparison import compare
from scripts.benchmarks.judge import (
    critical_ms,
    meta_model,
    pooling_constraints,
    torchrec_loads,
    torchrec_options,
)
from tests.support.devices import needs_torchrec
from tests.support.layouts import layout, machine, plan_of
from tests.support.models import (
    SHAPES,
    TABLES,
    Model,
    assert_same_weights,
    bags_of,
    loss_of,
    train,
    under_stock_sharders,
)
from tests.support.ranks import outcomes_of, run_ranks
from tests.support.recorded import WORKLOADS

needs_pods = needs_torchrec((1, 6), "knows no pods")
GIB = 1024**3
LARGE = {"a": (10**8, 128), "b": (1000, 128)}


def every_stock_layout(table, devices):
    """Each candidate of the torchrec target, on random ranks."""
    rng = random.Random(0)
    blank = draft(coshard.Workload(batch_size=64, tables=[table]), devices, "torchrec")
    tables = list(blank.tables.values())
    candidates = Pricer(CostModel(blank.workload, devices, blank.runner, "fp32")).candidates(tables, Scope())
    for option in range(len(candidates.menu)):
        bins = [rng.randrange(len(block.bins.array())) for block in candidates.menu.blocks(option)]
        yield candidates.layouts(tables, option, candidates.menu.ranks(option, bins))[table["name"]]


def stock_plan_of_every_layout(table, world_size, local, device, **settings):
    table = {"name": "t", **table}
    layouts = list(every_stock_layout(table, machine(world_size, local, device)))
    tables = [table | {"name": f"t{number}"} for number in range(len(layouts))]
    return plan_of(tables, layouts, world_size, local, "torchrec", device, **settings)


@pytest.mark.parametrize(("world_size", "local"), [(4, 4), (4, 2), (12, 4)])
@pytest.mark.parametrize(
    ("table", "optimizer"),
    [
        ({"embedding_dim": 192, "pooling_factors": [1, 30]}, "adagrad"),
        pytest.param(
            {"embedding_dim": 8, "pooling_factors": [0.4]},
            "sgd",
            marks=needs_torchrec((1, 7), "prices empty bags as full ones"),
        ),
        ({"embedding_dim": 16, "weighted": True, "pooling_factors": [3]}, "adam"),
        ({"embedding_dim": 64, "data_type": "fp16"}, "sgd"),
        ({"embedding_dim": 32, "pooling": "sequence", "pooling_factors": [20]}, "sgd"),
    ],
)
def test_the_stock_cost_model_agrees_with_torchrecs_estimators(table, optimizer, world_size, local):
    plan = stock_plan_of_every_layout(
        {"num_embeddings": 1_000_003} | table, world_size, local, "cuda", optimizer=optimizer
    )
    model, topology = meta_model(plan.workload), Topology(world_size, "cuda", local_world_size=local)
    theirs = torchrec_loads(
        coshard_torch.sharding_plan(plan, model), model, topology, 8, pooling_constraints(plan.workload)
    )
    np.testing.assert_allclose(plan.estimate.loads, theirs, rtol=2e-4)
    assert (plan.estimate.loads[:, 1] >= theirs[:, 1] - 100).all()


def test_the_timeline_under_torchrecs_formulas_is_its_critical_path():
    plan = stock_plan_of_every_layout({"num_embeddings": 1_000_003, "embedding_dim": 64}, 8, 4, "cuda")
    model, topology = meta_model(plan.workload), Topology(8, "cuda", local_world_size=4)
    options = torchrec_options(
        coshard_torch.sharding_plan(plan, model), model, topology, 8, pooling_constraints(plan.workload)
    )
    assert plan.step_ms == pytest.approx(critical_ms(options), rel=2e-4)


@needs_pods
def test_a_topologys_pods_share_the_fast_links():
    model = meta_model(
        coshard.Workload(batch_size=8, tables=[{"name": "t", "num_embeddings": 99, "embedding_dim": 8}])
    )
    planner = coshard_torch.Planner(Topology(16, "cuda", local_world_size=4, pod_size=2), hardware="gb200")
    planner.plan(model)
    assert (planner.last_plan.machine.pod_ranks, planner.last_plan.machine.pods) == (8, 2)


def test_a_prefetching_cache_needs_room_for_its_buffers():
    """TorchRec's pipeline-aware estimator gives this table 20 GiB, of which half are ids."""
    described = {"name": "t", "num_embeddings": 10**8, "embedding_dim": 128}
    model = meta_model(coshard.Workload(batch_size=8, tables=[described]))

    def used(prefetch):
        cache = CacheParams(load_factor=0.2, prefetch_pipeline=prefetch)
        wanted = ParameterConstraints(
            ["table_wise"], ["fused_uvm_caching"], pooling_factors=[2000.0], cache_params=cache
        )
        planner = coshard_torch.Planner(Topology(8, "cuda"), 8192, constraints={"t": wanted})
        planner.plan(model)
        return planner.last_plan.estimate.loads[:, 1].max()

    assert used(True) - used(False) == 9 * 8 * 8192 * 2000 * 8


def test_a_constraint_that_keeps_a_table_from_fitting_is_blamed():
    model = meta_model(
        coshard.Workload(batch_size=8, tables=[{"name": "t", "num_embeddings": 4096, "embedding_dim": 128}])
    )
    wanted = {"t": ParameterConstraints(["table_wise"], ["fused"])}
    with pytest.raises(PlannerError) as raised:
        coshard_torch.Planner(Topology(2, "cuda", hbm_cap=2 * 2**20), constraints=wanted).plan(model)
    assert raised.value.error_type.name == "STRICT_CONSTRAINTS"


@pytest.mark.parametrize("sharders", [None, coshard_torch.sharders()], ids=["stock", "ours"])
def test_table_row_wise_on_hosts_of_one_device_is_a_whole_table(sharders):
    model = meta_model(
        coshard.Workload(batch_size=8, tables=[{"name": "t", "num_embeddings": 99, "embedding_dim": 8}])
    )
    planner = coshard_torch.Planner(
        Topology(2, "cuda", local_world_size=1), constraints={"t": ParameterConstraints(["table_row_wise"])}
    )
    planner.plan(model, sharders)
    assert len(planner.last_plan.layouts["t"].ranks) == 1


def stock_sharders_match(group, table, local):
    layouts = ["table_wise", "column_wise", "row_wise", "replicated", "table_row_wise", "grid"]
    plan = stock_plan_of_every_layout(
        table | {"constraints": {"layouts": layouts}}, group.size, local, "cpu", optimizer="adagrad"
    )
    failed = [
        (each, plan.layouts[each.table]) for each in compare(plan, group, batch_size=5) if not each.passes
    ]
    assert not failed, failed
    return len(plan.layouts)


@pytest.mark.parametrize(
    ("table", "local"),
    [
        ({"embedding_dim": 24, "num_embeddings": 37}, 2),
        ({"embedding_dim": 16, "num_embeddings": 3, "weighted": True}, 2),
        ({"embedding_dim": 24, "num_embeddings": 37, "pooling": "mean"}, 2),
        ({"embedding_dim": 24, "num_embeddings": 37, "pooling": "sequence"}, 4),
    ],
)
def test_stock_sharders_run_every_candidate_of_the_torchrec_target_correctly(table, local):
    assert run_ranks(4, stock_sharders_match, table | {"pooling_factors": [1, 3]}, local, local=local)[0] >= 3


def mean_pooled_row_splits(group):
    tables = [table | {"pooling": "mean", "pooling_factors": [3]} for table in TABLES]
    row_wise = layout([0, 1], Shard(0))
    assert all(
        each.passes for each in compare(plan_of(tables, [row_wise] * 2, 2, target="torchrec"), group, 5)
    )
    with pytest.raises(coshard.InputError, match="would also divide the output of table 'b'"):
        compare(plan_of(tables, [row_wise, layout([0])], 2, target="torchrec"), group, 5)


def test_stock_sharders_get_a_mean_pooled_row_split_only_if_its_whole_collection_is_split():
    run_ranks(2, mean_pooled_row_splits)


@pytest.mark.parametrize("name", ["criteo_terabyte", "taobao"])
def test_torchrecs_own_estimators_find_our_plan_no_slower_than_its_own(name):
    workload = coshard.Workload.load(WORKLOADS / f"{name}.json")
    model, given = meta_model(workload), (Topology(4, "cuda", hbm_cap=40 * GIB), workload.batch_size)
    options = {
        "constraints": pooling_constraints(workload),
        "storage_reservation": FixedPercentageStorageReservation(0.15),
    }
    plans = [
        planner(*given, **options).plan(model, get_default_sharders())
        for planner in (Planner, EmbeddingShardingPlanner)
    ]
    ours, theirs = (torchrec_loads(plan, model, *given, options["constraints"]) for plan in plans)
    assert ours[:, 0].max() < theirs[:, 0].max()
    assert ours[:, 1].max() <= 0.85 * 40 * GIB
    imported = coshard_torch.import_plan(
        plans[1], model, given[0], batch_size=given[1], constraints=options["constraints"]
    )
    assert imported.step_ms == pytest.approx(theirs[:, 0].max(), rel=1e-4)
    again = coshard_torch.sharding_plan(imported, model)
    assert again._serialize() == plans[1]._serialize()


@pytest.mark.parametrize(
    "topology",
    [
        Topology(16, "cuda", local_world_size=8),
        coshard.Topology(8, "npu"),
        coshard.Cluster([coshard.Topology(3, "cuda")] * 2),
    ],
)
def test_any_topology_and_a_hardware_profile(topology):
    planner = Planner(topology, hardware="ascend-910b" if topology.compute_device == "npu" else "h100")
    plan = planner.plan(
        Model(device="meta", shapes=LARGE, optimizer=torch.optim.Adam), coshard_torch.sharders()
    )
    assert (set(plan.plan["sparse"]), planner.last_plan.world_size) == ({"a", "b"}, topology.world_size)
    assert (planner.last_plan.tables["a"].optimizer, problems(planner.last_plan)) == ("adam", [])


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"sharding_types": ["table_row_wise"]}, ("table_row_wise", "fused", 2)),
        ({"sharding_types": ["column_wise"], "min_partition": 64}, ("column_wise", "fused", 2)),
        ({"sharding_types": ["table_column_wise"], "min_partition": 64}, ("table_column_wise", "fused", 2)),
        ({"compute_kernels": ["dense"]}, ("data_parallel", "dense", 4)),
        (
            {"sharding_types": ["table_wise"], "compute_kernels": ["fused_uvm"]},
            ("table_wise", "fused_uvm", 1),
        ),
        (
            {
                "sharding_types": ["row_wise"],
                "compute_kernels": ["fused_uvm_caching"],
                "cache_params": CacheParams(load_factor=0.33),
            },
            ("row_wise", "fused_uvm_caching", 4),
        ),
    ],
)
def test_parameter_constraints(wanted, expected):
    constraints = {"a": ParameterConstraints(pooling_factors=[50], stochastic_rounding=False, **wanted)}
    model = Model(device="meta", shapes={"a": (10**6, 128)})
    found = (
        Planner(Topology(4, "cuda", local_world_size=2), constraints=constraints)
        .plan(model, get_default_sharders())
        .plan["sparse"]["a"]
    )
    assert (found.sharding_type, found.compute_kernel, len(found.ranks)) == expected
    assert (found.stochastic_rounding, found.cache_params) == (False, wanted.get("cache_params"))


@pytest.mark.parametrize("name", ["performance_model", "callbacks", "timeout_seconds", "plan_loader"])
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(name):
    with pytest.raises(PlannerError, match=f"the argument {name} is not supported"):
        Planner(Topology(2, "cuda"), **{name: 5})


def test_a_storage_reservation_is_honoured():
    def plan_with(share):
        constraints = {"a": ParameterConstraints(enforce_hbm=True)}
        planner = Planner(
            Topology(2, "cuda"),
            storage_reservation=FixedPercentageStorageReservation(share),
            constraints=constraints,
        )
        return planner.plan(Model(device="meta", shapes=LARGE), get_default_sharders())

    assert sorted(set(plan_with(0.2).plan["sparse"]["a"].ranks)) == [0, 1]
    with pytest.raises(PlannerError, match="cannot fit"):
        plan_with(0.3)


def test_a_models_tables_are_written_out_as_a_workload(tmp_path):
    model = torch.nn.ModuleDict(
        {"bags": Model(device="meta"), "history": Model(True, torch.optim.Adam, "meta")}
    )
    coshard_torch.workload_of(model, 64, {"a": ParameterConstraints(pooling_factors=[2, 7])}).save(
        tmp_path / "w.json"
    )
    tables = coshard.Workload.load(tmp_path / "w.json").resolved_tables
    assert list(tables) == ["bags.sparse.a", "bags.sparse.b", "history.sparse.a", "history.sparse.b"]
    described = tables["history.sparse.a"]
    assert (described.shape, described.pooling, described.optimizer, described.pooling_factors) == (
        SHAPES["a"],
        "sequence",
        "adam",
        (2, 7),
    )
    coshard.make_plan(tmp_path / "w.json", "cpu").save(tmp_path / "plan.json")
    assert set(coshard_torch.sharding_plan(tmp_path / "plan.json", model).plan) == {
        "bags.sparse",
        "history.sparse",
    }


def planned_from_the_job(group, ours, widths):
    sharders = coshard_torch.sharders() if ours else get_default_sharders()
    model, reference = (
        Model(optimizer=torch.optim.SGD, shapes=dict(zip("ab", widths, strict=True))) for _ in range(2)
    )
    plan = Planner().collective_plan(model, sharders)
    model = (
        DistributedModelParallel(model, plan=plan, sharders=sharders)
        if ours
        else under_stock_sharders(model, plan)
    )
    unfused = [weight for _, weight in in_backward_optimizer_filter(model.named_parameters())]
    train(model, group, range(3), optimizers=[torch.optim.SGD(unfused, 0.1)] if unfused else [])
    train(reference, None, range(3))
    assert_same_weights(model, reference, group)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("widths", [[(40, 1), (9, 2)], [(40, 1280), (9, 16)]])
def test_odd_and_wide_tables_get_a_layout_that_runs(ours, widths):
    run_ranks(2, planned_from_the_job, ours, widths)


def on_torchrecs_plan(group):
    model = DistributedModelParallel(Model(optimizer=torch.optim.SGD), sharders=coshard_torch.sharders())
    reference = Model(optimizer=torch.optim.SGD)
    unfused = [weight for _, weight in in_backward_optimizer_filter(model.named_parameters())]
    train(model, group, range(3), optimizers=[torch.optim.SGD(unfused, 0.1)])
    train(reference, None, range(3))
    assert_same_weights(model, reference, group)


def test_our_sharders_run_a_plan_from_torchrecs_planner():
    run_ranks(2, on_torchrecs_plan)


def failing_plan(group):
    Planner(coshard.Topology(2, "cpu", ddr_cap=GIB)).collective_plan(
        Model(device="meta", shapes=LARGE), coshard_torch.sharders()
    )


def test_a_failure_on_rank_0_is_raised_on_all_ranks():
    first, second = outcomes_of(2, failing_plan)
    assert first.message == second.message
    assert "cannot fit" in second.message


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.sequences = (
            Model(optimizer=torch.optim.SGD).sparse,
            Model(True, torch.optim.SGD).sparse,
        )
        weighted = torchrec.EmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(40, 8, "p", feature_names=["a"])], is_weighted=True
        )
        self.processed = FeatureProcessedEmbeddingBagCollection(
            weighted, PositionWeightedModuleCollection({"a": 4})
        )
        configs = [torchrec.EmbeddingConfig(64, 8, "m", feature_names=["a"])]
        zch = MCHManagedCollisionModule(
            64, torch.device("cpu"), DistanceLFU_EvictionPolicy(), eviction_interval=2, input_hash_size=40
        )
        self.managed = ManagedCollisionEmbeddingCollection(
            torchrec.EmbeddingCollection(configs), ManagedCollisionCollection({"m": zch}, configs)
        )

    def forward(self, features):
        only_a = features.permute([2])
        return self.bags(features), self.sequences(features), self.processed(only_a), self.managed(only_a)[0]


def mixed_model(group):
    reference, model, sharders = Mixed(), Mixed(), coshard_torch.sharders()
    plan = Planner().collective_plan(model, sharders)
    model = DistributedModelParallel(model, plan=plan, sharders=sharders)
    features = bags_of(range(12)[group.rank :: 2])
    losses = [loss_of(output) for output in model(features)]
    torch.testing.assert_close(losses[:2], [loss_of(output) for output in reference(features)[:2]])
    sum(losses).backward()
    return [type(child).__module__.split(".")[0] for child in model.module.children()]


def test_other_module_types_go_to_stock_sharders_in_the_same_plan():
    assert run_ranks(2, mixed_model)[0] == ["coshard_torch", "coshard_torch", "torchrec", "torchrec"]


@pytest.mark.parametrize(
    ("chosen", "pooling", "reason"),
    [
        (layout([1, 0, 2, 3], Shard(0)), "sum", "over all ranks in order"),
        (layout([0, 1], Shard(0)), "sum", "over all ranks in order"),
        (layout([[0, 1], [2, 3]], Shard(1), Shard(0), reduction="host"), "mean", "a grid needs sum pooling"),
        (layout(range(4), Shard(0, split_factor=2)), "sum", "no interleaved"),
        (
            Layout((Region(Mesh([0]), rows=range(9)), Region(Mesh([1]), rows=range(9, 40)))),
            "sum",
            "uneven row splits",
        ),
    ],
)
def test_a_layout_that_stock_sharders_get_wrong_is_never_handed_to_them(chosen, pooling, reason):
    plan = plan_of([TABLES[0] | {"pooling": pooling}], [chosen], 4, 2)
    with pytest.raises(coshard.InputError, match=reason):
        coshard_torch.sharding_plan(plan, Model(shapes={"a": SHAPES["a"]}), get_default_sharders())


@needs_pods
def test_a_stock_plan_for_pods_is_refused_in_a_job_that_has_none(monkeypatch):
    table = {
        "name": "t",
        "num_embeddings": 99,
        "embedding_dim": 8,
        "constraints": {"layouts": "table_row_wise"},
    }
    cluster = coshard.Cluster([coshard.Topology(2, "cuda")] * 4, pod_size=2)
    plan = coshard.make_plan(coshard.Workload(batch_size=8, tables=[table]), cluster, target="torchrec")
    model = meta_model(plan.workload)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    with pytest.raises(coshard.InputError, match="TOPOLOGY_DOMAIN_MULTIPLE=2"):
        coshard_torch.sharding_plan(plan, model)
    monkeypatch.setenv("TOPOLOGY_DOMAIN_MULTIPLE", "2")
    assert [each["t"].ranks for each in coshard_torch.sharding_plan(plan, model).plan.values()] in (
        [[0, 1, 2, 3]],
        [[4, 5, 6, 7]],
    )
