"""Our sharders in a TorchRec user's hands, against TorchRec's unsharded modules and torch's optimizers."""

import os
import random
import signal
import time
from dataclasses import dataclass

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, comm_ops
from torchrec.optim import RowWiseAdagrad
from torchrec.streamable import Pipelineable

import coshard_torch
from coshard import InputError, Replicate, Shard
from tests.support.layouts import layout, plan_of, random_layout
from tests.support.models import TABLES, Model, assert_same_weights, bags_of, loss_of, sharded, train, whole
from tests.support.ranks import outcomes_of, run_ranks
from tests.support.seeds import quick_and_slow

SPLIT = [layout([0, 1], Shard(0, split_factor=3), exchange="unique"), layout([0, 1], Replicate())]


def random_layouts(seed, world_size, sequences=False):
    rng = random.Random(seed)
    return [
        random_layout(rng, table | {"pooling": "sequence" if sequences else "sum"}, world_size)
        for table in TABLES
    ]


def uneven_batches(group, sequences):
    """Batch sizes differ by rank and by step, and some are empty."""
    for seed in range(6):
        reference = Model(sequences, torch.optim.Adagrad, eps=1e-3)
        model = sharded(
            Model(sequences, torch.optim.Adagrad, eps=1e-3),
            random_layouts(seed, 3, sequences),
            group,
            local=1 + 2 * (seed % 2),
        )
        for step, edges in enumerate([(0, 5, 5, 6), (0, 0, 0, 4), (0, 0, 0, 0), (0, 2, 9, 11)]):
            features = bags_of(range(*edges[group.rank : group.rank + 2]), step)
            found = model(features).wait()
            if features.stride():
                expected = reference(features)
                assert list(found.keys()) == list(expected.keys()) == ["a", "shared@a", "shared@b"]
                for key in expected.keys():  # noqa: SIM118
                    torch.testing.assert_close(
                        *(each[key].values() if sequences else each[key] for each in (found, expected))
                    )
            (loss_of(found) * group.size).backward()
            if edges[-1]:
                train(reference, None, [step], total=edges[-1])
        assert_same_weights(model, reference, group)


@pytest.mark.parametrize("sequences", [False, True])
def test_unequal_and_empty_batches(sequences):
    run_ranks(3, uneven_batches, sequences)


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


class Pipelined(torch.nn.Module):
    def __init__(self, sequences, optimizer, scale, **arguments):
        super().__init__()
        self.sparse, self._sequences, self._scale = (
            Model(sequences, optimizer, **arguments).sparse,
            sequences,
            scale,
        )
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        output = self.sparse(batch.features)
        parts = [
            output[key].values() if self._sequences else output[key] for key in ("a", "shared@a", "shared@b")
        ]
        loss = (3 * self.gain * torch.cat(parts)).sin().sum() / 8 * self._scale
        return loss, loss.detach()


def under_the_pipeline(group, seeds):
    for seed in seeds:
        sequences, kernel = seed % 2 == 1, ["auto", "torch"][seed // 2 % 2]
        optimizer, arguments = [(torch.optim.SGD, {}), (torch.optim.Adagrad, {"eps": 1e-3})][seed // 4 % 2]
        if not sequences and seed % 3 == 0:
            arguments = arguments | {"config": {"pooling": torchrec.PoolingType.MEAN}}
        reference = Pipelined(sequences, optimizer, 1, **arguments)
        model = sharded(
            Pipelined(sequences, optimizer, 4, **arguments),
            random_layouts(seed, 4, sequences),
            group,
            local=2,
            kernel=kernel,
        )
        dense, reference_dense = (torch.optim.SGD([each.gain], 0.01) for each in (model.module, reference))
        pipeline = TrainPipelineSparseDist(model, dense, torch.device("cpu"))
        batches = iter([Batch(bags_of(range(12)[group.rank :: 4], step)) for step in range(4)])
        for step in range(4):
            loss = group.all_reduce(pipeline.progress(batches)) / 4
            reference_dense.zero_grad()
            expected, _ = reference(Batch(bags_of(range(12), step)))
            expected.backward()
            reference_dense.step()
            torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-5)
        assert model.module.sparse.is_pipelined
        assert_same_weights(model, reference, group)


@pytest.mark.parametrize("seeds", quick_and_slow(6, 12))
def test_random_layouts_under_torchrecs_pipeline(seeds):
    run_ranks(4, under_the_pipeline, seeds, local=2)


def schedules_and_evaluation(group):
    reference = Model()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.3)
    model = sharded(
        Model(), SPLIT, group, fused_params={"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.3}
    )
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, model.fused_optimizer)
    ]
    for step in range(3):
        with torch.no_grad():
            assert not model(bags_of(range(3))).values().requires_grad
        optimizer.zero_grad()
        train(reference, None, [step])
        train(model, group, [step])
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    assert_same_weights(model, reference, group)


def test_fused_params_learning_rate_schedules_and_evaluation():
    run_ranks(2, schedules_and_evaluation)


def undivided_and_frozen(group):
    reference, model = Model(optimizer=RowWiseAdagrad, eps=1e-3), Model(optimizer=RowWiseAdagrad, eps=1e-3)
    for each in (reference, model):
        each.sparse.embedding_bags["b"].weight.requires_grad_(False)
    model = sharded(model, SPLIT, group)
    comm_ops.set_gradient_division(False)
    loss_of(model(bags_of(range(12)[group.rank :: 2]))).backward()
    train(reference, None, [0])
    assert_same_weights(model, reference, group)


