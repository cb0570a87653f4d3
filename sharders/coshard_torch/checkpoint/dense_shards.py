"""A script's optimizer state for a table that stock sharders have sharded on the dense kernel.

Its parameter has only this rank's shards, one under the other, and so has each tensor of its state.
"""

from __future__ import annotations

from torch import Tensor

from coshard.errors import InputError
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.upstream.torch import Shard, ShardedTensor, make_sharded_tensor, process_group_of_tensor


def as_shards(value: Tensor, name: str, state: ParameterState) -> Tensor:
    """Views of the value, at the places of the table's shards."""
    table = state.dense_shards
    parameter = state.parameter
    if not isinstance(table, ShardedTensor) or value.shape != parameter.shape:
        raise InputError(
            f"table {state.table!r} is sharded on the dense kernel, and it is not known how its optimizer's "
            f'{name} is sharded; give it compute_kernel="fused", or make it data-parallel'
        )
    row_bytes = parameter.shape[1] * parameter.itemsize
    local = []
    for shard in table.local_shards():
        first = (shard.tensor.data_ptr() - parameter.data_ptr()) // row_bytes
        local.append(Shard(value.detach()[first : first + len(shard.tensor)], shard.metadata))
    metadata = table.metadata()
    return make_sharded_tensor(
        local, metadata.shards_metadata, metadata.size, value.dtype, process_group_of_tensor(table)
    )
