"""A compiled back end runs on an accelerator only after it has given the reference's results there."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache

import torch

from coshard.errors import InputError
from coshard.schedule.stores import WidthGroup, width_group
from coshard.workload.dynamic import DynamicUse
from coshard.workload.table import Table
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.diagnostics.samples import case_like
from coshard_torch.diagnostics.trial import first_difference, first_line
from coshard_torch.kernels.choice import KernelName, backend_for
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.tables.optimizer import OptimizerSpec


def checked_backend(
    group: Group,
    device: torch.device,
    kernel: KernelName,
    tables: Sequence[Table],
    optimizers: Sequence[OptimizerSpec],
) -> Backend:
    """Every rank calls this. If one cannot use the back end, none does, so that replicas round alike."""
    backend = together(group, lambda: backend_for(device, kernel))
    if device.type in ("cpu", "meta"):
        return backend
    faults = []
    if backend is not REFERENCE:
        kinds = dict.fromkeys(
            (_kind_of(table), spec.name) for table, spec in zip(tables, optimizers, strict=True)
        )
        faults = [_fault(backend, device, *kind, widths) for kind in kinds for widths in _extremes(tables)]
    reports = group.all_gather_data([backend.name, next(filter(None, faults), None)])
    for rank, (name, fault) in enumerate(reports):
        if fault or name != backend.name:
            problem = f"failed its check on rank {rank}: {fault}" if fault else "is not on every rank"
            message = f"the {name if fault else 'compiled'} back end {problem}"
            if kernel == "triton":
                raise InputError(f"{message}; pass kernel='auto'")
            warnings.warn(
                f"{message}. The slower reference is used; "
                "`python -m coshard_torch.selftest` writes a report",
                stacklevel=2,
            )
            return REFERENCE
    return backend


def _extremes(tables: Sequence[Table]) -> list[tuple[int, int]]:
    """The narrowest and the widest of each group of widths, which decide how kernels are compiled."""
    groups: dict[WidthGroup, list[int]] = {}
    for table in tables:
        groups.setdefault(width_group(table.embedding_dim, None), []).append(table.embedding_dim)
    return [(min(widths), max(widths)) for widths in groups.values()]


def _kind_of(table: Table) -> Table:
    """Without what only changes the amount of work."""
    kind = table.model_dump(include={"pooling", "data_type", "weighted"})
    dynamic = table.dynamic and DynamicUse(eviction=table.dynamic.eviction, admit_probability=0.8)
    return Table(name="t", dynamic=dynamic, num_embeddings=1, embedding_dim=1, **kind)


@cache
def _fault(
    backend: Backend,
    device: torch.device,
    table: Table,
    optimizer: str,
    widths: tuple[int, int],
) -> str | None:
    spec = OptimizerSpec(optimizer, lr=0.1, eps=1e-3)  # type: ignore[arg-type]
    try:
        return first_difference(case_like(table, spec, widths), backend, device)
    except Exception as error:  # A compiler or a driver may raise anything, and the reference can still run.
        return first_line(error)
