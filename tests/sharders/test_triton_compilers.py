"""Every Triton kernel, compiled for real chips by each compiler that users will have."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.recorded import ROOT

pytest.importorskip("triton")

COMPILERS = re.findall(r"^\S+", (ROOT / "tests/support/compilers.txt").read_text(), re.M)
*PINNED, ASCEND = COMPILERS
SOURCE = "".join(path.read_text() for path in (ROOT / "sharders/coshard_torch/kernels/triton").glob("*.py"))
KERNELS = set(re.findall(r"^@kernel\ndef (\w+)", SOURCE, re.M))
ON_ROWS = ("_look_up", "_carry", "_update", "_apply")
# Far from running out of registers, ptxas still gives up a few of them if more programs then fit on a core.
MOST_SPILLED_BYTES = 32


def compiled(compiler, target, *cases):
    """With the installed Triton, if no `compiler` is named."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if compiler:
        folder = Path(sys.prefix, "compilers", compiler)
        if not folder.exists() and not os.getenv("CI"):
            pytest.skip("scripts/setup-compilers installs it")
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), environment["PYTHONPATH"]])
    command = [sys.executable, "-m", "tests.support.compile_triton", target, *cases]
    done = run(command, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert not compiler or compiler.endswith(f"=={report['version']}")
    assert {each["kernel"] for each in report["kernels"]} == KERNELS
    return report["kernels"]


def assert_good_code(kernels):
    assert [each for each in kernels if each["spilled_bytes"] > MOST_SPILLED_BYTES] == []
    for each in kernels:
        constants = each["constants"]
        if each["kernel"] in ON_ROWS and constants.get("ROWS_ALIGNED", constants.get("ALIGNED")) > 1:
            # Gradients lie where the arena and the output have them, in line or not.
            reads_only_gradients = each["kernel"] == "_carry" or constants.get("FORWARD") is False
            assert each["wide_loads"] or (reads_only_gradients and constants["VECTORS_ALIGNED"] == 1), each
            if constants.get("FORWARD"):
                assert each.get("wide_loads_in_flight", 4) >= 4, each


def test_every_kernel_compiles_to_code_that_keeps_to_registers_and_reads_rows_in_wide_loads():
    assert_good_code(compiled(None, "sm_90", "full"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "target"),
    [*((each, "sm_90") for each in PINNED), (PINNED[0], "sm_80"), (PINNED[-1], "gfx942"), (None, "gfx942")],
)
def test_so_it_does_with_the_triton_of_each_torch(compiler, target):
    kernels = compiled(compiler, target, "full", "mixed", "wide")
    assert_good_code(kernels)
    beside_an_odd_width = [
        each for each in kernels if (each["case"], each["kernel"]) == ("mixed", "_look_up")
    ]
    assert {each["constants"]["ROWS_ALIGNED"] for each in beside_an_odd_width} == {1, 4}


@pytest.mark.slow
def test_every_kernel_compiles_for_an_ascend_within_its_limits():
    kernels = compiled(ASCEND, "ascend", "full", "plain", "mixed", "sequences", "wide")
    assert [each for each in kernels if each["faults"]] == []
