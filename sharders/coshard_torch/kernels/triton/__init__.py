"""The back end for accelerators: one source for NVIDIA, AMD and, through triton-ascend, Ascend.

No primitive here makes the host wait. The source keeps to what triton-ascend compiles rightly:

- No `tl.where` chooses between pointers, and no int64 is divided for its remainder.
- Atomics are on 32 bits, their results go unused, and `atomic_or` is never in a loop.
- A store to neighbouring addresses has a mask of the form `position < stop`. Under any other, triton-ascend
  reads the whole block and writes it back, over what other programs wrote meanwhile.
- It also reads where a load is masked, so such addresses stay in or beside their buffer.
"""

from functools import partial

from coshard_torch.kernels.triton import assembly, first_values, id_map, lookup, packing, routing, updates
from coshard_torch.kernels.triton.launching import Launcher
from coshard_torch.primitives.backend import Backend


def triton_backend(launcher: Launcher) -> Backend:
    return Backend(
        "triton",
        route=partial(routing.route, launcher),
        pack=partial(packing.pack, launcher),
        unpack=partial(packing.unpack, launcher),
        resolve=partial(id_map.resolve, launcher),
        renew=partial(first_values.renew, launcher),
        look_up=partial(lookup.look_up, launcher),
        assemble=partial(assembly.assemble, launcher),
        scatter=partial(assembly.scatter, launcher),
        update=partial(updates.update, launcher),
        sum_gradients=partial(lookup.sum_gradients, launcher),
        apply=partial(updates.apply, launcher),
    )


TRITON = triton_backend(Launcher())
