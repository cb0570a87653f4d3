"""The accelerator that the tests marked `accelerator` run on, if there is one, and other needs of tests."""

import os
from importlib import metadata
from importlib.util import find_spec

import pytest

from coshard_torch.comm.devices import detect_device

ACCELERATOR = detect_device()
needs_accelerator = [
    pytest.mark.accelerator,
    pytest.mark.skipif(ACCELERATOR == "cpu", reason="no GPU or NPU"),
]
ANY_DEVICE = ["cpu", pytest.param(ACCELERATOR, marks=needs_accelerator, id="accelerator")]


def _release(package):
    return tuple(map(int, metadata.version(package).split(".")[:2])) if find_spec(package) else (0, 0)


needs_interpreter = pytest.mark.skipif(
    os.getenv("TRITON_INTERPRET") != "1" or _release("triton") < (3, 7),
    reason="Triton is not in its interpreter, or that is older than 3.7 and fails with today's NumPy",
)


def needs_torchrec(release, lack):
    reason = f"before {'.'.join(map(str, release))}, TorchRec {lack}"
    return pytest.mark.skipif(_release("torchrec") < release, reason=reason)