def test_gradient_division_can_be_turned_off_and_a_frozen_table_stays():
    run_ranks(2, undivided_and_frozen)


def first_weights(group, seed):
    layouts = random_layouts(seed, group.size)
    model = sharded(
        Model(device="meta", config={"weight_init_min": 2.0, "weight_init_max": 3.0}), layouts, group
    )
    held = sum(store.storage.weights.numel() for store in model.module.sparse.engine.table_store.stores)
    tiles = [
        tile
        for each, table in zip(layouts, TABLES, strict=True)
        for tile in each.tiles((table["num_embeddings"], 16))
    ]
    assert held == sum(tile.height * len(tile.columns) for tile in tiles if group.rank in tile.holders)
    return torch.cat([whole(value, group) for value in model.state_dict().values()]).tolist()


def test_first_weights_do_not_depend_on_the_layout_and_each_rank_allocates_its_own_part():
    first, *others = (run_ranks(size, first_weights, size)[0] for size in (1, 3, 4))
    assert others == [first, first]
    assert 2 <= min(map(min, first)) < 2.1 < 2.9 < max(map(max, first)) <= 3


def with_id(value):
    return torchrec.KeyedJaggedTensor(
        ["a", "shared"], torch.tensor([3, value, 1]), lengths=torch.tensor([2, 1])
    )


def bad_id(group, value):
    model = sharded(Model(), SPLIT, group)
    with pytest.raises(IndexError, match=f"id {value} is out of range for table 'a'.*on rank 1"):
        model(with_id(value if group.rank == 1 else 0))
    assert_same_weights(model, Model(), group, tolerance=0)


@pytest.mark.parametrize("value", [40, -1, 2**40])
def test_a_bad_id_raises_on_every_rank_and_trains_nothing(value):
    run_ranks(2, bad_id, value)


def ignored_id(group, sequences):
    reference = Model(sequences, torch.optim.SGD)
    model = sharded(Model(sequences, torch.optim.SGD), SPLIT, group, bad_ids="ignore")
    output = model(with_id(40)).wait()
    if sequences:
        assert output["a"].values()[1].tolist() == [0] * 16
    loss_of(output).backward()
    loss_of(
        reference(
            torchrec.KeyedJaggedTensor(["a", "shared"], torch.tensor([3, 1]), lengths=torch.tensor([1, 1]))
        )
    ).backward()
    assert_same_weights(model, reference, group)


@pytest.mark.parametrize("sequences", [False, True])
def test_an_ignored_id_trains_no_other_row(sequences):
    run_ranks(2, ignored_id, sequences)


def lose_a_rank(group, how):
    model = sharded(Model(), [layout([0, 1, 2], Shard(0)), layout([0])], group)
    train(model, group, [0])
    if group.rank == 1:
        os.kill(os.getpid(), how)
    train(model, group, [1, 2])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_ends_the_others_with_an_error(how):
    began = time.monotonic()
    first, _, last = outcomes_of(3, lose_a_rank, how, timeout=8, deadline=60, silent=[1])
    assert first.kind == last.kind == "RuntimeError", f"after {time.monotonic() - began:.0f} s"


def start_up(group, fault):
    layouts = [layout([group.rank if fault == "differ" else 0]), layout([1])]
    plan = plan_of(TABLES, layouts, 3 if fault == "world" else 2)
    modules_plan = coshard_torch.sharding_plan(plan, Model())
    shapes = {"shape": {"a": (41, 16), "b": (9, 16)}, "table": {"a": (40, 16), "c": (9, 16)}}
    model = Model(shapes=shapes[fault]) if fault in shapes and group.rank == 1 else Model()
    DistributedModelParallel(model, plan=modules_plan, sharders=coshard_torch.sharders())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("differ", "the ranks hold different plans"),
        ("world", "for a world size of 3, and the job has 2"),
        ("shape", "on rank 1: table 'a' has the shape (41, 16) in the model"),
        ("table", "on rank 1: table 'b' is not in the model"),
    ],
)
def test_all_ranks_stop_with_one_message_at_start_up(fault, message):
    first, second = outcomes_of(2, start_up, fault)
    assert (first.kind, first.message) == ("InputError", second.message)
    assert message in first.message


def refusals(group):
    def refused(message, model=None, features=None, **options):
        with pytest.raises(InputError, match=message):
            sharded(model or Model(), [layout([0])] * 2, group, **options)(features)

    refused("momentum=0.9 is not supported", Model(optimizer=torch.optim.SGD, momentum=0.9))
    refused("silently ignore this weight_decay", Model(optimizer=torch.optim.SGD, weight_decay=0.1))
    refused("RMSprop cannot be fused", Model(optimizer=torch.optim.RMSprop))
    refused("no Adam on CPU", Model(optimizer=torch.optim.Adam), kernel="fbgemm")
    refused(
        "has no feature 'shared'",
        features=torchrec.KeyedJaggedTensor(["a"], torch.tensor([1]), lengths=torch.tensor([1])),
    )
    refused("output_dtype INT8 is not supported", fused_params={"output_dtype": SparseType.INT8})


def test_what_is_not_supported_is_refused_by_name():
    run_ranks(1, refusals)


def test_a_mistyped_module_path_is_refused():
    plan = plan_of([table | {"module": "sprase"} for table in TABLES], SPLIT, 2)
    with pytest.raises(InputError, match="is in the module 'sparse', and the plan says 'sprase'"):
        coshard_torch.sharding_plan(plan, Model())
