"""TorchRec's quantised sharders, which serve a model and train nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from coshard.cost.overheads import Overhead
from coshard.cost.shards import Band
from coshard.cost.timeline import Stream
from coshard.placement.layout import Layout
from coshard.targets.recipe import Recipe
from coshard.targets.stock_form import StockSharding
from coshard.targets.torchrec import TorchRec
from coshard.topology.machine import Machine
from coshard.workload.table import Table

NO_BANDS_OF_SEQUENCES = "on a CPU, quantised sharders do not split sequences by columns"
NO_SPLIT_MEANS = "quantised sharders do not divide a mean that is split by rows"


class Serving(TorchRec):
    def refusal(self, table: Table, recipe: Recipe, machine: Machine) -> str | None:
        faults = {
            "quantised sharders have no data-parallel tables": recipe.copies > 1,
            "quantised sharders do not sum within a host": recipe.reduction == "host",
            NO_BANDS_OF_SEQUENCES: (machine.on_cpu and not table.pooled and len(recipe.widths) > 1),
            "quantised sharders need bands of equal width": len(set(recipe.widths)) > 1,
            NO_SPLIT_MEANS: (recipe.parts > 1 and table.pooling == "mean"),
            "fbgemm needs the width of an int4 table to be a multiple of 8": (
                table.data_type == "int4" and any(width % 8 for width in recipe.widths)
            ),
        }
        found = next((fault for fault, applies in faults.items() if applies), None)
        return found or super().refusal(table, recipe, machine)

    def sharding_type(
        self, table: Table, bands: int, parts: float, copies: float, is_relayed: bool, machine: Machine
    ) -> str:
        return "row_wise" if parts > 1 else "column_wise" if bands > 1 else "table_wise"

    def sharding(self, table: Table, layout: Layout, machine: Machine) -> StockSharding:
        found = super().sharding(table, layout, machine)
        return replace(found, compute_kernel=found.compute_kernel.replace("fused", "quant"))

    def check_collection(self, members: Sequence[tuple[Table, Layout]]) -> None:
        """The faults that are known are those of the training sharders."""

    def overheads(self, table: Table, band: Band, stream: Stream, machine: Machine) -> Iterator[Overhead]:
        """Read from the code: each type sends its ids, and gets its vectors."""
        owner = (stream.collection, stream.sharding_type)
        shared = int(machine.world_size > 1)
        yield Overhead(
            "a collection", stream.collection, launches=3, waits=1, kernels=("routing", "assembly")
        )
        yield Overhead("a sharding type", owner, 4 + 4 * (band.parts > 1), collectives=2 * shared, calls=1)
        yield Overhead("a kernel", (owner, band.in_host), launches=2, calls=1, kernels=("lookup",))
