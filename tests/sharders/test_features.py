"""TorchRec's optional features on our sharders, against the unsharded model, and with TorchRec's own test
models.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.test_utils import test_model as stock_models
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.optim.optimizers import in_backward_optimizer_filter

import coshard_torch
from coshard import InputError
from coshard_torch import comm
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.habits import (
    LAYOUTS,
    ROWS,
    Net,
    assert_agree,
    batch,
    over_all_layouts,
    rows_seen,
    shard,
    train,
)
from tests.support.layouts import layout
from tests.support.models import whole
from tests.support.ranks import run_ranks


def variable_batch(rank, step):
    """Five samples that share a few distinct bags, and the same samples written out in full."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    keys, limits = ["shared", "a"], [9, ROWS]
    counts = [3, 3] if step == 1 else [1 + (rank + step) % 4, 4 - rank]
    bags = [
        [
            torch.randint(n, (int(torch.randint(4, (), generator=generator)),), generator=generator)
            for _ in range(count)
        ]
        for n, count in zip(limits, counts, strict=True)
    ]
    inverse = torch.stack([torch.randint(count, (5,), generator=generator) for count in counts])

    def jagged(by_key, **more):
        flat = [bag for each in by_key for bag in each]
        return KeyedJaggedTensor(keys, torch.cat(flat), lengths=torch.tensor(list(map(len, flat))), **more)

    short = jagged(
        bags,
        stride_per_key_per_rank=[[count] for count in counts],
        inverse_indices=(keys[::-1], inverse.flip(0)),
    )
    return short, jagged([[each[n] for n in row] for each, row in zip(bags, inverse, strict=True)])


def as_tensors(output):
    output = output.wait() if hasattr(output, "wait") else output
    return (
        [t for each in output.values() for t in (each.values(), each.lengths())]
        if isinstance(output, dict)
        else [output.values()]
    )


def variable_batches(group, chosen):
    kinds = [{}, {"config": {"pooling": torchrec.PoolingType.MEAN}}]
    kinds += [{"sequences": True}] * (chosen.exchange != "sparse" and chosen.reduction == "flat")
    for options in kinds:
        model, twin = shard(Net(**options), chosen, group), Net(**options)
        for step in range(3):
            found = as_tensors(model.module.sparse(variable_batch(group.rank, step)[0]))
            expected = [as_tensors(twin.sparse(variable_batch(rank, step)[1])) for rank in range(4)]
            torch.testing.assert_close(found, expected[group.rank])
            sum(each.sin().sum() for each in found).backward()
            (sum(each.sin().sum() for tensors in expected for each in tensors) / 4).backward()
        torch.testing.assert_close(
            {k: whole(v, group) for k, v in model.state_dict().items()},
            dict(twin.state_dict()),
            atol=1e-5,
            rtol=0,
        )


def test_a_variable_batch_size_per_feature():
    over_all_layouts(variable_batches)


def weighted_net():
    net = Net(None)
    net.sparse = EmbeddingBagCollection(net.sparse.embedding_bag_configs(), is_weighted=True)
    apply_optimizer_in_backward(torch.optim.SGD, net.sparse.parameters(), {"lr": 0.1})
    return net


