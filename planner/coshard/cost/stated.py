"""A sharder's own estimates as loads."""

import numpy as np

from coshard.arrays import Floats
from coshard.cost.loads import Formulas, Load
from coshard.workload.stated import StatedOption


def stated_loads(option: StatedOption, formulas: Formulas) -> Floats:
    """`[Load, shard]`.

    TorchRec gives one time for an exchange, whichever links it takes: it counts as near.
    """

    def column(name: str) -> Floats:
        values = [float(getattr(shard, name)) for shard in option.shards]
        return np.repeat(values, [shard.count for shard in option.shards])

    loads = np.zeros((len(Load), option.count))
    forward = column("forward_ms")
    backward = column("backward_ms")
    loads[Load.LOOKUP] = column("lookup_ms")
    loads[Load.UPDATE] = column("update_ms")
    loads[Load.CACHE_FILL] = column("prefetch_ms")
    if option.sharding_type == "data_parallel":
        loads[Load.ALL_REDUCE] = forward + backward
    elif formulas.gradient_loads[Load.VECTORS_NEAR] is Load.GRADIENTS_NEAR:
        loads[Load.VECTORS_NEAR] = forward
        loads[Load.GRADIENTS_NEAR] = backward
    else:
        # These formulas charge one load for both directions.
        loads[Load.VECTORS_NEAR] = np.where(backward > 0, (forward + backward) / 2, forward)
    if formulas.machine.on_cpu:
        loads[Load.WEIGHTS] = column("hbm_bytes") + column("ddr_bytes")
    else:
        loads[Load.WEIGHTS] = column("hbm_bytes")
        loads[Load.HOST] = column("ddr_bytes")
    return loads
