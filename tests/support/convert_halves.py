"""Converts every fp16, and the values between them, in a Numba kernel. Run it with the processor to test."""

import numba
import numpy as np

from coshard_torch.kernels.numba.simd import LANES, load, store


@numba.njit
def convert(source, target):
    for at in range(0, len(source), LANES):
        store(target, at, len(source) - at, load(source, at, len(source) - at))


def assert_converts_as_numpy(values, dtype):
    found = np.zeros(len(values), dtype)
    convert(*(each.view(np.uint16) if each.itemsize == 2 else each for each in (values, found)))
    expected = values.astype(dtype)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


if __name__ == "__main__":
    np.seterr(all="ignore")
    assert_converts_as_numpy(np.arange(2**16 - 3, dtype=np.uint16).view(np.float16), np.float32)
    # Ties between two fp16s have their low 12 bits clear.
    around_ties = (np.arange(2**20)[:, None] << 12) + [-1, 0, 1]
    assert_converts_as_numpy(around_ties.ravel()[1:].astype(np.uint32).view(np.float32), np.float16)
