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
needs_interpreter = pytest.mark.skipif(
    os.getenv("TRITON_INTERPRET") != "1" or not find_spec("triton"), reason="Triton is not in its interpreter"
)


def needs_torchrec(release, reason):
    installed = tuple(map(int, metadata.version("torchrec").split(".")[:2]))
    return pytest.mark.skipif(
        installed < release, reason=f"before {'.'.join(map(str, release))}, TorchRec {reason}"
    )
