"""The self-test's timings: of the back ends, and of Triton under other launch settings."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from coshard_torch.diagnostics.samples import large_case, scale_for
from coshard_torch.diagnostics.timing import copy_bandwidth, median_ms, time_calls
from coshard_torch.diagnostics.trial import PRIMITIVES, Call, first_line, run_trial
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.staging import Staging
from coshard_torch.primitives.tables import matrix_of

_REPEATS = 3
_TUNED = ("look_up", "assemble", "scatter", "update")
_SETTINGS = (
    {"ids_ahead": 1},
    {"ids_ahead": 8, "lookup_registers": 128},
    {"warps": 2, "values_at_once": 512},
    {"warps": 8, "values_at_once": 2048},
    {"values_at_once": 512},
    {"values_at_once": 2048, "lookup_registers": 128},
    {"most_programs": 2**11},
)


def timings(backends: list[Backend], device: torch.device, deadline: float) -> Iterator[str]:
    """Lines for the report. No further setting is tried after the `deadline`, by `time.monotonic`."""
    case = large_case(scale_for(device))
    bandwidth = copy_bandwidth(device)
    columns = []
    tuning: list[str] = []
    for backend in backends:
        calls = run_trial(case, backend, device, keeps_results=False)
        columns.append(time_calls(calls, device, _REPEATS))
        peer_ms = _embedding_bag_ms(calls, device)
        if backend.name == "triton":
            tuning = ["", *_other_settings(calls, device, deadline)]
        # The next trial needs the memory.
        del calls
    yield f"One step of {len(case.batch.ids):,} ids of width 128. A copy moves {bandwidth / 1e6:,.0f} GB/s."
    yield "Below are the median ms, and the bytes that must be moved in that time as a share of the copy's."
    yield f"{'':14}" + "".join(f"{backend.name:>18}" for backend in backends)
    for name in PRIMITIVES:
        timed = (column[name] for column in columns)
        yield f"{name:14}" + "".join(f"{ms:12.3f} {size / ms / bandwidth:5.2f}" for ms, size in timed)
    yield f"The same lookup by torch's embedding_bag, into a matrix of its own, takes {peer_ms:.3f} ms."
    yield from tuning


def _embedding_bag_ms(calls: list[Call], device: torch.device) -> float:
    total = 0.0
    for storage, bags, replies, _ in (call.arguments for call in calls if call.name == "look_up"):
        (stack,) = storage.shape.stacks
        rows, offsets, _ = Staging.of(replies, stack).bags(bags)
        matrix = matrix_of(storage.weights, stack)
        look_up = partial(F.embedding_bag, rows, matrix, offsets, mode="sum", include_last_offset=True)
        total += median_ms(look_up, device, _REPEATS)
    return total


def _other_settings(calls: list[Call], device: torch.device, deadline: float) -> Iterator[str]:
    from coshard_torch.kernels.triton import triton_backend
    from coshard_torch.kernels.triton.launching import Launcher

    yield "Triton's median ms under other launch settings:"
    yield f"{'':44}" + "".join(f"{name:>10}" for name in _TUNED)
    for setting in ({}, *_SETTINGS):
        name = ", ".join(f"{key}={value}" for key, value in setting.items()) or "as in training"
        if setting and time.monotonic() > deadline:
            yield f"{name:44}not tried, for lack of time"
            continue
        backend = triton_backend(replace(Launcher(), **setting))
        again = [
            call._replace(repeat=partial(getattr(backend, call.name), *call.arguments))
            for call in calls
            if call.name in _TUNED
        ]
        try:
            timed = time_calls(again, device, _REPEATS)
        except Exception as error:  # A setting may ask for more of the chip than it has.
            yield f"{name:44}{first_line(error)}"
        else:
            yield f"{name:44}" + "".join(f"{timed[each].ms:10.3f}" for each in _TUNED)
