"""Two plans compared by meaning: what each rank holds, not how the file spells it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from coshard.arrays import significant
from coshard.files.document import format_json
from coshard.placement import ranges
from coshard.placement.layout import Layout, TableShape
from coshard.plan.model import Plan
from coshard.schedule.transfers import moved_bytes
from coshard.targets.stated import chosen_option
from coshard.workload.table import Table

Change = Literal["added", "removed", "rehashed", "grown", "shrunk", "moved", "kernel", "exchange", "policy"]


@dataclass(frozen=True)
class TableChange:
    name: str
    change: Change
    before: str | None
    after: str | None
    moved_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Diff:
    """`differs` covers decisions only. Times are modelled, each by its own plan's cost model."""

    old: Plan
    new: Plan
    tables: tuple[TableChange, ...]
    inputs: tuple[str, ...]
    arithmetic: tuple[str, ...]

    @property
    def differs(self) -> bool:
        old, new = (
            (p.world_size, p.machine.pod_ranks, p.exchange_dtype, p.workload.update)
            for p in (self.old, self.new)
        )
        return bool(self.tables) or old != new

    @property
    def changed_tables(self) -> list[str]:
        return [change.name for change in self.tables]

    @property
    def rehashed_tables(self) -> list[str]:
        """Those whose ids land on other rows, so that the old plan's checkpoints do not load."""
        return [change.name for change in self.tables if change.change == "rehashed"]

    @property
    def moved_bytes(self) -> int:
        return sum(change.moved_bytes for change in self.tables)

    @property
    def slowdown_percent(self) -> float:
        return 100 * (self.new.step_ms / self.old.step_ms - 1) if self.old.step_ms else 0.0

    def phases(self) -> list[tuple[str, float, float]]:
        """The ms of each phase that either plan has, before and after."""
        old = self.old.estimate.timeline.phases
        new = self.new.estimate.timeline.phases
        return [
            (name, significant(old[name]), significant(new[name])) for name in old if old[name] or new[name]
        ]

    def ranks(self) -> list[dict[str, Any]]:
        """Each rank before and after. A rank that a plan lacks is None there."""
        sides = {"old": self.old, "new": self.new}
        return [
            {"rank": rank}
            | {side: p.estimate.rank(rank) if rank < p.world_size else None for side, p in sides.items()}
            for rank in range(max(self.old.world_size, self.new.world_size))
        ]

    def to_data(self) -> dict[str, Any]:
        return {
            "differs": self.differs,
            "moved_bytes": self.moved_bytes,
            "changed_tables": self.changed_tables,
            "step_ms": {"old": self.old.step_ms, "new": self.new.step_ms},
            "phases": {name: {"old": before, "new": after} for name, before, after in self.phases()},
            "slowdown_percent": round(self.slowdown_percent, 4),
            "tables": [asdict(change) for change in self.tables],
            "inputs": list(self.inputs),
            "arithmetic": list(self.arithmetic),
            "ranks": self.ranks(),
        }


def diff_plans(old: Plan, new: Plan) -> Diff:
    """What changes, what has to move, and what it costs, in going from `old` to `new`."""
    changes = (_table_change(old, new, name) for name in {**new.tables, **old.tables})
    inputs = _input_changes(_comparable_inputs(old), _comparable_inputs(new), "")
    return Diff(old, new, tuple(filter(None, changes)), tuple(inputs), tuple(_arithmetic_changes(old, new)))


def same_place(old: Layout, new: Layout, shape: TableShape) -> bool:
    """Whether every rank holds the same values, in the same bands and the same memory."""
    if old.regions == new.regions:
        return True
    before = _holdings(old, shape)
    after = _holdings(new, shape)
    return before.keys() == after.keys() and all(
        ranges.count(rows) == ranges.count(after[key]) == _common(rows, after[key])
        for key, rows in before.items()
    )


def _common(first: list[range], second: list[range]) -> int:
    return sum(len(positions) for positions, _ in ranges.overlaps(first, second))


def _holdings(layout: Layout, shape: TableShape) -> dict[object, list[range]]:
    held: dict[object, list[range]] = {}
    for strip in sorted(layout.strips(shape), key=lambda strip: strip.rows.start):
        for tile in strip.tiles():
            for holder in tile.holders:
                held.setdefault((holder, tile.columns, strip.host_cache), []).extend(tile.rows)
    return held


