"""Gradients for the ids' own weights, so that what made them, such as a feature processor, can be trained.

A weight's gradient is the dot product of its id's row and its bag's gradient. Whoever applied the weight
works that out: the holder, which sends it back in one more all-to-all, or the reader, if repeated ids were
merged. This is in plain torch on every device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from coshard_torch.primitives.assembly import add_weight_gradients
from coshard_torch.primitives.data import Bags, Vectors
from coshard_torch.primitives.indexing import Runs, dot_products, owners
from coshard_torch.primitives.staging import Staging
from coshard_torch.primitives.tables import rows_of
from coshard_torch.step.context import DeviceLayout
from coshard_torch.step.ids import ReceivedIds
from coshard_torch.tables.store import Store


def weight_gradients(
    received: ReceivedIds,
    bags: Bags,
    layout: DeviceLayout,
    stores: Sequence[Store],
    forward_arena: Tensor,
    gradients: Vectors,
) -> Tensor | None:
    """Every rank calls this before its rows are updated. None if this rank's own weights need no gradient."""
    context = received.asked.context
    requests = received.layout
    positions = received.asked.positions
    message = context.id_layouts.weights_message(requests)
    buffer = context.transport.buffer(message.stop, torch.float32)
    served = Runs(requests.received["ids"] * requests.received["weighted"], context.device)
    products = _products(received, bags, layout, stores, gradients)[
        served.positions(requests.received["first_id"])
    ]
    buffer.index_copy_(0, served.positions(message.received_at), products)
    if context.routing.collectives.lookups:
        context.transport.start(buffer, message.reversed()).wait()
    if positions is None:
        return None
    sent = requests.sent
    found = buffer.new_zeros(len(received.routed.batch.ids))
    for sorts in (0, 1):
        own = Runs(sent["ids"] * sent["weighted"] * (sent["sorts"] == sorts), context.device)
        where = own.positions(sent["first_id"])
        found.index_add_(0, positions[where] if sorts else where, buffer[own.positions(message.sent_at)])
    add_weight_gradients(forward_arena, gradients.output, layout.output, received.routed, found)
    return found


def _products(
    received: ReceivedIds, bags: Bags, layout: DeviceLayout, stores: Sequence[Store], gradients: Vectors
) -> Tensor:
    """For every id that this rank served, in order."""
    found = [gradients.arena[:0]]
    for store in stores:
        store.write_back()
        for stack in store.shape.stacks:
            staging = Staging.of(layout.replies, stack)
            matrix = store.matrices(stack)[0].detach()
            rows, offsets, _ = staging.bags(bags)
            by_vector = staging.collect(gradients, received.asked.context.backend.scatter)
            found.append(
                dot_products(
                    rows_of(matrix, rows.to(matrix.device)), rows_of(by_vector, owners(offsets, len(rows)))
                )
            )
    return torch.cat(found)
