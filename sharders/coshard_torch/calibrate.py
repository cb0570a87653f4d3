"""Measures this machine into a topology file: `torchrun ... -m coshard_torch.calibrate -o TOPOLOGY`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from coshard.files.text import require_writable
from coshard_torch.comm.agreement import together
from coshard_torch.comm.devices import detect_device
from coshard_torch.comm.job import DEFAULT_TIMEOUT_SECONDS
from coshard_torch.commands import job
from coshard_torch.commands.calibration import PROBING_SECONDS, calibrated, fit_summary

__all__: list[str] = []


def calibrate(
    output: Annotated[Path, Option("--output", "-o", metavar="TOPOLOGY", help="The file to write.")],
    seconds: Annotated[float, Option(min=0, help="About how long to time steps for.")] = PROBING_SECONDS,
    name: Annotated[str, Option(help="The profile's name.")] = "calibrated",
    device: job.DeviceName = None,
    timeout: job.Timeout = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Measure lookup and update rates, collectives and free memory. Run it on otherwise idle devices."""
    device = device or detect_device()
    with job.joined(device, timeout) as group:
        together(group, lambda: require_writable(output) if group.rank == 0 else None)
        if topology := calibrated(group, device, name, seconds):
            topology.save(output)
            print(f"wrote {output}: {fit_summary(topology)}")


if __name__ == "__main__":
    job.main(calibrate, "calibrate")
