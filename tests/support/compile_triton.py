"""Compiles every Triton kernel for a real chip, without one, and prints what the code is like as JSON.

It runs in a process of its own, since the other tests have Triton in its interpreter. For `ascend` it needs
triton-ascend, whose last stage is left out, because that needs CANN.
"""

import json
import re
import subprocess
import sys
import tempfile
import types
from dataclasses import replace

import torch
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from coshard.workload.dynamic import Dynamic
from coshard.workload.table import Table
from coshard_torch.diagnostics.samples import case_like
from coshard_torch.diagnostics.trial import PRIMITIVES, run_trial
from coshard_torch.kernels.triton import TRITON, lookup
from coshard_torch.kernels.triton.launching import Launcher
from coshard_torch.kernels.triton.sorting import order_by_digits
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.tables.optimizer import OptimizerSpec
from tests.support.layouts import overlapping

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "ascend": GPUTarget("npu", "Ascend910B2", 0),
}


def _case(widths, optimizer, **fields):
    table = Table(name="t", num_embeddings=1, embedding_dim=1, **fields)
    return case_like(table, OptimizerSpec(optimizer), widths)


def _with_overlaps(case):
    return replace(case, layouts=[*case.layouts[:-1], overlapping(case.tables[-1])])


# Weights, fp16, counted reads, each shape and each alignment add code to a kernel, or change it.
CASES = {
    "full": lambda: _case([128], "adam", weighted=True, data_type="fp16", dynamic=Dynamic("lfu")),
    "plain": lambda: _case([128], "sgd"),
    "mixed": lambda: _with_overlaps(_case([16, 256, 7], "rowwise_adagrad")),
    "sequences": lambda: _case([64], "adagrad", pooling="sequence", dynamic=True),
    "wide": lambda: _case([4096], "adam"),
}


def _for_nvidia(compiled):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", binary.name]
        dump = subprocess.run(tool, capture_output=True, text=True, check=True).stdout
    loads_between_sums = [run.count("LDG.E.128") for run in re.split(r"\bFADD\b|\bFFMA\b", dump)]
    return {
        "registers": int(re.search(r"REG:(\d+)", dump)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", dump)[1]),
        "wide_loads": len(re.findall(r"LDG\.E\.128", dump)),
        "wide_loads_in_flight": max(loads_between_sums),
    }


def _for_amd(compiled):
    code = compiled.asm["amdgcn"]
    return {
        "spilled_bytes": 4 * int(re.search(r"vgpr_spill_count: +(\d+)", code)[1]),
        "wide_loads": code.count("load_dwordx4"),
    }


class _ReachedLastStage(BaseException):
    pass


def _prepare_ascend():
    stages = backends["ascend"].compiler.add_stages.__globals__
    second_stage = stages["ttir_to_linalg"]

    def up_to_the_last(module, *arguments, **options):
        raise _ReachedLastStage(str(module), second_stage(module, *arguments, **options))

    stages["ttir_to_linalg"] = up_to_the_last


def _for_ascend(first_stage, second_stage):
    """What its manual rules out, though these two stages let it pass."""
    return {"faults": sorted({*_atomic_faults(first_stage), *_other_faults(first_stage, second_stage)})}


def _atomic_faults(code):
    for (name, operation, kind), around, after in _statements(
        r"(%\w+) = tt\.atomic_rmw (\w+),.* -> (\S+)", code
    ):
        if "64" in kind.split("x")[-1]:
            yield "an atomic on 64 bits"
        if re.search(rf"{name}\b", after):
            yield "an atomic's result"
        if operation == "or" and re.search(r"scf\.for|} do {", around):
            yield "atomic_or in a loop"


def _other_faults(first_stage, second_stage):
    if re.search(r"arith\.remsi .*i64", first_stage):
        yield "a remainder of int64"
    for (name,), _, after in _statements(r"memref\.copy (%reinterpret_cast\w*),", second_stage):
        if f"in writable {name} " in after:
            yield "a block that is written back"


def _statements(pattern, code):
    """For each match: its groups, the lines that open the blocks around it, and the rest of its own block."""
    lines = code.splitlines()
    depths = [len(line) - len(line.lstrip()) for line in lines]
    around = {}
    for at, (line, depth) in enumerate(zip(lines, depths, strict=True)):
        if match := re.search(pattern, line):
            stop = next(later for later in range(at, len(lines)) if depths[later] < depth)
            opening = [text for level, text in around.items() if level < depth]
            yield match.groups(), "\n".join(opening), "\n".join(lines[at + 1 : stop])
        if line.endswith("{"):
            around[depth] = line


def compile_all(target, cases):
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    if target.backend == "npu":
        _prepare_ascend()
    lookup.is_nvidia = lambda device: target.backend == "cuda"
    launch = JITFunction.run
    found = {}

    def compile_only(kernel, *arguments, grid, warmup, **named):
        key = (kernel.__name__, str(named))
        if key not in found:
            try:
                compiled = launch(kernel, *arguments, grid=grid, warmup=True, **named)
                facts = _for_nvidia(compiled) if target.backend == "cuda" else _for_amd(compiled)
            except _ReachedLastStage as reached:
                facts = _for_ascend(*reached.args)
            found[key] = {"kernel": kernel.__name__, "case": case, "constants": named} | facts

    def after_compiling(name):
        """Nothing is launched, so the reference has to carry the step on."""

        def call(*arguments):
            getattr(TRITON, name)(*arguments)
            return getattr(REFERENCE, name)(*arguments)

        return call

    JITFunction.run = compile_only
    backend = Backend("compiled", **{name: after_compiling(name) for name in PRIMITIVES})
    for case in cases:
        run_trial(CASES[case](), backend, torch.device("cpu"))
    # A step does this only on an NPU.
    order_by_digits(Launcher(), torch.arange(4), 2**63)
    return list(found.values())


if __name__ == "__main__":
    print(
        json.dumps(
            {"version": triton.__version__, "kernels": compile_all(TARGETS[sys.argv[1]], sys.argv[2:])}
        )
    )
