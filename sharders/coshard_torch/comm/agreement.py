"""Lets all ranks stop together with one message, where otherwise some would wait for the others."""

import hashlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from coshard.errors import CoshardError, InputError
from coshard.placement.kinds import rank_runs
from coshard_torch.comm.group import Group

T = TypeVar("T")


def together(group: Group, action: Callable[[], T], digest: Callable[[T], str] | None = None) -> T:
    """Runs `action` on every rank. All raise if any failed, or if their plans' `digest`s differ."""
    results = []
    failure = None
    try:
        results.append(action())
    except (CoshardError, OSError) as error:
        failure = error
    held = digest(results[0]) if digest and results else ""
    code = int.from_bytes(hashlib.sha256(held.encode()).digest()[:4], "little") >> 1
    summary = torch.tensor([failure is not None, code, -code], dtype=torch.int32, device=group.device)
    failed, highest, lowest = group.all_reduce(summary, "max").tolist()
    if not failed and highest == -lowest:
        return results[0]

    status = getattr(failure, "exit_status", InputError.exit_status) if failure else 0
    reports = group.all_gather_data([str(failure) if failure else held, status])
    ranks_by_report: dict[str, list[int]] = {}
    for rank, (report, its_status) in enumerate(reports):
        if its_status or not failed:
            ranks_by_report.setdefault(report, []).append(rank)
    if not failed:
        holders = "; ".join(f"{report} on {_named(ranks)}" for report, ranks in ranks_by_report.items())
        raise InputError(f"the ranks hold different plans (digest {holders}); give every rank the same plan")
    message, ranks = next(iter(ranks_by_report.items()))
    _, status = reports[ranks[0]]
    kind = InputError if status == InputError.exit_status else CoshardError
    raise kind(message if len(ranks) == group.size else f"on {_named(ranks)}: {message}") from None


def common_name(group: Group) -> str:
    """Rank 0's random name, which keeps one thing's keys in the job's store apart from any other's."""
    own = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device=group.device)
    return bytes(group.broadcast(own).tolist()).hex()


def gather_differences(group: Group, own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """All that rank 0 has, and then for each other rank what it has besides or otherwise. It is JSON data."""
    first = group.broadcast_data(own)
    _, *others = group.all_gather_data({key: each for key, each in own.items() if first.get(key) != each})
    return [first, *others]


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {rank_runs(ranks)}"
