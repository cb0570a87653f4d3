"""Runs a plan against the unsharded model: `torchrun ... -m coshard_torch.verify --plan PLAN`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from coshard.cli.console import say, show_blocks
from coshard.errors import CoshardError
from coshard.plan.model import Plan
from coshard.plan.shrink import shrink_plan
from coshard.report.blocks import Grid, Line
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.comm.job import DEFAULT_TIMEOUT_SECONDS
from coshard_torch.commands import job
from coshard_torch.commands.comparison import STEPS, compare
from coshard_torch.commands.model import with_module_names
from coshard_torch.diagnostics.real_ids import misrouted
from coshard_torch.diagnostics.start_up import checked_backend
from coshard_torch.tables.optimizer import OptimizerSpec

__all__: list[str] = []

# Every rank holds all tables unsharded, with gradients and state: about 30 bytes for each value.
_MOST_VALUES = 8_000_000


def verify(
    plan: Annotated[Path, Option(help="A plan for this world size.")],
    max_rows: Annotated[
        int | None, Option(min=1, help="Shrink larger tables. [default: what fits in 250 MB]")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Samples a step on each rank.")] = 32,
    seed: Annotated[int, Option(min=0, help="Of the weights and the ids.")] = 0,
    device: job.DeviceName = None,
    timeout: job.Timeout = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Compare a plan's outputs and trained weights with the unsharded model's. Exits 1 on a mismatch."""
    with job.joined(device, timeout) as group:
        loaded = together(group, lambda: Plan.load(plan))
        tables = loaded.tables.values()
        max_rows = max_rows or max(
            4 * group.size, _MOST_VALUES // sum(table.embedding_dim for table in tables)
        )
        if group.rank == 0 and (shrunk := sum(table.num_embeddings > max_rows for table in tables)):
            say(f"shrinking {shrunk} of {len(tables)} tables to {max_rows:,} rows, in the same layouts")
        small = with_module_names(shrink_plan(loaded, max_rows))
        names = dict(zip(small.tables, loaded.tables, strict=True))
        found = compare(small, group, batch_size, seed)
        lost = _misrouted(loaded, group)
        failed = [names[each.table] for each in found if not each.passes or lost[names[each.table]]]
        if group.rank == 0:
            rows = [
                [
                    names[m.table],
                    f"{m.outputs:.1e}",
                    f"{m.weights:.1e}",
                    f"{m.tolerance:.0e}",
                    str(lost[names[m.table]]),
                    "MISMATCH" if names[m.table] in failed else "ok",
                ]
                for m in found
            ]
            verdict = "does not match" if failed else "matches"
            show_blocks(
                [
                    Grid(["table", ">outputs", ">weights", ">allowed", ">misrouted ids", "result"], rows),
                    Line(f"The plan {verdict} the unsharded model over {STEPS} steps on {group.size} ranks."),
                ]
            )
        # torchrun ends the others when one rank fails, so the report has to be out first.
        print(end="", flush=True)
        group.barrier()
        if failed:
            raise CoshardError(f"{plan}: differs from the unsharded model in {', '.join(failed[:10])}")


def _misrouted(plan: Plan, group: Group) -> dict[str, int]:
    """For each table at its true size, how many ids the worst rank's device sends to another row."""
    tables = list(plan.tables.values())
    backend = checked_backend(group, group.device, "auto", tables[:1], [OptimizerSpec()])
    mine = [
        misrouted(table, plan.layouts[table.name], backend, group.device)[0]
        if not plan.runner.is_stock
        else 0
        for table in tables
    ]
    return dict(zip(plan.tables, map(max, zip(*group.all_gather_data(mine), strict=True)), strict=True))


if __name__ == "__main__":
    job.main(verify, "verify")
