"""Moves a training model to another plan, with its optimizer state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from coshard.errors import InputError
from coshard.files.text import StrPath
from coshard.plan.model import Plan
from coshard_torch.comm.agreement import together
from coshard_torch.planning.conversion import as_plan, collection_plan, planned_name
from coshard_torch.resharding.sharded_tensors import bands_of, warn_of_new_bands
from coshard_torch.resharding.stored import CHUNK_BYTES, copy
from coshard_torch.sharding.blueprint import Blueprint
from coshard_torch.sharding.modules import ShardedCollection
from coshard_torch.sharding.state import TableStates


def reshard(model: Any, plan: Plan | StrPath, *, chunk_bytes: int = CHUNK_BYTES) -> None:
    """Reshards a `DistributedModelParallel` in place, on every rank together.

    Only what a rank lacks is sent, in chunks. While a collection moves, a rank holds both its old and
    its new part of it. Collections under stock sharders stay as they are. Optimizers stay valid, and so do
    prefetched batches and outputs whose backward pass is still to come.
    """
    ours = {
        path: m
        for path, m in getattr(model, "module", model).named_modules()
        if isinstance(m, ShardedCollection)
    }
    if not ours:
        raise InputError(
            "only Coshard's sharders reshard a live model; save a checkpoint and load it instead"
        )
    group = next(iter(ours.values())).states.engine.group

    def blueprints() -> dict[str, Blueprint]:
        loaded = as_plan(plan)
        return {path: _blueprint(loaded, path, module).checked(group.size) for path, module in ours.items()}

    agreed = together(group, blueprints, lambda found: "-".join(each.digest() for each in found.values()))
    for path, blueprint in agreed.items():
        old = ours[path].states
        old.settle()
        new = TableStates(blueprint.build(group, old.engine.device), old.device_mesh)
        for number, table in enumerate(blueprint.tables):
            old.flush(number)
            new.set_step(number, old.step(number))
            if old.stored[number][-1].per_row:
                warn_of_new_bands(table.name, *(_bands(states, number) for states in (old, new)))
        pairs = (
            pair
            for had, has in zip(old.stored, new.stored, strict=True)
            for pair in zip(had, has, strict=True)
        )
        copy(group, pairs, chunk_bytes)
        new.note_writes()
        ours[path].move_to(new, blueprint.plan)
        model.plan.plan[path] = blueprint.plan


def _blueprint(plan: Plan, path: str, module: ShardedCollection) -> Blueprint:
    engine = module.states.engine
    tables = collection_plan(
        plan, {table.name: planned_name(plan, path, table.name) for table in engine.tables}
    )
    return Blueprint(
        engine.tables,
        engine.optimizers,
        tables,
        replace(engine.settings, exchange_dtype=plan.exchange_dtype),
        module.output_dtype,
    )


def _bands(states: TableStates, table: int) -> list[range]:
    return bands_of(states.weights(table).blocks, states.engine.tables[table].embedding_dim)
