"""Moves a training model to another plan, with its optimizer state."""

from __future__ import annotations

from dataclasses import replace

from torch import nn
from torchrec.distributed import DistributedModelParallel

from coshard.errors import InputError
from coshard.files.text import StrPath
from coshard.plan.model import Plan
from coshard.workload.log_schema import KEEP_ROWS
from coshard_torch.comm.agreement import together
from coshard_torch.planning.conversion import as_plan, collection_plan, planned_name
from coshard_torch.resharding.sharded_tensors import bands_of, warn_of_new_bands
from coshard_torch.resharding.stored import CHUNK_BYTES, copy
from coshard_torch.sharding.blueprint import Blueprint
from coshard_torch.sharding.modules import ShardedCollection
from coshard_torch.sharding.options import output_dtype
from coshard_torch.sharding.row_rules import row_rules_of, state_row_rules, stated_row_rules
from coshard_torch.sharding.state import TableStates
from coshard_torch.sharding.wrappers import walk


def reshard(model: nn.Module, plan: Plan | StrPath, *, chunk_bytes: int = CHUNK_BYTES) -> None:
    """Reshards a model in place, however it is wrapped, on every rank together.

    Only what a rank lacks is sent, in chunks. While a collection moves, a rank holds both its old and
    its new part of it. Collections under stock sharders stay as they are. Optimizers stay valid, and so do
    prefetched batches and outputs whose backward pass is still to come.
    """
    modules = list(dict.fromkeys(module for _, module in walk(model)))
    ours = [module for module in modules if isinstance(module, ShardedCollection)]
    if not ours:
        raise InputError(
            "only Coshard's sharders reshard a live model; save a checkpoint and load it instead"
        )
    group = ours[0].states.engine.group

    def blueprints() -> list[Blueprint]:
        loaded = as_plan(plan)
        return [_blueprint(loaded, module).checked(group.size) for module in ours]

    agreed = together(group, blueprints, lambda found: "-".join(each.digest() for each in found))
    for module, blueprint in zip(ours, agreed, strict=True):
        old = module.states
        old.settle()
        new = TableStates(blueprint.build(group, old.engine.device), old.device_mesh)
        for number, table in enumerate(blueprint.tables):
            old.engine.flush(number)
            if old.stored[number][-1].per_row:
                warn_of_new_bands(table.name, *(_bands(states, number) for states in (old, new)))
        pairs = (
            pair
            for had, has in zip(old.stored, new.stored, strict=True)
            for pair in zip(had, has, strict=True)
        )
        copy(group, pairs, chunk_bytes)
        state_row_rules(module, stated_row_rules(module))
        module.move_to(new, blueprint)
        for wrapper in modules:
            if isinstance(wrapper, DistributedModelParallel) and module.path in wrapper.plan.plan:
                wrapper.plan.plan[module.path] = blueprint.plan


def _blueprint(plan: Plan, module: ShardedCollection) -> Blueprint:
    running = module.blueprint
    tables = collection_plan(plan, {name: planned_name(plan, module.path, name) for name in running.plan})
    for name, rule in row_rules_of(module).items():
        if change := rule.change_to(tables[name].row_rule or rule):
            raise InputError(
                f"under this plan, table {name!r} would lose what it learned: {change}; {KEEP_ROWS}"
            )
    for table, optimizer in zip(module.states.engine.tables, running.optimizers, strict=True):
        stated = tables[table.name].fused_params
        changes_rounding = stated.get("stochastic_rounding") not in (None, optimizer.stochastic_rounding)
        if changes_rounding or ("output_dtype" in stated and output_dtype(stated) != running.output_dtype):
            raise InputError(
                f"the plan gives table {table.name!r} another output_dtype or stochastic_rounding, which "
                "cannot change while it trains; save a checkpoint, and load it under the new plan"
            )
    return replace(running, plan=tables)


def _bands(states: TableStates, table: int) -> list[range]:
    return bands_of(states.weights(table).blocks, states.engine.tables[table].embedding_dim)
