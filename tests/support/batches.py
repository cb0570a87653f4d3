"""Makes small tables take the paths of large ones."""

from coshard.schedule.transfers import slabs
from coshard_torch.tables import table_store


def use_small_batches(size):
    """For the rest of the process, so it is for ranks. Every reshard then goes through a file, too."""
    slabs.__defaults__ = (size,)
    table_store.BATCH_BYTES = 0
