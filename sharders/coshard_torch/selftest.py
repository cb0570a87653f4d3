"""Checks and measures Coshard on this hardware: `python -m coshard_torch.selftest`, alone or under torchrun.

It needs neither TorchRec nor fbgemm.
"""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, get_args

import torch
import torch.distributed as dist
from typer import Option

from coshard.cli.console import say
from coshard.errors import CoshardError
from coshard.files.text import printable, require_writable, write_text
from coshard.limits import MAX_DYNAMIC_ROWS
from coshard.placement.layout import ExchangeName, Layout, Region
from coshard.placement.mesh import Mesh, Shard
from coshard.workload.dynamic import DynamicUse
from coshard.workload.table import Table
from coshard_torch.comm.agreement import together
from coshard_torch.comm.checks import COLLECTIVE_CHECKS
from coshard_torch.comm.devices import detect_device
from coshard_torch.comm.group import Group
from coshard_torch.comm.job import DEFAULT_TIMEOUT_SECONDS
from coshard_torch.commands import job
from coshard_torch.commands.calibration import PROBING_SECONDS, calibrated, fit_summary
from coshard_torch.diagnostics.real_ids import misrouted
from coshard_torch.diagnostics.samples import cases_past_limits, scale_for, small_cases
from coshard_torch.diagnostics.speeds import timings
from coshard_torch.diagnostics.trial import first_difference, first_line
from coshard_torch.diagnostics.whole_step import training_fault
from coshard_torch.kernels.choice import backend_for
from coshard_torch.primitives.backend import REFERENCE, Backend

__all__: list[str] = []

_PACKAGES = ("coshard", "torch", "torch_npu", "triton", "triton-ascend", "numba", "torchrec", "fbgemm-gpu")
# Tuning stops this long before the time is up.
_SECONDS_FOR_CALIBRATING = 120


def selftest(
    output: Annotated[Path, Option("--output", "-o", help="The report to write.")] = Path(
        "coshard-selftest.txt"
    ),
    timing: Annotated[bool, Option(help="Also time the kernels, and calibrate.")] = True,
    seconds: Annotated[float, Option(min=0, help="When to cut tuning and calibration short.")] = 400,
    device: job.DeviceName = None,
    timeout: job.Timeout = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Check each primitive and collective on the device, and write a report. Exits 1 if a check fails."""
    started = time.monotonic()
    device = device or detect_device()
    with job.joined(device, timeout) as group:
        together(group, lambda: require_writable(output) if group.rank == 0 else None)
        backends = list(dict.fromkeys([backend_for(group.device, "auto"), REFERENCE]))
        lines = [*_machine(group), ""]
        failed = 0
        for name, check in _checks(group, backends):
            faults = [
                f"on rank {rank}, {each}"
                for rank, each in enumerate(group.all_gather_data(_outcome(check)))
                if each
            ]
            lines.append(f"FAILED  {name}: {faults[0]}" if faults else f"ok      {name}")
            failed += bool(faults)
            if group.rank == 0:
                say(lines[-1])
        verdict = ["", f"{failed} checks failed." if failed else "All checks passed."]
        if timing and not failed:
            if group.rank == 0:
                # The checks' results are kept, whatever becomes of the measurements.
                write_text(output, "\n".join(lines + verdict) + "\n")
            lines += ["", *_measurements(group, backends, device, started + seconds)]
        lines += ["", f"This took {time.monotonic() - started:.0f} s.", *verdict[1:]]
        if group.rank == 0:
            write_text(output, "\n".join(lines) + "\n")
            print(*map(printable, lines), f"wrote {output}", sep="\n", flush=True)
        # torchrun ends the others when one rank fails, so the report has to be out first.
        group.barrier()
        if failed:
            raise CoshardError(f"{failed} checks failed; attach {output} to a bug report")


def _machine(group: Group) -> Iterator[str]:
    kind = group.device.type
    name = (
        platform.machine() if kind == "cpu" else torch.get_device_module(kind).get_device_name(group.device)
    )
    yield f"{group.size} × {kind} ({name}), over {dist.get_backend_config()}"
    versions = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    yield ", ".join(
        [f"Python {platform.python_version()}", *(f"{p} {versions[p]}" for p in _PACKAGES if p in versions)]
    )


def _checks(group: Group, backends: list[Backend]) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Each check says what is wrong, or nothing."""
    for backend in backends:
        for name, case in (small_cases() | cases_past_limits(scale_for(group.device))).items():
            yield (
                f"{backend.name}: every primitive on {name}",
                partial(first_difference, case, backend, group.device),
            )
        yield f"{backend.name}: routing ids of up to 2^40", partial(_large_ids, backend, group.device)
    for name, is_right in COLLECTIVE_CHECKS.items():
        yield f"collective: {name}", partial(_collective, is_right, group)
    for exchange in get_args(ExchangeName):
        yield f"whole steps, {exchange} exchange", partial(training_fault, group, backends[0], exchange)


def _collective(is_right: Callable[[Group], bool], group: Group) -> str | None:
    return None if is_right(group) else "the result is wrong"


def _outcome(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:  # Whatever a compiler or a driver raises belongs in the report.
        return first_line(error)


def _large_ids(backend: Backend, device: torch.device) -> str | None:
    fixed = Table(name="t", num_embeddings=2**40, embedding_dim=4)
    dynamic = Table(name="t", dynamic=DynamicUse(), num_embeddings=MAX_DYNAMIC_ROWS, embedding_dim=4)
    for table, split_factor in ((fixed, 1), (fixed, 7), (fixed, fixed.num_embeddings), (dynamic, 1)):
        region = Region(Mesh([0, 1, 2]), (Shard(0, split_factor=split_factor),))
        for layout in (Layout((region,)), Layout((region,), "unique")):
            wrong, tried = misrouted(table, layout, backend, device)
            if wrong:
                return f"{wrong} of {tried} ids would read another row"
    return None


def _measurements(group: Group, backends: list[Backend], device: str, deadline: float) -> Iterator[str]:
    yield from timings(backends, group.device, deadline - _SECONDS_FOR_CALIBRATING)
    left = group.broadcast_data(deadline - time.monotonic())
    if topology := calibrated(group, device, "calibrated", min(left, PROBING_SECONDS)):
        yield ""
        yield f"Calibration: {fit_summary(topology)}. The lines below are a topology file."
        yield from topology.to_json().splitlines()


if __name__ == "__main__":
    job.main(selftest, "selftest")
