"""The Triton back end without a GPU: in Triton's interpreter against the reference, and compiled for real
chips.
"""

import json
import os
import re
import sys

import pytest
import torch

from coshard_torch.diagnostics.samples import case_like
from coshard_torch.diagnostics.trial import first_difference, run_trial
from tests.support.cases import OPTIMIZERS, random_case
from tests.support.commands import run
from tests.support.devices import ANY_DEVICE, needs_interpreter
from tests.support.recorded import ROOT

pytest.importorskip("triton")

from coshard_torch.kernels.triton import TRITON, kernels, packing, routing, updates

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


@needs_interpreter
def test_programs_that_take_several_turns_at_a_record(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_PROGRAMS", 12)
    monkeypatch.setattr(kernels, "_VALUES_AT_ONCE", 64)
    monkeypatch.setattr(kernels, "_MOST_COLUMNS", 16)
    for module in (packing, routing, updates):
        monkeypatch.setattr(module, "IDS_AT_ONCE", 4)
    table = (
        random_case(0).tables[0].model_copy(update={"pooling": "sum", "weighted": True, "data_type": "fp32"})
    )
    assert first_difference(case_like(table, OPTIMIZERS[2], [20, 3], bags=9, longest=2), TRITON, CPU) is None


@needs_interpreter
def test_no_program_sums_more_than_a_chunk_of_one_rows_gradients(monkeypatch):
    """A table of two rows, read some 400 times."""
    table = random_case(0).tables[0].model_copy(update={"pooling": "sum", "weighted": False})
    case = case_like(table, OPTIMIZERS[0], [4], bags=8, longest=100)
    case = type(case)(
        case.tables[:1],
        case.layouts[:1],
        case.optimizer,
        case.batch,
        case.shape._replace(key_of_feature=(0,)),
    )
    rounds, original = [], updates._gradients
    monkeypatch.setattr(updates, "_gradients", lambda *arguments: rounds.append(1) or original(*arguments))
    run_trial(case, TRITON, CPU)
    assert len(rounds) <= 2 * 32 + int(case.batch.lengths[:8].sum()) // 32 < case.batch.lengths[:8].sum() / 3


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(target):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run([sys.executable, "-m", "tests.support.compile_triton", target], env=compiling)
    assert done.returncode == 0, done.stderr
    source = "".join(
        path.read_text() for path in (ROOT / "sharders/coshard_torch/kernels/triton").glob("*.py")
    )
    binaries = json.loads(done.stdout)
    assert set(binaries) == set(re.findall(r"^@kernel\ndef (\w+)", source, re.M))
    assert all(binary["bytes"] > 1000 for binary in binaries.values())
    assert all(binaries[name]["moves_four_at_once"] for name in ("_look_up", "_move", "_update", "_apply"))
