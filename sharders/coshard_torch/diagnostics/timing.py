"""Times the calls of a trial, and counts the bytes that each cannot avoid moving."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from coshard.schedule.wire import RAW_ID_BYTES
from coshard.workload.dynamic import MAP_BYTES
from coshard_torch.diagnostics.trial import Call
from coshard_torch.primitives.data import Bags, DeviceAssembly, Records, Storage

_COPY_BYTES = 2**28


class Timed(NamedTuple):
    """All calls of one primitive in a step."""

    ms: float
    least_bytes: int


def median_ms(action: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """After one run to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        action()
        if device.type != "cpu":
            torch.get_device_module(device.type).synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def copy_bandwidth(device: torch.device, size: int = _COPY_BYTES) -> float:
    """The bytes a ms that one large copy reads and writes."""
    source, target = torch.ones(2, size // 4, device=device)
    return 2 * size / median_ms(lambda: target.copy_(source), device)


def time_calls(calls: Sequence[Call], device: torch.device, repeats: int = 7) -> dict[str, Timed]:
    found: dict[str, Timed] = {}
    for call in calls:
        ms, size = found.get(call.name, (0.0, 0))
        found[call.name] = Timed(ms + median_ms(call.repeat, device, repeats), size + _least_bytes(call))
    return found


def _least_bytes(call: Call) -> int:
    """Each input is read once and each result written once.

    A row counts once, however often it is asked for.
    """
    first, *others = call.arguments
    if call.name == "route":
        return int(
            first.ids.nbytes * (1 + 2 * others[0].layers) + first.lengths.nbytes + 8 * len(first.lengths)
        )
    if call.name in ("pack", "unpack"):
        message = others[1] if call.name == "pack" else first
        requests = others[0].host
        return len(message) + 8 * int(requests["ids"].sum() + requests["lengths"].sum())
    if call.name in ("assemble", "scatter"):
        return _piece_bytes(others[1])
    if call.name == "mark":
        return int(others[0].nbytes + len(others[0]))
    if call.name == "resolve":
        return int(len(others[1]) * (2 * RAW_ID_BYTES + MAP_BYTES))
    state = first.momenta.nbytes + first.squares.nbytes
    if call.name == "renew":
        return int((first.weights.nbytes + state) * int(others[-1].is_new.sum()) / first.shape.rows)
    if call.name == "apply":
        return int(others[0].nbytes + 2 * (first.weights.nbytes + state))
    read = sum(_values_read(first, others[0])) / first.shape.values
    rows = (
        first.weights.nbytes
        if call.name == "look_up"
        else 2 * (first.weights.nbytes + state * (call.name == "update"))
    )
    return int(read * rows + _request_bytes(first, others[0], others[1]))


def _piece_bytes(pieces: DeviceAssembly) -> int:
    found = pieces.pieces.host
    vectors = pieces.blocks.host["vectors"]
    in_blocks = np.add.reduceat(vectors, found["first_block"])
    return 4 * int(found["width"] @ (found["height"] + in_blocks))


def _values_read(storage: Storage, bags: Bags) -> Iterator[int]:
    for stack in storage.shape.stacks:
        first, stop = bags.id_edges[[stack.replies.start, stack.replies.stop]]
        yield stack.width * len(np.unique(bags.rows[first:stop].cpu().numpy()))


def _request_bytes(storage: Storage, bags: Bags, replies: Records) -> int:
    span = storage.shape.replies
    own = replies.host[span.start : span.stop]
    ids = bags.id_edges[span.stop] - bags.id_edges[span.start]
    return int(8 * ids + own["vectors"] @ (8 + 4 * storage.shape.tiles["width"][own["tile"]]))
