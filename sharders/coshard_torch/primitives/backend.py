"""The one interface behind which back ends plug in."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from coshard.arrays import Ints
from coshard_torch.primitives import assembly, first_values, id_map, packing, routing, tables
from coshard_torch.primitives.data import (
    Bags,
    Batch,
    FirstValues,
    IdMap,
    Lanes,
    Records,
    Resolved,
    Routed,
    Storage,
    UpdateRule,
    Vectors,
)


@dataclass(frozen=True)
class Backend:
    """A back end names the primitives that it has, and gets the references for the others."""

    name: str
    route: Callable[[Batch, Lanes, Tensor], Routed] = routing.route
    pack: Callable[[Routed, Records, Tensor], None] = packing.pack
    unpack: Callable[[Tensor, Records, Ints, bool], Bags] = packing.unpack
    resolve: Callable[[IdMap, Records, Tensor, Tensor], Resolved] = id_map.resolve
    renew: Callable[[Storage, FirstValues, Records, Tensor, Resolved], None] = first_values.renew
    look_up: Callable[[Storage, Bags, Records, Vectors], None] = tables.look_up
    assemble: assembly.MovesPieces = assembly.assemble
    scatter: assembly.MovesPieces = assembly.scatter
    update: Callable[[Storage, Bags, Records, Vectors, UpdateRule], None] = tables.update
    sum_gradients: Callable[[Storage, Bags, Records, Vectors, Tensor], None] = tables.sum_gradients
    apply: Callable[[Storage, Tensor, Tensor, UpdateRule], None] = tables.apply
    mark: Callable[[Tensor, Tensor], None] = tables.mark


REFERENCE = Backend("torch")
