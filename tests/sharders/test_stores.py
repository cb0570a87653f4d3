"""Every kind of store against torch's own optimizers, and the first weights."""

import pytest
import torch
import torch.nn.functional as F

from coshard import InputError, Mesh, Workload
from coshard.placement.layout import Layout, Region
from coshard_torch.comm.alone import Alone
from coshard_torch.kernels.choice import backend_for
from coshard_torch.primitives.data import Batch
from coshard_torch.step.autograd import PendingOutput
from coshard_torch.step.context import BatchShape, Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.step.vectors import Training
from coshard_torch.tables.initial import fill_uniform
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.transport import Transport
from tests.support.devices import ANY_DEVICE

ROWS, WIDTH = 700, 256


def row_wise_adagrad(parameters, lr, eps):
    return pytest.importorskip("torchrec.optim").RowWiseAdagrad(parameters, lr=lr, eps=eps)


TORCH_OPTIMIZERS = {
    "sgd": lambda parameters, lr, eps: torch.optim.SGD(parameters, lr),
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": row_wise_adagrad,
    "adam": torch.optim.Adam,
}


class OneTable:
    def __init__(self, weights, spec, kernel, device="cpu", host_cache=None):
        data_type = "fp16" if weights.dtype == torch.float16 else "fp32"
        table = {"name": "t", "num_embeddings": len(weights), "embedding_dim": weights.shape[1]}
        tables = Workload(batch_size=1, tables=[table | {"weighted": True, "data_type": data_type}]).tables
        layout, self._device = Layout((Region(Mesh([0]), host_cache=host_cache),)), torch.device(device)
        backend = backend_for(self._device, kernel)
        setup = Setup([layout], 1, Settings(kernel), backend)
        self._engine = Engine(tables, [spec], setup, Transport(Alone(self._device), self._device))
        self.weights().copy_(weights)

    def weights(self):
        (store,) = self._engine.table_store.stores
        store.flush()
        return store.matrices(store.shape.stacks[0])[0]

    def __call__(self, ids, lengths, scales=None):
        given = (
            each.to(self._device)
            for each in (ids, lengths, torch.ones(len(ids)) if scales is None else scales)
        )
        received = (
            self._engine.send_counts(Batch(*given), BatchShape((0,), (len(lengths),)))
            .wait_for_counts()
            .wait_for_ids()
        )
        return PendingOutput(self._engine, received, Training(), {}).wait().cpu()


@pytest.mark.parametrize("device", ANY_DEVICE)
@pytest.mark.parametrize("host_cache", [None, 0.5])
@pytest.mark.parametrize("optimizer", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("kernel", ["auto", "torch", "fbgemm"])
def test_a_store_trains_as_torch_does(kernel, optimizer, host_cache, device):
    torch.manual_seed(0)
    weights, spec = torch.nn.Parameter(torch.randn(ROWS, WIDTH) / 10), OptimizerSpec(optimizer, 0.1, 1e-3)
    if kernel == "fbgemm" and (device == "npu" or (device, optimizer) == ("cpu", "adam")):
        with pytest.raises(InputError, match=r"no Adam on CPU|does not run on npu"):
            OneTable(weights.detach(), spec, kernel, device, host_cache)
        return
    table = OneTable(weights.detach(), spec, kernel, device, host_cache)
    reference = TORCH_OPTIMIZERS[optimizer]([weights], lr=0.1, eps=1e-3)
    for _ in range(3):
        # Every row is read, so that sparse and dense Adam agree.
        ids = torch.cat([torch.randperm(ROWS), torch.randint(ROWS, (300,))])
        offsets = torch.cat(
            [torch.tensor([0]), torch.randint(1000, (199,)).sort().values, torch.tensor([1000])]
        )
        scales, gradient = torch.rand(1000), torch.randn(200, WIDTH) / 100
        expected = F.embedding_bag(
            ids, weights, offsets, mode="sum", per_sample_weights=scales, include_last_offset=True
        )
        found = table(ids, offsets.diff(), scales)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
        found.backward(gradient)
        reference.zero_grad()
        expected.backward(gradient)
        reference.step()
    torch.testing.assert_close(table.weights().cpu(), weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize(("decoupled", "reference"), [(True, torch.optim.AdamW), (False, torch.optim.Adam)])
def test_weight_decay_acts_on_the_rows_that_were_read(decoupled, reference, kernel):
    spec = OptimizerSpec("adam", 0.1, 1e-3, weight_decay=0.5, decoupled_decay=decoupled)
    table, row = OneTable(torch.ones(2, 3), spec, kernel), torch.nn.Parameter(torch.ones(1, 3))
    row.grad = torch.tensor([[0.2, -0.7, 0.0]])
    table(torch.tensor([1]), torch.tensor([1])).backward(row.grad.clone())
    reference([row], lr=0.1, eps=1e-3, weight_decay=0.5).step()
    torch.testing.assert_close(table.weights(), torch.cat([torch.ones(1, 3), row]))


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize(("first", "change"), [(1.0, 2**-14), (-0.3, -(2**-16)), (2**-20, 2**-28)])
def test_fp16_updates_far_below_its_precision_add_up(first, change, kernel):
    """Each is at most an eighth of the gap between two fp16 values, so the nearest would never change."""
    start = torch.full((3, 203), first).half()
    at_random, nearest = (
        OneTable(start, OptimizerSpec("sgd", 1.0, stochastic_rounding=each), kernel) for each in (True, False)
    )
    for table in (at_random, nearest) * 200:
        table(torch.tensor([0, 1]), torch.tensor([1, 1])).backward(
            torch.tensor([[change], [0]]).expand(2, 203)
        )
    assert (start[0] - at_random.weights()[0]).double().mean() == pytest.approx(200 * change, rel=0.03)
    assert torch.equal(at_random.weights()[1:], start[1:])
    assert torch.equal(nearest.weights(), start)


def drawn(rows, columns, table="t", seed=0, dtype=torch.float32, device="cpu"):
    values = torch.empty(sum(map(len, rows)), len(columns), dtype=dtype, device=device)
    fill_uniform(values, rows, columns, table, seed, -0.1, 0.3)
    return values.cpu()


@pytest.mark.parametrize("device", ANY_DEVICE)
def test_first_weights_depend_on_position_alone(device):
    everything = drawn([range(5000)], range(64))
    part = drawn([range(3, 900, 7), range(4000, 4010)], range(8, 20), device=device)
    torch.testing.assert_close(
        part, everything[[*range(3, 900, 7), *range(4000, 4010)], 8:20], atol=1e-7, rtol=0
    )
    assert not torch.equal(everything, drawn([range(5000)], range(64), seed=1))
    assert not torch.equal(everything, drawn([range(5000)], range(64), table="u"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_first_weights_are_uniform_uncorrelated_and_within_bounds(dtype):
    values = drawn([range(10**12, 10**12 + 20_000)], range(32), dtype=dtype).double()
    assert -0.1 <= values.min() < values.max() <= 0.3
    assert (values.histc(10) / values.numel()).tolist() == pytest.approx([0.1] * 10, abs=0.003)
    assert (torch.corrcoef(torch.cat([values[1:], values[:-1]], dim=1).T) - torch.eye(64)).abs().max() < 0.04
