"""Compiles every Triton kernel for real GPUs, without one, and prints the size of each binary as JSON.

It runs in a process of its own, since the other tests have Triton in its interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from coshard.workload.table import Table
from coshard_torch.diagnostics.samples import case_like
from coshard_torch.diagnostics.trial import PRIMITIVES, run_trial
from coshard_torch.kernels.triton import TRITON
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.tables.optimizer import OptimizerSpec

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
target, binaries = TARGETS[sys.argv[1]], {}


def compile_only(function, *arguments, **_):
    signature, constants, attributes = {}, {}, {}
    for number, (parameter, value) in enumerate(zip(function.params, arguments, strict=True)):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], attributes[number,] = mangle_type(value), [["tt.divisibility", 16]]
        else:
            assert type(value) is int, f"{function.__name__}: a GPU would not take {parameter.name}={value!r}"
            signature[parameter.name] = "i64"
    compiled = triton.compile(
        ASTSource(function, signature, constants, attributes), target, {"enable_fp_fusion": True}
    )
    binaries[function.__name__] = {
        "bytes": len(compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]),
        "moves_four_at_once": ".v4." in compiled.asm.get("ptx", "")
        or "dwordx4" in compiled.asm.get("amdgcn", ""),
    }


def after_compiling(name):
    """Nothing is launched, so the reference has to carry the step on."""

    def call(*arguments):
        getattr(TRITON, name)(*arguments)
        return getattr(REFERENCE, name)(*arguments)

    return call


JITFunction.run = compile_only
backend = Backend("compiled", **{name: after_compiling(name) for name in PRIMITIVES})
# Weights, fp16 and counted reads each add code to a kernel, and sm_90 also gets the kernels without them.
kinds = [
    ({"weighted": True, "data_type": "fp16", "dynamic": True}, "adam"),
    *[({}, "sgd")] * (sys.argv[1] == "sm_90"),
]
for fields, optimizer in kinds:
    table = Table(name="t", num_embeddings=1, embedding_dim=1, **fields)
    run_trial(case_like(table, OptimizerSpec(optimizer), [128]), backend, torch.device("cpu"))
print(json.dumps(binaries))
