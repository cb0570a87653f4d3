import random
import warnings
from math import prod

import pytest
import torch
from torchrec.optim import RowWiseAdagrad

import coshard_torch
from coshard import Mesh, Partial, Replicate, Shard, diff_plans
from coshard_torch import comm
from coshard_torch.tensors import PlacedTensor, shard
from tests.support.layouts import layout, plan_of, random_layout, random_mesh, random_placements
from tests.support.models import TABLES, Model, assert_same_weights, sharded, train, whole
from tests.support.ranks import run_ranks
from tests.support.recorded import RESHAPE_CASES, SHARD_CASES, placements_of
from tests.support.seeds import quick_and_slow

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "adam": torch.optim.Adam,
}


def recorded_cases(group):
    for case in SHARD_CASES + RESHAPE_CASES:
        tensor = torch.arange(prod(case["shape"])).view(case["shape"])
        placed = shard(tensor, Mesh(case["mesh"]), placements_of(case["placements"]))
        if "locals" in case:
            held = case["locals"].get(str(group.rank), {"rows": [], "cols": []})
            assert placed.local.tolist() == tensor[held["rows"]][:, held["cols"]].tolist(), case
        else:
            placed = placed.reshape(case["target_shape"])
            held = case["output_locals"].get(
                str(group.rank), {"flat_indices": [], "shape": [0] * len(placed.shape)}
            )
            assert (placed.local.flatten().tolist(), list(placed.local.shape)) == (
                held["flat_indices"],
                held["shape"],
            ), case
        assert torch.equal(placed.gather().flatten(), tensor.flatten())


def test_the_recorded_cases_with_real_tensors_on_real_ranks():
    run_ranks(8, recorded_cases)


def random_tensors(group):
    for seed in range(60):
        rng = random.Random(seed)
        shape = [rng.choice([1, 4, 6, 7, 12]) for _ in range(3)]
        tensor = torch.arange(
            prod(shape), dtype=rng.choice([torch.int16, torch.float32, torch.float64])
        ).view(shape)
        meshes = [random_mesh(rng, group.size) for _ in range(2)]
        first, second = (random_placements(rng, mesh, (0, 1, 2), (Replicate, Partial)) for mesh in meshes)
        moved = shard(tensor, meshes[0], first).reshard(meshes[1], second, chunk_bytes=100)
        assert torch.equal(moved.local, shard(tensor, meshes[1], second).local) or (meshes[0], first) == (
            meshes[1],
            second,
        )
        new_shape = rng.choice([[-1], [shape[0] * shape[1], shape[2]], [shape[2], 1, -1], shape[::-1]])
        assert torch.equal(moved.reshape(new_shape).gather(), tensor.reshape(new_shape)), seed
    terms = PlacedTensor(torch.full((4,), group.rank + 1.0), (4,), Mesh(range(4)), (Partial(),), group)
    assert terms.reshard(Mesh([2, 0]), [Shard(0)]).local.tolist() == (
        [10, 10] if group.rank in (0, 2) else []
    )


def test_random_tensors_keep_their_values_through_reshard_and_reshape():
    run_ranks(4, random_tensors)


def bounded_chunks(group):
    placed = shard(torch.zeros(1000, 10), Mesh([0]), [])
    with comm.metering() as traffic:
        placed.reshard(Mesh([1]), [], chunk_bytes=4000)
    return traffic.calls["all_to_all"], traffic.bytes_sent


def test_a_reshard_goes_in_bounded_chunks():
    assert run_ranks(2, bounded_chunks, metered=True) == [(10, 40_000), (10, 0)]


def everything_of(model, group):
    states = model.fused_optimizer.state_dict()["state"].values()
    values = model.state_dict() | {name: value for state in states for name, value in state.items()}
    return {key: whole(value, group) for key, value in values.items()}


def live_reshards(group, seeds):
    warnings.simplefilter("ignore")
    for seed in seeds:
        rng, optimizer = random.Random(seed), list(OPTIMIZERS)[seed % 4]
        old, new = (
            plan_of(TABLES, [random_layout(rng, t, 4) for t in TABLES], 4, 2, optimizer=optimizer)
            for _ in range(2)
        )
        arguments = {} if optimizer == "sgd" else {"eps": 1e-3}
        model, twin = (
            sharded(Model(False, OPTIMIZERS[optimizer], **arguments), old.layouts.values(), group, local=2)
            for _ in range(2)
        )
        for each in (model, twin):
            train(each, group, range(2))
        with comm.metering() as traffic:
            coshard_torch.reshard(model, new, chunk_bytes=500)
        difference = diff_plans(old, new)
        sent = sum(group.all_gather_data(traffic.payload["all_to_all"]))
        assert sent == difference.moved_bytes, (seed, sent, difference.moved_bytes)
        before, after = everything_of(twin, group), everything_of(model, group)
        if optimizer == "rowwise_adagrad":
            before, after = (
                {k: v for k, v in each.items() if k.endswith("weight")} for each in (before, after)
            )
        torch.testing.assert_close(after, before, atol=0, rtol=0)
        if optimizer != "rowwise_adagrad":
            for each in (model, twin):
                train(each, group, [2])
            torch.testing.assert_close(
                everything_of(model, group), everything_of(twin, group), atol=1e-5, rtol=1e-5
            )


@pytest.mark.parametrize("seeds", quick_and_slow(8, 24))
def test_a_live_reshard_keeps_every_value_and_sends_the_diffs_moved_bytes(seeds):
    run_ranks(4, live_reshards, seeds, local=2, metered=True)


def accumulators(group):
    model = sharded(
        Model(False, RowWiseAdagrad, eps=1e-3), [layout([0, 1], Shard(1)), layout([0, 1], Shard(0))], group
    )
    train(model, group, range(2))
    before = everything_of(model, group)
    with pytest.warns(UserWarning, match=r"table 'a'.*\(2 before, 1 after\)"):
        coshard_torch.reshard(
            model, plan_of(TABLES, [layout([1]), layout([1, 0], Shard(0, split_factor=9))], 2)
        )
    after = everything_of(model, group)
    assert torch.equal(after["b.momentum1"], before["b.momentum1"])
    torch.testing.assert_close(after["a.momentum1"], before["a.momentum1"].view(2, 40).mean(dim=0))


def test_row_wise_accumulators_move_exactly_or_are_merged_with_a_warning():
    run_ranks(2, accumulators)


def state_dicts(group):
    for seed in range(8):
        rng = random.Random(seed)
        source, target = (
            sharded(
                Model(False, torch.optim.Adam, eps=1e-3), [random_layout(rng, t, 3) for t in TABLES], group
            )
            for _ in range(2)
        )
        train(source, group, range(2))
        target.load_state_dict(source.state_dict())
        target.fused_optimizer.load_state_dict(source.fused_optimizer.state_dict())
        for each in (source, target):
            train(each, group, [2])
        torch.testing.assert_close(
            everything_of(target, group), everything_of(source, group), atol=1e-5, rtol=1e-5
        )
        target.load_state_dict(Model().state_dict())
        assert_same_weights(target, Model(), group, tolerance=0)


def test_state_dicts_load_across_layouts_and_from_the_unsharded_model():
    run_ranks(3, state_dicts)
