"""The back end for accelerators: one source for NVIDIA, AMD and, through triton-ascend, Ascend.

No primitive here makes the host wait. Three sums use atomic additions, so their last bits can differ from
run to run: the gradients of replicas, of ids that share a vector, and of rows that are read over 32 times.
"""

from coshard_torch.kernels.triton import assembly, first_values, id_map, lookup, packing, routing, updates
from coshard_torch.primitives.backend import Backend

TRITON = Backend(
    "triton",
    route=routing.route,
    pack=packing.pack,
    unpack=packing.unpack,
    resolve=id_map.resolve,
    renew=first_values.renew,
    look_up=lookup.look_up,
    assemble=assembly.assemble,
    scatter=assembly.scatter,
    update=updates.update,
    sum_gradients=updates.sum_gradients,
    apply=updates.apply,
)
