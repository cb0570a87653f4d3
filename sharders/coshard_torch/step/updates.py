"""Trains a store that has no copies."""

from collections.abc import Mapping

from coshard_torch.primitives.data import Bags, Records, Vectors
from coshard_torch.step.context import StepContext
from coshard_torch.step.freezing import without_tables
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import Store


def update_store(
    context: StepContext,
    store: Store,
    steps: Mapping[Step, frozenset[int]],
    requests: tuple[Bags, Records],
    gradients: Vectors,
    memo: object = None,
) -> None:
    """`requests` are only for the tables that take one of the `steps`."""
    for step, tables in steps.items():
        if len(steps) == 1:
            store.update(*requests, gradients, step, memo)
        else:
            own = without_tables(store.shape.tables - tables, context.routing, *requests)
            store.update(*own, gradients, step, None)
    store.mark(requests[0], context.backend)
