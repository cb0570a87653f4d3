"""What the planner asks of a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

from coshard.cost.loads import Formulas
from coshard.cost.native import NativeFormulas
from coshard.cost.overheads import Overhead
from coshard.cost.shards import Band
from coshard.cost.timeline import Stream
from coshard.errors import InputError
from coshard.placement.layout import ExchangeName, Layout
from coshard.targets.recipe import Recipe
from coshard.topology.machine import Machine
from coshard.workload.codecs import ExchangeDtype, Formats
from coshard.workload.model import Workload
from coshard.workload.table import Table, TargetName


class Target(ABC):
    name: ClassVar[TargetName]
    # Whether the sharders are someone else's, and so know only a fixed list of layouts.
    is_stock: ClassVar[bool] = True
    has_host_memory: ClassVar[bool] = True
    # Whether the user may ask for one sharding type for all tables.
    offers_one_type: ClassVar[bool] = False
    # The key under which an export lists the tables.
    exported_as: ClassVar[str] = "tables"

    def check_inputs(self, workload: Workload, machine: Machine) -> None:
        """Raises if no layouts could make this workload run."""
        if self.is_stock and workload.exchange_dtype != "fp32":
            raise InputError(f"exchange_dtype {workload.exchange_dtype} needs --target coshard")
        if workload.update == "step":
            self._check_kept_gradients(workload)
        Formats.named(workload.exchange_dtype).check_carries(workload.tables, machine.world_size)

    def _check_kept_gradients(self, workload: Workload) -> None:
        if self.is_stock:
            raise InputError("update: step needs --target coshard")
        for table in workload.tables:
            if (table.options or table.target not in (None, self.name)) and not table.inference:
                raise InputError(
                    f"table {table.name!r} is run by stock sharders, which update it in the backward pass; "
                    "plan without update: step"
                )

    @abstractmethod
    def recipes(self, table: Table, machine: Machine, ranks: Sequence[int], fine: bool) -> Iterator[Recipe]:
        """Layouts worth trying, which `refusal` still has to pass.

        Without `fine`, the table is too small to upset the balance, so partial splits may be left out.
        """

    def exchanges(self, table: Table, recipe: Recipe) -> list[ExchangeName]:
        """Those that are worth trying among those that the table's constraints allow."""
        return ["dense"] if "dense" in (table.constraints.exchanges or ["dense"]) else []

    def refusal(self, table: Table, recipe: Recipe, machine: Machine) -> str | None:
        """Why the sharders do not run such a layout correctly.

        Candidates and finished plans both meet this.
        """
        return None

    def check_layout(self, table: Table, layout: Layout, machine: Machine) -> None:
        """Raises, with the reason, unless the sharders run this layout correctly."""
        return

    def check_collection(self, members: Sequence[tuple[Table, Layout]]) -> None:
        """Raises if the sharders would get these tables wrong together, though they run each alone."""
        return

    def formulas(self, workload: Workload, machine: Machine, exchange_dtype: ExchangeDtype) -> Formulas:
        batch_size = workload.local_batch_size(machine.world_size)
        stages = machine.compute_device == "cuda" and not self.is_stock
        return NativeFormulas(
            machine,
            batch_size,
            Formats.named(exchange_dtype),
            workload.pipeline,
            stages,
            workload.micro_batches,
            keeps_gradients=workload.update == "step",
        )

    @abstractmethod
    def streams(self, collection: Hashable) -> list[Stream]:
        """All that a collection can have."""

    @abstractmethod
    def stream(self, table: Table, bands: Sequence[Band], machine: Machine, collection: Hashable) -> Stream:
        """The one that a table with these bands is in."""

    @abstractmethod
    def overheads(self, table: Table, band: Band, stream: Stream, machine: Machine) -> Iterator[Overhead]: ...

    def conversions(self, table: Table, stream: Stream, formats: Formats) -> Iterator[Overhead]:
        """The overheads of encoding and decoding, for a table whose vectors travel."""
        return iter(())

    def exported(self, table: Table, layout: Layout, machine: Machine) -> dict[str, Any]:
        """What the sharders must be told of the table."""
        raise InputError("Coshard's sharders read the plan itself; export for torchrec or recsdk")
