"""The back end for CPUs. Each kernel is compiled at its first use, and then kept in Numba's cache on disk."""

from coshard_torch.kernels.numba import assembly, first_values, id_map, packing, routing, tables
from coshard_torch.primitives.backend import Backend

NUMBA = Backend(
    "numba",
    route=routing.route,
    pack=packing.pack,
    unpack=packing.unpack,
    resolve=id_map.resolve,
    renew=first_values.renew,
    look_up=tables.look_up,
    assemble=assembly.assemble,
    scatter=assembly.scatter,
    update=tables.update,
    sum_gradients=tables.sum_gradients,
    apply=tables.apply,
    mark=tables.mark,
)
