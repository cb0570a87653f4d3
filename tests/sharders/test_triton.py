"""The Triton back end without a GPU: in Triton's interpreter, against the reference."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from coshard import Shard, Workload
from coshard.schedule.sort_room import SPARE_ENTRIES
from coshard_torch.diagnostics.samples import case_like
from coshard_torch.diagnostics.trial import Case, first_difference, run_trial
from coshard_torch.kernels.numba import NUMBA
from coshard_torch.primitives.backend import REFERENCE
from coshard_torch.primitives.data import Batch
from coshard_torch.step.context import BatchShape
from tests.support.cases import OPTIMIZERS, random_case
from tests.support.devices import ANY_DEVICE, needs_interpreter
from tests.support.layouts import layout, overlapping

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, interpreter_builder

from coshard_torch.kernels.triton import TRITON, gradients, sorting, triton_backend, updates
from coshard_torch.kernels.triton.launching import Launcher

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_interpreter), ANY_DEVICE[1]])
@pytest.mark.parametrize("seed", range(2 * len(OPTIMIZERS)))
def test_triton_equals_the_reference(seed, device):
    case = (
        random_case(seed, most_bags=6, tables=2, most_rows=60, longest=40)
        if device == "cpu"
        else random_case(seed, 3000)
    )
    assert first_difference(case, TRITON, torch.device(device)) is None


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_interpreter), ANY_DEVICE[1]])
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 14))]
)
def test_triton_equals_the_reference_on_dynamic_tables(seed, device):
    most_bags = 12 if device == "cpu" else 3000
    case = random_case(seed, most_bags, tables=2, most_rows=60, longest=90, dynamic=0.9)
    assert first_difference(case, TRITON, torch.device(device)) is None


def table_of(rows=1, width=1, name="t", **fields):
    described = {"name": name, "num_embeddings": rows, "embedding_dim": width} | fields
    return Workload(batch_size=1, tables=[described]).tables[0]


def case_of(tables, layouts, ids_by_table, bags=4):
    """Each table's ids are shared evenly among its bags."""
    lengths = torch.tensor([len(ids) // bags for ids in ids_by_table]).repeat_interleave(bags)
    shape = BatchShape(tuple(range(len(tables))), (bags,) * len(tables))
    return Case(tables, layouts, OPTIMIZERS[0], Batch(torch.cat(ids_by_table), lengths), shape)


@needs_interpreter
@pytest.mark.parametrize("fields", [{"weighted": True}, {"dynamic": {"eviction": "lfu"}}], ids=str)
def test_work_beyond_the_most_programs_is_still_done(fields, monkeypatch):
    grids = []
    run = InterpretedFunction.run

    def noted(kernel, *arguments, grid, **named):
        grids.append(grid[0])
        return run(kernel, *arguments, grid=grid, **named)

    monkeypatch.setattr(InterpretedFunction, "run", noted)
    cramped = triton_backend(Launcher(values_at_once=256, ids_at_once=8, ids_ahead=2, most_programs=3))
    case = case_like(table_of(**fields), OPTIMIZERS[2], [20, 3, 136], bags=9, longest=2)
    assert first_difference(case, cramped, CPU) is None
    assert max(grids) == 3


@needs_interpreter
def test_a_row_that_is_read_often_is_shared_among_programs(monkeypatch):
    """Its 2,400 gradients take a program more than one round to collect from the carries."""
    summed = Counter()
    gradients_at = gradients.gradients_at

    def counted(*arguments):
        exists = arguments[6].handle.data
        summed[interpreter_builder.grid_idx] += int(exists.sum())
        return gradients_at(*arguments)

    for module in (gradients, updates):
        monkeypatch.setattr(module, "gradients_at", counted)
    ids = torch.tensor([0] * 30 + [1] * 2400 + [2] * 70)
    case = case_of([table_of(3, 128)], [layout([0])], [ids], bags=1250)
    assert first_difference(case, replace(REFERENCE, update=TRITON.update), CPU) is None
    assert summed.total() == len(ids)
    assert max(summed.values()) <= gradients.CHUNK.value


def results_of(calls):
    return [call.results for call in calls]


def results_in_either_order(case, backend, monkeypatch):
    """Of a step whose programs run first to last, and of one in which they run last to first."""
    forward = run_trial(case, backend, CPU)
    place = InterpreterBuilder.set_grid_idx
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda self, x, y, z: place(self, self.grid_dim[0] - 1 - x, y, z)
    )
    return results_of(forward), results_of(run_trial(case, backend, CPU))


@needs_interpreter
def test_in_deterministic_mode_the_order_of_programs_changes_no_bit(monkeypatch):
    tables = [table_of(1, 128, "shared"), table_of(6, 8, "overlapping")]
    layouts = [layout([0], exchange="unique"), overlapping(tables[1])]
    case = case_of(tables, layouts, [torch.zeros(32, dtype=torch.int64), torch.arange(192) % 6], bags=32)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(*results_in_either_order(case, TRITON, monkeypatch), atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@needs_interpreter
def test_updates_are_deterministic_in_any_mode(monkeypatch):
    case = case_of([table_of(2, 16)], [layout([0])], [torch.arange(400) % 2], bags=100)
    backend = replace(REFERENCE, update=TRITON.update)
    torch.testing.assert_close(*results_in_either_order(case, backend, monkeypatch), atol=0, rtol=0)


@needs_interpreter
def test_pieces_that_overlap_are_added_up():
    table = table_of(6, 8, pooling="mean")
    assert (
        first_difference(case_of([table], [overlapping(table)], [torch.arange(24) % 6]), TRITON, CPU) is None
    )


@pytest.mark.parametrize(
    "backend", [pytest.param(TRITON, marks=needs_interpreter), REFERENCE], ids=["triton", "torch"]
)
@pytest.mark.parametrize(("stated", "sorts"), [(300, [1200]), (1, [4, 1200])])
def test_only_the_ids_of_tables_that_sort_are_sorted(backend, stated, sorts, monkeypatch):
    """If the plan has understated them, a second try has room for them."""
    tables = [
        table_of(50, 4, "long"),
        table_of(50, 4, "split", pooling_factors=[stated]),
        table_of(50, 4, "more"),
    ]
    layouts = [layout([0]), layout([0, 1], Shard(0), exchange="unique"), layout([0])]
    case = case_of(tables, layouts, [torch.arange(count) * 7 % 50 for count in (2000, 1200, 2000)])
    sizes = []
    for name in ("sort", "argsort"):
        sort = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor,
            name,
            lambda keys, sort=sort, **named: sizes.append(len(keys)) or sort(keys, **named),
        )
    found = run_trial(case, replace(NUMBA, route=backend.route), CPU)
    assert sizes == [count + SPARE_ENTRIES for count in sorts]
    torch.testing.assert_close(results_of(found), results_of(run_trial(case, NUMBA, CPU)), check_dtype=False)


@pytest.mark.parametrize("count", [5, 2**24 + 3, 2**31 - 2**24, 2**31 - 2**24 + 1, 2**40])
def test_keys_are_sorted_exactly_up_to_their_limit(count):
    drawn = torch.randint(count, (500,), generator=torch.Generator().manual_seed(0))
    keys = torch.cat([drawn, drawn, torch.tensor([0, 1, count - 2, count - 1])]) + sorting.FIRST_KEY.value
    keys = torch.cat([keys, torch.tensor([0])]).to(sorting.key_type(count))
    torch.testing.assert_close(
        sorting.sort_keys(Launcher(), keys, count), tuple(keys.sort(stable=True)), atol=0, rtol=0
    )


@needs_interpreter
@pytest.mark.parametrize(
    ("lowest", "highest"), [(0, 2**31), (0, 2**59 - 2**24), (0, 2**60 - 2**24), (-(2**63), 2**63 - 1)]
)
def test_wide_keys_are_sorted_exactly_by_their_digits(lowest, highest):
    drawn = torch.randint(lowest, highest, (300,), generator=torch.Generator().manual_seed(0))
    keys = torch.cat([drawn, drawn ^ 1, drawn >> 30, drawn, torch.tensor([highest, lowest, 0])])
    assert torch.equal(sorting.order_by_digits(Launcher(), keys, highest + 1), keys.argsort(stable=True))
