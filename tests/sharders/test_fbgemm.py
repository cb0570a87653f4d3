"""A store in fbgemm takes one call, whatever its widths, and trains as a flat one does."""

import random
from dataclasses import replace

import pytest
import torch

from coshard import Mesh, Shard, Workload
from coshard.placement.layout import Layout, Region
from coshard.schedule.routing import build_routing
from coshard_torch.comm.alone import Alone
from coshard_torch.diagnostics.trial import OnOneRank
from coshard_torch.kernels.choice import backend_for
from coshard_torch.kernels.numba import NUMBA
from coshard_torch.primitives.data import Batch
from coshard_torch.step.autograd import PendingOutput
from coshard_torch.step.context import BatchShape, Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.step.vectors import Training
from coshard_torch.tables import choice
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.transport import Transport
from tests.support.devices import needs_interpreter
from tests.support.layouts import layout

Fused = pytest.importorskip(
    "fbgemm_gpu.split_table_batched_embeddings_ops_training"
).SplitTableBatchedEmbeddingBagsCodegen
CPU = torch.device("cpu")
ROWS = 20


def tables_of(widths, **fields):
    described = [
        {"name": f"t{n}", "num_embeddings": ROWS, "embedding_dim": width} for n, width in enumerate(widths)
    ]
    return Workload(batch_size=1, tables=[each | fields for each in described]).tables


def trained(kernel, tables, layouts, optimizer, bags, frozen=frozenset(), backend=NUMBA):
    """The outputs of three steps, and then every matrix."""
    torch.manual_seed(0)
    layouts = [OnOneRank(each.regions, each.exchange) for each in layouts]
    optimizers = [OptimizerSpec(optimizer, 0.1, 1e-3)] * len(tables)
    engine = Engine(
        tables, optimizers, Setup(layouts, 1, Settings(kernel), backend), Transport(Alone(CPU), CPU)
    )
    stores = engine.table_store.stores
    matrices = [store.matrices(stack) for store in stores for stack in store.shape.stacks]
    for weights, *_ in matrices:
        weights.uniform_(-1, 1)
    outputs = []
    for _ in range(3):
        lengths = torch.randint(4, (sum(bags),))
        ids = torch.randint(ROWS, (int(lengths.sum()),))
        batch = Batch(ids, lengths, torch.rand(len(ids)) if tables[0].weighted else None)
        counts = engine.send_counts(batch, BatchShape(tuple(range(len(tables))), tuple(bags)))
        received = counts.wait_for_counts().wait_for_ids()
        outputs.append(PendingOutput(engine, received, Training(0.5, frozen), {}).wait())
        outputs[-1].sin().sum().backward()
    return outputs, matrices


@pytest.fixture
def calls(monkeypatch):
    """The number of values that each call of fbgemm returned."""
    found = []
    forward = Fused.forward

    def noted(module, *arguments):
        sums = forward(module, *arguments)
        found.append(sums.numel())
        return sums

    monkeypatch.setattr(Fused, "forward", noted)
    return found


@pytest.mark.parametrize("seed", range(18))
def test_any_widths_exchanges_and_batches_take_one_call_a_step(seed, calls):
    rng = random.Random(seed)
    tables = tables_of(rng.choices([8, 16, 24, 64], k=6), weighted=seed % 2 == 0)
    ways = [layout([0]), layout([0, 1, 2], Shard(0)), layout([0, 1], Shard(1))]
    layouts = [replace(rng.choice(ways), exchange=rng.choice(["dense", "sparse", "unique"])) for _ in tables]
    bags = [rng.randint(seed % 4 == 0, 12) for _ in tables] if seed % 3 else [9] * len(tables)
    frozen = frozenset({1} if seed % 5 == 4 else ())
    given = (tables, layouts, ["sgd", "adagrad", "rowwise_adagrad"][seed // 6], bags, frozen)
    torch.testing.assert_close(trained("fbgemm", *given), trained("numba", *given), atol=1e-5, rtol=0)
    # With a frozen table, the update looks the others up again by themselves.
    assert len(calls) == 3 * (1 + len(frozen))


@pytest.mark.parametrize("beside", [pytest.param("triton", marks=needs_interpreter), "torch"])
def test_any_back_end_moves_its_vectors(beside):
    layouts = [layout([0]), layout([0, 1], Shard(0), exchange="unique"), layout([0])]
    given = (tables_of([8, 8, 20]), layouts, "adagrad", [4, 4, 4])
    found = trained("fbgemm", *given, backend=backend_for(CPU, beside))
    torch.testing.assert_close(found, trained("numba", *given), atol=1e-5, rtol=0)


def test_replies_that_answer_every_bag_need_no_padding(calls):
    widths = [8, 8, 8, 16, 64, 64]
    trained("fbgemm", tables_of(widths), [layout([0])] * 6, "sgd", [5] * 6)
    assert calls == [5 * sum(widths)] * 3


def stores_on_a_gpu(widths, layouts, monkeypatch):
    """The widths of each store that `auto` would make there, and whether it is in fbgemm."""
    monkeypatch.setattr(choice, "_fbgemm_build", lambda: "cuda")
    monkeypatch.setattr("coshard_torch.tables.fbgemm.FbgemmStore", lambda *_: True)
    monkeypatch.setattr(choice, "FlatStore", lambda *_: False)
    routing = build_routing(tables_of(widths), layouts, [OptimizerSpec()] * len(widths), 0, 1, 1)
    return {
        tuple(stack.width for stack in shape.stacks): choice.make_store(
            shape, "auto", NUMBA, torch.device("cuda"), {}
        )
        for shape in routing.stores
    }


def test_an_odd_or_a_wide_table_leaves_the_others_in_fbgemm(monkeypatch):
    found = stores_on_a_gpu([8, 7, 2048, 128, 2], [layout([0])] * 5, monkeypatch)
    assert found == {(128, 8): True, (7, 2): False, (2048,): False}


def test_widths_that_fbgemm_would_pad_are_left_to_the_back_end(monkeypatch):
    layouts = [layout([0]), layout([0], exchange="unique")]
    assert stores_on_a_gpu([8, 128], layouts, monkeypatch) == {(128, 8): False}
    assert stores_on_a_gpu([128, 128], layouts, monkeypatch) == {(128,): True}


@pytest.mark.parametrize("host_cache", [0.0, 0.2])
def test_each_width_in_host_memory_has_a_store_of_its_own(host_cache, monkeypatch):
    cached = Layout((Region(Mesh([0]), host_cache=host_cache),))
    assert stores_on_a_gpu([8, 128, 8], [cached] * 3, monkeypatch) == {(128,): True, (8,): True}
