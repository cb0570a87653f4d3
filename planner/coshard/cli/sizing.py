"""The command that says how many of which device to buy."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from coshard.cli.console import emit_json, say, show_blocks
from coshard.cli.plans import (
    AsJson,
    BatchSize,
    DenseMs,
    MicroBatches,
    OptimizerName,
    PipelineName,
    TargetChoice,
    TargetOption,
    UpdateName,
    WorkloadPath,
    flag_value,
)
from coshard.errors import InputError
from coshard.files.quantities import parse_int, parse_number


def size(
    workload: WorkloadPath,
    topology: Annotated[
        list[str] | None, Option(metavar="NAME|FILE", help="Repeat to compare. [default: the device presets]")
    ] = None,
    devices: Annotated[
        str | None, Option(help="Counts to try, as 2,4,16. [default: find the fewest]")
    ] = None,
    samples_per_second: Annotated[str | None, Option(metavar="NUMBER", help="The speed to reach.")] = None,
    price: Annotated[
        list[str] | None,
        Option(metavar="NAME=PRICE", help="A topology's price for a device-hour. Repeat for each."),
    ] = None,
    target: TargetOption = TargetChoice.coshard,
    batch_size: BatchSize = None,
    optimizer: OptimizerName = None,
    dense_ms: DenseMs = None,
    pipeline: PipelineName = None,
    update: UpdateName = None,
    micro_batches: MicroBatches = None,
    as_json: AsJson = False,
) -> None:
    """Answer "how many of which device do I need?". Exits 1 if nothing fits, or reaches the speed."""
    from coshard.planning.sizing import Sizer, Sizing, judged
    from coshard.report.views import sizing_view
    from coshard.topology.files import read_preset, read_topology
    from coshard.topology.presets import preset_names
    from coshard.workload.model import read_workload

    tables = read_workload(
        workload,
        batch_size=batch_size,
        optimizer=optimizer,
        dense_ms=dense_ms,
        pipeline=pipeline,
        update=update,
        micro_batches=micro_batches,
    )
    counts = (
        [int(flag_value("--devices", count, parse_int)) for count in devices.split(",")] if devices else None
    )
    speed = (
        None
        if samples_per_second is None
        else flag_value("--samples-per-second", samples_per_second, parse_number)
    )
    prices = _prices(price or [], topology or [])
    names = topology or list(prices) or [name for name in preset_names() if read_preset(name).hardware]
    sizings: list[Sizing] = []
    for name, described in {name: read_topology(name) for name in names}.items():
        sizer = Sizer(tables, name, described, target.value, say)
        sizings += sizer.at(counts) if counts else sizer.search(speed)
    sizings = judged(sizings, speed, prices, tables.inference)
    if as_json:
        emit_json([asdict(sizing) for sizing in sizings])
    else:
        show_blocks(sizing_view(sizings, speed))
    raise typer.Exit(int(not any(sizing.fits and sizing.meets_target is not False for sizing in sizings)))


def _prices(flags: list[str], topologies: list[str]) -> dict[str, float]:
    """If topologies are named, the prices must be for just those, or the comparison would mislead."""
    prices, spelled = {}, {name.lower(): name for name in topologies}
    for flag in flags:
        name, _, value = (part.strip() for part in flag.rpartition("="))
        if not name:
            raise InputError(f"--price {flag}: name the topology too, as in --price h100=2.5")
        prices[spelled.get(name.lower(), name)] = flag_value(f"--price {name}", value, parse_number)
    if prices and topologies and (odd := sorted(set(prices) ^ set(topologies))):
        raise InputError(
            f"--price: give one for each --topology and no other; {', '.join(odd)} has only one of the two"
        )
    return prices