def learned_weights(group, chosen):
    """In the second step, rank 1's weights need no gradient."""
    for kernel in ("auto", "torch", "fbgemm"):
        model, twin = shard(weighted_net(), chosen, group, kernel=kernel), weighted_net()
        for step in range(2):
            batches = [batch(type("Rank", (), {"rank": rank, "size": 4}), step).features for rank in range(4)]
            weights = [(0.5 + each.values() % 5).requires_grad_() for each in batches]
            own = weights[group.rank].detach().requires_grad_((step, group.rank) != (1, 1))

            def loss(net, features, scales):
                return (
                    net.sparse(
                        KeyedJaggedTensor(features.keys(), features.values(), scales, features.lengths())
                    )
                    .values()
                    .sin()
                    .sum()
                )

            loss(model.module, batches[group.rank], own).backward()
            (sum(loss(twin, *pair) for pair in zip(batches, weights, strict=True)) / 4).backward()
            if own.requires_grad:
                torch.testing.assert_close(own.grad, 4 * weights[group.rank].grad, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(
            {k: whole(v, group) for k, v in model.state_dict().items()}, dict(twin.state_dict())
        )


def test_gradients_through_per_sample_weights():
    over_all_layouts(learned_weights)


def clipped(group, chosen):
    """Table a's gradients are clipped, and table b's are not."""
    net, twin = Net(None), Net(torch.optim.SGD)
    for name, options in {
        "a": {"gradient_clipping": True, "max_gradient": 0.05},
        "b": {"max_gradient": 0.05},
    }.items():
        weight = net.sparse.embedding_bags[name].weight
        weight._optimizer_classes, weight._optimizer_kwargs = [torch.optim.SGD], [{"lr": 0.1} | options]
    model = shard(net, chosen, group)
    model.module.sparse(batch(group, 0).features).values().sin().sum().backward()
    output = twin.sparse(batch(None, 0).features).values()
    gradient = output.detach().cos() / 4
    gradient[:, :32].clamp_(-0.05, 0.05)
    output.backward(gradient)
    assert_agree(model, twin, group)


def test_gradient_clipping():
    over_all_layouts(clipped)


def partial_row_wise_adam(group, folder):
    def build(chosen):
        options = {
            "optimizer": EmbOptimType.PARTIAL_ROWWISE_ADAM,
            "learning_rate": 0.1,
            "eps": 1e-3,
            "weight_decay": 0.01,
        }
        return shard(Net(None), chosen, group, fused_params=options)

    twin = Net(None)
    weights, first, second = (
        twin.sparse.embedding_bags["a"].weight,
        torch.zeros(ROWS, 16),
        torch.zeros(ROWS, 1),
    )
    for step, name in enumerate(["row by row", "replicated", "co-sharded", "group copies"], start=1):
        model = build(LAYOUTS[name])
        coshard_torch.load_checkpoint(folder, model)
        for net, each in ((model.module, group), (twin, None)):
            (
                net.sparse(batch(each, step).features).values()[:, :32].sin().sum() / (1 if each else 4)
            ).backward()
        coshard_torch.save_checkpoint(folder, model)
        with torch.no_grad():
            read = torch.cat([batch(None, step).features[key].values() for key in ("a", "shared")]).unique()
            gradient, weights.grad = weights.grad[read], None
            first[read] = 0.9 * first[read] + 0.1 * gradient
            second[read] = 0.999 * second[read] + 0.001 * gradient.square().mean(dim=1, keepdim=True)
            change = first[read] / (1 - 0.9**step) / ((second[read] / (1 - 0.999**step)).sqrt() + 1e-3)
            weights[read] -= 0.1 * (change + 0.01 * weights[read])
        torch.testing.assert_close(rows_seen(model), weights.detach(), atol=1e-5, rtol=0)


def test_partial_row_wise_adam_trains_and_resumes(tmp_path):
    run_ranks(4, partial_row_wise_adam, tmp_path, local=2)


def narrow_outputs(group, chosen):
    for name, dtype in ((SparseType.BF16, torch.bfloat16), (SparseType.FP16, torch.float16)):
        model, twin = shard(Net(), chosen, group, fused_params={"output_dtype": name}), Net()
        found = model.module.sparse(batch(group, 0).features).values()
        torch.testing.assert_close(found, twin.sparse(batch(group, 0).features).values().to(dtype))
        found.sum().backward()
        (twin.sparse(batch(None, 0).features).values().sum() / 4).backward()
        torch.testing.assert_close(rows_seen(model), rows_seen(twin).to(dtype))


def test_bf16_and_fp16_output():
    over_all_layouts(narrow_outputs)


def codecs(forward, backward, **more):
    return get_qcomm_codecs_registry(QCommsConfig(forward, backward, **more), device=torch.device("cuda"))


def quantised(group, chosen):
    for registry, tolerance in [
        (codecs(CommType.FP16, CommType.BF16, backward_loss_scale=128), 1e-3),
        (codecs(CommType.INT8, CommType.FP32), 5e-3),
    ]:
        model, twin = (
            shard(Net(torch.optim.SGD), chosen, group, qcomm_codecs_registry=registry),
            Net(torch.optim.SGD),
        )
        train(model, twin, group, range(2))
        assert_agree(model, twin, group, tolerance)


def test_quantised_exchange_stays_close():
    over_all_layouts(quantised)


def bytes_each_way(group, registry):
    bags = shard(
        Net(), layout([0]), group, qcomm_codecs_registry=registry and codecs(*registry)
    ).module.sparse
    context = bags.create_context()
    ids = bags.input_dist(context, batch(group, 0).features).wait().wait()
    with comm.metering() as forward:
        output = bags.compute_and_output_dist(context, ids).values()
    with comm.metering() as backward:
        output.sum().backward()
    return forward.bytes_sent, backward.bytes_sent


def test_each_direction_travels_in_its_own_type():
    plain, narrow_forward, narrow_backward = (
        run_ranks(2, bytes_each_way, registry, metered=True)[0]
        for registry in (None, (CommType.FP16, CommType.FP32), (CommType.FP32, CommType.BF16))
    )
    assert (narrow_forward, narrow_backward) == ((plain[0] / 2, plain[1]), (plain[0], plain[1] / 2))
    with pytest.raises(InputError, match="not both"):
        coshard_torch.sharders(
            exchange_dtype="bf16", qcomm_codecs_registry=codecs(CommType.FP16, CommType.FP16)
        )


def behind_a_feature_processor(group, chosen):
    def with_processor():
        net = weighted_net()
        net.processor = PositionWeightedModuleCollection({"a": 4, "shared": 4, "unused": 4})
        return net

    model, twin = shard(with_processor(), chosen, group), with_processor()
    for net, each in ((model.module, group), (twin, None)):
        (
            net.sparse(net.processor(batch(each, 0).features)).values().sin().sum() / (1 if each else 4)
        ).backward()
    for key in ("a", "shared"):
        found, expected = (net.processor.position_weights[key].grad for net in (model.module, twin))
        assert expected.any()
        torch.testing.assert_close(group.all_reduce(found) / 4, expected)


def test_a_feature_processor_in_front_of_our_collection_gets_its_gradient():
    over_all_layouts(behind_a_feature_processor)


def torchrecs_test_model(group, variant, types):
    def configs(prefix, count):
        kind = torchrec.EmbeddingBagConfig
        return [
            kind(20 * (n + 1), 16, f"{prefix}feature_{n}", feature_names=[f"{prefix}feature_{n}"])
            for n in range(count)
        ]

    torch.manual_seed(0)
    tables, weighted = configs("", 4), configs("weighted_", 2)
    options = (
        {"max_feature_lengths": {f"feature_{n}": 40 for n in range(3)}}
        if variant == "feature processors"
        else {}
    )
    twin = stock_models.TestSparseNN(tables, 10, weighted, **options)
    net = copy.deepcopy(twin)
    for each in (net, twin):
        apply_optimizer_in_backward(
            torch.optim.SGD, [p for k, p in each.named_parameters() if "embedding_bags" in k], {"lr": 0.5}
        )
    registry = codecs(CommType.FP16, CommType.BF16) if variant == "quantised" else None
    sharders = coshard_torch.sharders(qcomm_codecs_registry=registry)
    wanted = {table.name: ParameterConstraints(types) for table in tables + weighted} if types else None
    planner = coshard_torch.Planner(Topology(group.size, "cpu"), 4, constraints=wanted)
    model = DistributedModelParallel(
        net, plan=planner.collective_plan(net, sharders, dist.group.WORLD), sharders=sharders
    )
    model.load_state_dict(twin.state_dict())
    assert isinstance(model.module.sparse.weighted_ebc, coshard_torch.adapter.modules.ShardedBags)
    dense = [
        torch.optim.SGD(dict(in_backward_optimizer_filter(each.named_parameters())).values(), 0.5)
        for each in (model, twin)
    ]
    before = copy.deepcopy(twin.state_dict())
    for step in range(3):
        if variant == "variable batches":
            _, by_rank = stock_models.ModelInput.generate_variable_batch_input(
                4, group.size, 10, tables, weighted, random_seed=step
            )
        else:
            _, by_rank = stock_models.ModelInput.generate(
                4, group.size, 10, tables, weighted, random_seed=step
            )
        for each in by_rank if variant == "variable batches" else ():
            each.idscore_features._weights = 0.5 + each.idscore_features.values() % 3
        model(by_rank[group.rank])[0].backward()
        (sum(twin(each)[0] for each in by_rank) / group.size).backward()
        for optimizer in dense:
            optimizer.step()
            optimizer.zero_grad()
    found = {key: whole(value, group) for key, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(twin.state_dict()), atol=2e-3 if registry else 1e-5, rtol=0)
    assert all(
        not torch.equal(found[key], before[key])
        for key in found
        if "embedding_bags" in key or "position" in key
    )


def every_test_model(group, variant):
    for types in (None, ["row_wise"], ["column_wise"]):
        torchrecs_test_model(
            group, variant, None if variant == "feature processors" and types == ["row_wise"] else types
        )


@pytest.mark.parametrize("variant", ["weights", "variable batches", "feature processors", "quantised"])
def test_torchrecs_own_test_models_train(variant):
    run_ranks(2, every_test_model, variant)
