"""What TorchRec jobs do with a sharded model, in every kind of layout, against the unsharded model."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.optimizers import in_backward_optimizer_filter

import coshard
import coshard_torch
from coshard import InputError
from coshard_torch.commands.model import take_step
from tests.support.habits import (
    LAYOUTS,
    A,
    Batch,
    Net,
    assert_agree,
    batch,
    over_all_layouts,
    plan_with,
    rows_seen,
    shard,
    train,
)
from tests.support.ranks import run_ranks


def reshard_in_flight(group, chosen):
    model, twin = shard(Net(), chosen, group), Net()
    others = [each for each in LAYOUTS.values() if each != chosen]
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, group.device)
    batches = iter([batch(group, step) for step in range(4)])
    for step in range(4):
        pipeline.progress(batches)
        twin(batch(None, step))[0].backward()
        if step < 2:
            coshard_torch.reshard(model, plan_with(others[-1 - 3 * step]))
    pipeline.detach()
    loss, _ = model(batch(group, 4))
    coshard_torch.reshard(model, plan_with(chosen))
    loss.backward()
    twin(batch(None, 4))[0].backward()
    assert_agree(model, twin, group)


def test_resharding_with_prefetched_batches_or_before_a_backward_pass():
    over_all_layouts(reshard_in_flight)


def freed_at_once(group, chosen):
    gc.disable()
    model = shard(Net(), chosen, group)
    model(batch(group, 0))[0].backward()
    old = [weakref.ref(store) for store in model.module.sparse.engine.table_store.stores]
    coshard_torch.reshard(model, plan_with(LAYOUTS["grid"]))
    assert {each() for each in old} <= {None, *model.module.sparse.engine.table_store.stores}


def test_a_reshard_frees_the_old_tables_without_waiting_for_the_garbage_collector():
    over_all_layouts(freed_at_once)


def recomputed(group, chosen):
    for kernel, reentrant in (("auto", False), ("fbgemm", False), ("auto", True)):
        model, twin = shard(Net(), chosen, group, kernel=kernel), Net()

        def run(start, net=model.module):
            return net(batch(group, 0))[0] + start

        checkpoint(run, torch.zeros((), requires_grad=True), use_reentrant=reentrant).backward()
        twin(batch(None, 0))[0].backward()
        assert_agree(model, twin, group)


def test_activation_checkpointing():
    over_all_layouts(recomputed)


def frozen_later(group, chosen):
    for kernel, optimizer, options in [
        ("fbgemm", torch.optim.Adagrad, {}),
        ("auto", torch.optim.Adam, {"weight_decay": 0.1}),
    ]:
        model, twin = (
            shard(Net(optimizer, **options), chosen, group, kernel=kernel),
            Net(optimizer, **options),
        )
        assert [name for name, _ in model.named_parameters()] == [name for name, _ in twin.named_parameters()]
        assert [name for name, _ in in_backward_optimizer_filter(model.named_parameters())] == [
            "top.weight",
            "top.bias",
        ]
        for step, frozen in enumerate(["", "a", "ab", "b"]):
            for net in (model.module, twin):
                for name, table in net.sparse.embedding_bags.items():
                    table.weight.requires_grad_(name not in frozen)
            before = rows_seen(model)
            train(model, twin, group, [step])
            assert torch.equal(before, rows_seen(model)) == ("a" in frozen)
        if optimizer is torch.optim.Adagrad:
            assert_agree(model, twin, group)


def test_tables_are_parameters_that_can_be_frozen_and_thawed():
    over_all_layouts(frozen_later)


def through_parameters(group, chosen):
    model = shard(Net(config={"init_fn": torch.nn.init.normal_}), chosen, group)
    table = model.module.sparse.embedding_bags["a"]
    if chosen != LAYOUTS["uneven"]:
        torch.nn.init.constant_(table.weight, 3)
        assert rows_seen(model).unique().tolist() == [3]
    torch.manual_seed(group.rank)
    model.module.sparse.reset_parameters()
    seen = group.all_gather(rows_seen(model))
    assert all(torch.equal(each, seen[0]) for each in seen)
    assert (float(seen[0].std()), float(seen[0].mean())) == pytest.approx((1, 0), abs=0.05)
    assert model.double().module.sparse.embedding_bags["a"].weight.dtype == torch.float32


def test_initialising_through_parameters_and_reset_parameters():
    over_all_layouts(through_parameters)


def on_the_dense_kernel(group, folder):
    def ours(model, wanted, saved=False):
        planner = coshard_torch.Planner(Topology(group.size, "cpu"), constraints={"a": wanted})
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        planner.last_plan.save(folder / f"{group.rank}.json")
        return coshard_torch.sharding_plan(folder / f"{group.rank}.json", model) if saved else plan

    def stock(model, wanted):
        constraints = {"a": wanted, "b": ParameterConstraints(["table_wise"])}
        return EmbeddingShardingPlanner(Topology(group.size, "cpu"), constraints=constraints).plan(
            model, get_default_sharders()
        )

    def imported(model, wanted):
        plan = coshard_torch.import_plan(stock(model, wanted), model, Topology(group.size, "cpu"))
        return coshard_torch.sharding_plan(plan, model, sharders)

    sharders = coshard_torch.sharders(fused_params={"learning_rate": 0.5})
    dense = ParameterConstraints(["data_parallel"], ["dense"])
    for make, arguments in [
        (ours, [dense]),
        (ours, [ParameterConstraints(["data_parallel"]), True]),
        (stock, [dense]),
        *[(imported, [dense])] * (group.size > 1),
    ]:
        net, twin = Net(None), Net(None)
        model = DistributedModelParallel(net, plan=make(net, *arguments), sharders=sharders)
        own = dict(in_backward_optimizer_filter(model.named_parameters()))
        assert list(own) == [A, "top.weight", "top.bias"]
        others = [parameter for name, parameter in twin.named_parameters() if name in own]
        optimizers = [
            torch.optim.RMSprop(each, lr=0.01, eps=1e-3, momentum=0.5) for each in (own.values(), others)
        ]
        optimizers.append(torch.optim.SGD(twin.sparse.embedding_bags["b"].parameters(), lr=0.5))
        for step in range(3):
            train(model, twin, group, [step])
            take_step(optimizers)
        assert_agree(model, twin, group)
        coshard_torch.save_checkpoint(folder / "saved", model, optimizers[0])
        again = torch.optim.RMSprop(own.values(), lr=0.01, eps=1e-3, momentum=0.5)
        coshard_torch.load_checkpoint(folder / "saved", model, again)
        torch.testing.assert_close(again.state_dict()["state"], optimizers[0].state_dict()["state"])
    if group.size > 1:
        with pytest.raises(InputError, match="table 'a' is on the dense kernel"):
            coshard_torch.reshard(model, plan_with(LAYOUTS["table-wise"]))


@pytest.mark.parametrize("world_size", [1, 4])
def test_a_table_on_the_dense_kernel_belongs_to_the_users_optimizer(world_size, tmp_path):
    run_ranks(world_size, on_the_dense_kernel, tmp_path)


def tracked(group, chosen):
    model = shard(Net(), chosen, group)
    tracker = model.init_torchrec_delta_tracker(
        DeltaTrackerConfig(tracking_mode=TrackingMode.ID_ONLY, auto_compact=True)
    )
    for step in range(2):
        model(batch(group, step))[0].backward()
    found = group.all_gather_data({name: ids.tolist() for name, ids in tracker.get_unique_ids().items()})
    for table, keys in {"a": ["a", "shared"], "b": ["shared"]}.items():
        expected = {
            n for step in range(2) for key in keys for n in batch(None, step).features[key].values().tolist()
        }
        assert {n for each in found for n in each.get(f"sparse.embedding_bags.{table}", [])} == expected
    with pytest.raises(InputError, match="ID_ONLY"):
        shard(Net(), chosen, group).init_torchrec_delta_tracker(
            DeltaTrackerConfig(TrackingMode.MOMENTUM_LAST)
        )


def test_the_delta_tracker_gets_the_ids_that_were_trained():
    over_all_layouts(tracked)


def other_modes(group, chosen):
    model, twin = shard(Net(torch.optim.SGD), chosen, group), Net(torch.optim.SGD)
    with torch.inference_mode():
        torch.testing.assert_close(rows_seen(model), rows_seen(twin))
        model.module(batch(group, 0))
    for net, each in ((model.module, group), (twin, None)):
        loss = net.sparse(batch(each, 0).features).values().sum() / (1 if each else 4)
        loss.backward(retain_graph=True)
        loss.backward()
    assert_agree(model, twin, group)

    on_meta = Net(device="meta")
    plan = coshard_torch.sharding_plan(plan_with(chosen), on_meta)
    on_meta = DistributedModelParallel(
        on_meta, None, torch.device("meta"), plan, coshard_torch.sharders(), False
    )
    assert {key: value.size() for key, value in on_meta.state_dict().items()} == {
        k: v.size() for k, v in twin.state_dict().items()
    }
    with pytest.raises(InputError, match="sharded on the meta device"):
        on_meta(batch(group, 0))


def test_inference_mode_a_retained_graph_and_the_meta_device():
    over_all_layouts(other_modes)


def malformed(group, chosen):
    model, twin = shard(Net(), chosen, group), Net()
    ids, keys, lengths = torch.tensor([1, 2, 3]), ["a", "shared"], torch.tensor([2, 1])
    faults = {
        "3 ids, and lengths that add up to 2": KeyedJaggedTensor(keys, ids, lengths=torch.tensor([1, 1])),
        "3 ids, and lengths that add up to 9": KeyedJaggedTensor(keys, ids, lengths=torch.tensor([1, 8])),
        "a negative length, -1": KeyedJaggedTensor(keys, ids, lengths=torch.tensor([4, -1])),
        "a negative length, -2": KeyedJaggedTensor(keys, ids, offsets=torch.tensor([0, 5, 3])),
        "3 lengths, and 2 bags": KeyedJaggedTensor(keys, ids, lengths=torch.tensor([1, 1, 1])),
        "ids of the type torch.float32": KeyedJaggedTensor(keys, ids.float(), lengths=lengths),
        r"ids of the shape \(3, 1\)": KeyedJaggedTensor(keys, ids[:, None], lengths=lengths),
        "no feature 'shared'": KeyedJaggedTensor(["a", "shred"], ids, lengths=lengths),
        "no inverse_indices": KeyedJaggedTensor(
            keys, ids, lengths=ids * 0 + 1, stride_per_key_per_rank=[[1], [2]]
        ),
    }
    for message, features in faults.items():
        with pytest.raises(InputError, match=f"on rank 2, the batch has .*{message}"):
            model.module(Batch(features) if group.rank == 2 else batch(group, 0))
    train(model, twin, group, [0])
    assert_agree(model, twin, group)


def test_a_malformed_batch_on_one_rank_is_refused_on_all_and_trains_nothing():
    over_all_layouts(malformed)


def left_out(group):
    net = Net()
    with pytest.raises(coshard.InputError, match=r"pass sharders=coshard_torch.sharders\(\)"):
        DistributedModelParallel(net, plan=coshard_torch.sharding_plan(plan_with(LAYOUTS["table-wise"]), net))
    model = shard(Net(), LAYOUTS["table-wise"], group)
    with pytest.raises(InputError, match=r"use coshard_torch.reshard"):
        model.reshard({"sparse": (0, {})})
    assert "a: table-wise" in repr(model.module.sparse).replace("_", "-")


def test_mistakes_in_the_call_get_a_message_that_names_the_remedy():
    run_ranks(4, left_out, local=2)
