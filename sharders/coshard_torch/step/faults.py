"""Says what is wrong with a batch, once its header has told every rank that something is."""

from collections.abc import Sequence

import numpy as np

from coshard.arrays import edges_of
from coshard.errors import CoshardError, InputError
from coshard.schedule.records import RecordArray
from coshard.workload.table import Table
from coshard_torch.comm.group import Group
from coshard_torch.primitives.data import Batch


class IdOutOfRangeError(CoshardError, IndexError):
    """A batch has an id that its table lacks. Every rank raises it, before any row is trained."""


def malformed(batch: Batch, refusal: str, group: Group) -> InputError:
    """Every rank calls this, and gets the same error."""
    lengths = batch.lengths.cpu().numpy()
    if not refusal and (lengths < 0).any():
        refusal = f"has a negative length, {lengths.min()}; mend its lengths or offsets"
    elif not refusal and lengths.sum() != len(batch.ids):
        refusal = (
            f"has {len(batch.ids):,} ids, and lengths that add up to {lengths.sum():,}; mend one of them"
        )
    rank, message = _first(refusal, group)
    return InputError(f"on rank {rank}, the batch {message}")


def bad_id(batch: Batch, lanes: RecordArray, tables: Sequence[Table], group: Group) -> IdOutOfRangeError:
    """Every rank calls this, and gets the same error."""
    ids = batch.ids.cpu().numpy()
    offsets = edges_of(batch.lengths.cpu().numpy())
    features = [(table, name) for table in tables for name in table.feature_names]
    found = None
    for lane in lanes[lanes["buckets"] == 0][::-1]:
        own = ids[offsets[lane["first_bag"]] : offsets[lane["first_bag"] + lane["bags"]]]
        if len(bad := np.extract((own < 0) | (own >= lane["rows"]), own)):
            table, name = features[lane["feature"]]
            found = (
                f"id {bad[0]} is out of range for table {table.name!r}, which has "
                f"{table.num_embeddings:,} rows (feature {name!r}"
            )
    rank, message = _first(found, group)
    return IdOutOfRangeError(
        f"{message}, on rank {rank}); mend the data, or pass bad_ids='ignore' to sharders()"
    )


def _first(found: str | None, group: Group) -> tuple[int, str]:
    return next((rank, each) for rank, each in enumerate(group.all_gather_data(found)) if each)
