"""Runs one step on one device with no job, and records each call of a primitive, to check or time it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.placement.layout import Layout, Strip, TableShape
from coshard.schedule.header import Tally
from coshard.schedule.id_map import HALVING_STEPS
from coshard.schedule.stores import StoreShape
from coshard.workload.table import Table
from coshard_torch.comm.alone import Alone
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.primitives.data import Bags, Batch, IdMap, Vectors
from coshard_torch.primitives.tables import matrix_of
from coshard_torch.step.context import BatchShape, Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.step.vectors import Training
from coshard_torch.tables.flat import FlatStore
from coshard_torch.tables.optimizer import OptimizerSpec, Step
from coshard_torch.transport.transport import Transport

PRIMITIVES = [field.name for field in fields(Backend) if field.name != "name"]
_CPU = torch.device("cpu")
# Sums in another order differ in their last bits, and that can tip an fp16 value to its neighbour.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3}
# The counts are halved between a dynamic trial's two steps.
_CLOCK = (HALVING_STEPS - 2, HALVING_STEPS - 30)


class OnOneRank(Layout):
    """The same cuts, with every tile on rank 0, so that a single device meets all that a layout can ask."""

    def strips(self, shape: TableShape) -> list[Strip]:
        return [
            replace(s, holders=np.zeros((len(s.holders), 1), np.int64), host_cache=None)
            for s in super().strips(shape)
        ]


@dataclass(frozen=True)
class Case:
    """One collection of tables, and a batch on the CPU."""

    tables: Sequence[Table]
    layouts: Sequence[Layout]
    optimizer: OptimizerSpec
    batch: Batch
    shape: BatchShape
    drops_bad_ids: bool = False


class Call(NamedTuple):
    """`results` are copies, on the CPU, of what the call made. `repeat` makes the same call again."""

    name: str
    arguments: tuple[Any, ...]
    results: list[Tensor]
    repeat: Callable[[], object]


def run_trial(case: Case, backend: Backend, device: torch.device, keeps_results: bool = True) -> list[Call]:
    """The weights and the gradient are random, and the same in every trial of a case."""
    calls: list[Call] = []

    def recorded(name: str) -> Callable[..., Any]:
        def repeat(*arguments: Any) -> Any:
            if name == "route":
                arguments[-1].zero_()
            return getattr(backend, name)(*arguments)

        def call(*arguments: Any) -> Any:
            if name == "route":
                # An earlier one found no room for the batch.
                calls.clear()
            if name == "scatter" and len(arguments) > 3:
                # A new arena holds anything, and the part for relays is written only later.
                arguments[0].fill_(7)
            returned = repeat(*arguments)
            made = (
                [t.to(_CPU, copy=True) for t in _made_by(name, arguments, returned)] if keeps_results else []
            )
            calls.append(Call(name, arguments, made, lambda: repeat(*arguments)))
            return returned

        return call

    layouts = [OnOneRank(layout.regions, layout.exchange, layout.reduction) for layout in case.layouts]
    settings = Settings("torch", "ignore" if case.drops_bad_ids else "raise")
    recording = Backend(backend.name, **{name: recorded(name) for name in PRIMITIVES})
    optimizers = [case.optimizer] * len(case.tables)
    setup = Setup(layouts, local_world_size=1, settings=settings, backend=recording)
    engine = Engine(case.tables, optimizers, setup, Transport(Alone(device), device))
    stores = [store for store in engine.table_store.stores if isinstance(store, FlatStore)]
    generator = torch.Generator().manual_seed(0)

    def filled(values: Tensor) -> Tensor:
        # Times do not depend on the values, and a CPU would take long to draw them for a large case.
        if not keeps_results:
            return values.fill_(0.01)
        return values.copy_(
            torch.rand(len(values), dtype=torch.float32, generator=generator, device=_CPU) - 0.5
        )

    for store in stores:
        filled(store.storage.weights)
        store.start_marks(device)
        if store.id_maps:
            _crowd(store.id_maps.id_map, store.shape)
    engine.table_store.progress.clocks[:] = _CLOCK
    batch = Batch(*(None if each is None else each.to(device) for each in case.batch))  # type: ignore[arg-type]
    received = engine.send_counts(batch, case.shape).wait_for_counts().wait_for_ids()
    if engine.table_store.dynamic:
        engine.table_store.resolve(_half_of(received.bags), inserting=frozenset(engine.table_store.dynamic))
        engine.table_store.count_step(frozenset())
    exchange = engine.look_up(received, Training(gradient_scale=0.5))
    exchange.start_backward(filled(torch.empty_like(exchange.finish_forward().view(-1))))
    exchange.finish_backward()
    # One rank has no replicas, so their two primitives are given the same gradients by hand.
    gradients: Vectors = next(call for call in calls if call.name == "update").arguments[3]
    bags = engine.table_store.resolve(received.bags, inserting=None)
    for store in stores:
        sums = gradients.arena.new_zeros(store.shape.values)
        reads = (torch.arange(store.shape.rows * case.optimizer.needs_rows_read) % 3).float().to(device)
        store.sum_gradients(
            bags, received.asked.shaped.vector_layout(received.counts).replies, gradients, sums
        )
        store.apply(sums, reads, Step(case.optimizer.lr, number=2, scale=0.5))
    return calls


def _half_of(bags: Bags) -> Bags:
    """Each reply's first half, twice. After a step on these, the next finds some ids and misses others."""
    counts = np.diff(bags.id_edges)
    starts = np.repeat(bags.id_edges[:-1], counts)
    positions = starts + (np.arange(len(starts)) - starts) % np.repeat(-(-counts // 2), counts)
    return bags._replace(rows=bags.rows[torch.from_numpy(positions).to(bags.rows.device)])


def _crowd(id_map: IdMap, shape: StoreShape) -> None:
    """Most rows get ids that no batch has, with many equal stamps and counts. The others are not held."""
    random: dict[str, Any] = {
        "size": (len(id_map.ids),),
        "generator": torch.Generator().manual_seed(0),
        "device": _CPU,
    }
    id_map.ids.copy_(torch.randint(-(2**62), 2**62, **random))
    id_map.stamps.copy_(torch.randint(_CLOCK[1], _CLOCK[0] + 1, **random))
    id_map.counts.copy_(torch.randint(1, 9, **random))
    for stop in (shape.tiles["first_row"] + shape.tiles["rows"]).tolist():
        for each in id_map:
            each[stop - shape.key.spare_rows : stop] = 0


def first_line(error: Exception) -> str:
    """Of the innermost cause, which is where a compiler says what it could not do."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    return f"{type(cause).__name__}: {(str(cause).strip().splitlines() or [''])[0][:300]}"


def first_difference(case: Case, backend: Backend, device: torch.device) -> str | None:
    """The first primitive whose results on the device are not those of the reference on the CPU, and how."""
    for found, expected in zip(
        run_trial(case, backend, device), run_trial(case, REFERENCE, _CPU), strict=True
    ):
        for mine, right in zip(found.results, expected.results, strict=True):
            if mine.shape != right.shape:
                return (
                    f"{found.name} made {mine.numel():,} values, where the reference made {right.numel():,}"
                )
            if allowed := _TOLERANCES.get(right.dtype):
                wrong = ~torch.isclose(mine.float(), right.float(), rtol=allowed, atol=allowed)
            else:
                wrong = mine != right
            if wrong.any():
                share = f"{int(wrong.sum()):,} of {wrong.numel():,}"
                return f"{found.name} differs from the reference in {share} values"
    return None


def _made_by(name: str, arguments: tuple[Any, ...], returned: Any) -> Iterator[Tensor]:
    """Only what a primitive defines. Where sorted ids lie is its own affair, and shows in what is packed."""
    if name == "route":
        _, lanes, words = arguments
        tally = Tally.of(words.cpu().numpy(), len(lanes.lanes), len(lanes.parts))
        counts = [
            tally.summary.tolist(),
            tally.lanes.tolist(),
            tally.parts[["ids", "lengths", "vectors"]].tolist(),
        ]
        yield from (returned.offsets, *map(torch.tensor, counts))
    elif name == "unpack":
        yield from (each for each in returned if isinstance(each, Tensor))
    elif name == "resolve":
        yield from (*arguments[0], *returned, arguments[-1])
    elif name == "renew":
        storage, _, _, _, resolved = arguments
        rows = resolved.rows.cpu()[resolved.is_new.cpu()]
        for stack in storage.shape.stacks:
            own = rows[(rows >= stack.rows.start) & (rows < stack.rows.stop)] - stack.rows.start
            for flat in (each for each in storage if isinstance(each, Tensor) and len(each)):
                yield matrix_of(flat.cpu(), stack, per_row=len(flat) < len(storage.weights))[own]
    elif name in ("update", "apply"):
        yield from (each for each in arguments[0] if isinstance(each, Tensor))
    elif name == "look_up":
        storage, _, replies, vectors = arguments
        for reply in replies.host[storage.shape.replies.start : storage.shape.replies.stop]:
            buffer = vectors[reply["in_output"]]
            width = storage.shape.tiles["width"][reply["tile"]]
            yield buffer[reply["at"] :].as_strided((reply["vectors"], width), (reply["stride"], 1))
    elif name in ("assemble", "scatter") and len(arguments) > 3:
        yield arguments[name == "assemble"]
    elif name == "mark":
        yield arguments[0]
    elif name in ("pack", "sum_gradients"):
        yield arguments[-1]