def _table_change(old: Plan, new: Plan, name: str) -> TableChange | None:
    change: Change
    if name not in old.tables or name not in new.tables:
        change = "added" if name in new.tables else "removed"
        moved = 0
    else:
        before = old.tables[name]
        after = new.tables[name]
        was = old.layouts[name]
        now = new.layouts[name]
        moved = moved_bytes(before, was, after, now)
        if _rehashing(old, new, name):
            change = "rehashed"
        elif before.shape != after.shape:
            change = "grown" if after.shape > before.shape else "shrunk"
        elif moved or not same_place(was, now, after.shape):
            change = "moved"
        elif (_kernel(before, was), before.kernel_options) != (_kernel(after, now), after.kernel_options):
            change = "kernel"
        elif (was.exchange, was.reduction) != (now.exchange, now.reduction):
            change = "exchange"
        elif before.dynamic and after.dynamic and before.dynamic.policy != after.dynamic.policy:
            change = "policy"
        else:
            return None
    return TableChange(name, change, _summary(old, name), _summary(new, name), moved)


def _rehashing(old: Plan, new: Plan, name: str) -> str | None:
    is_dynamic = new.tables[name].dynamic is not None
    if is_dynamic != (old.tables[name].dynamic is not None):
        return "it was fixed, and is now dynamic" if is_dynamic else "it was dynamic, and is now fixed"
    before = old.workload.row_rules.get(name)
    after = new.workload.row_rules.get(name)
    return before.change_to(after) if before and after else None


def _kernel(table: Table, layout: Layout) -> str | None:
    return chosen_option(table, layout).compute_kernel if table.options else None


def _summary(plan: Plan, name: str) -> str | None:
    if (table := plan.tables.get(name)) is None:
        return None
    return f"{table.num_embeddings:,} × {table.embedding_dim}, {plan.describe(name)}"


def _comparable_inputs(plan: Plan) -> dict[str, Any]:
    workload = plan.workload.model_dump(mode="json")
    tables = {table.pop("name"): table for table in workload.pop("tables")}
    return {
        "target": plan.target,
        "mix_types": plan.mix_types,
        "topology": plan.machine.model_dump(mode="json"),
        "workload": workload,
        "tables": tables,
    }


def _input_changes(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key in new and old[key] != new[key]):
            yield from _input_changes(old[key], new[key], f"{place}.{key}".removeprefix("."))
    else:
        yield f"{place}: {_brief(old)} -> {_brief(new)}"


def _brief(value: Any) -> str:
    text = format_json(value[0] if isinstance(value, list) and len(value) == 1 else value, depth=0)
    return text if len(text) <= 60 else text[:57] + "..."


def _option(value: object) -> str:
    return "the default" if value is None else str(value).lower()


def _arithmetic_changes(old: Plan, new: Plan) -> Iterator[str]:
    if old.exchange_dtype != new.exchange_dtype:
        yield f"vectors are exchanged as {new.exchange_dtype}, not {old.exchange_dtype}"
    if old.workload.update != new.workload.update:
        yield f"the tables' update is {new.workload.update}, not {old.workload.update}"
    if old.workload.micro_batches != new.workload.micro_batches:
        yield f"a step's micro-batches are {new.workload.micro_batches}, not {old.workload.micro_batches}"
    before, after = (plan.workload.local_batch_size(plan.world_size) * plan.world_size for plan in (old, new))
    if before != after:
        yield f"the global batch is {after:,} samples, not {before:,}"
    if differs_in_use := old.workload.inference != new.workload.inference:
        yield "the tables are " + ("served, not trained" if new.workload.inference else "trained, not served")
    for name in (name for name in new.tables if name in old.tables):
        was = old.tables[name]
        now = new.tables[name]
        if how := _rehashing(old, new, name):
            yield f"{name}: ids land on other rows, so what was trained is lost ({how})"
        if was.dynamic and now.dynamic:
            for field, had_value in asdict(was.dynamic.policy).items():
                if had_value != (value := getattr(now.dynamic, field)):
                    yield f"{name}: {field} is {_option(value)}, not {_option(had_value)}"
        for field in ("output_dtype", "stochastic_rounding", "cache_precision"):
            had_option, has_option = (getattr(table.kernel_options, field) for table in (was, now))
            if had_option != has_option:
                yield f"{name}: {field} is {_option(has_option)}, not {_option(had_option)}"
        for field in ("optimizer", "data_type", "pooling")[differs_in_use:]:
            if getattr(was, field) != getattr(now, field):
                yield f"{name}: {field} is {getattr(now, field)}, not {getattr(was, field)}"
        is_by_row = was.optimizer_traits.needs_whole_rows and now.optimizer_traits.needs_whole_rows
        if is_by_row and old.layouts[name] != new.layouts[name]:
            had, has = ({s.columns for s in p.layouts[name].strips(p.tables[name].shape)} for p in (old, new))
            if had != has:
                yield (
                    f"{name}: {now.optimizer} treats each band of columns as a row of its own, "
                    f"and the bands change ({len(had)} before, {len(has)} after)"
                )
