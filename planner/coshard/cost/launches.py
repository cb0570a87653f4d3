"""What a step of Coshard's sharders launches on an accelerator, whatever the size of its batch.

tests/sharders/test_priced_work.py counts the launches of real steps against these.
"""

from collections.abc import Hashable, Iterator

from coshard.cost.overheads import Overhead
from coshard.cost.shards import Band
from coshard.schedule.stores import kind_of_copies, width_group
from coshard.topology.machine import Machine
from coshard.workload.codecs import PLAIN, Formats
from coshard.workload.table import Table

# An NPU sorts a key of over 31 bits by its digits, which takes this many more launches than one sort.
_FOR_TWO_DIGITS = 5
_FOR_THREE_DIGITS = 8


def overheads_of(table: Table, band: Band, collection: Hashable, machine: Machine) -> Iterator[Overhead]:
    yield from _of_the_reader(table, band, collection, machine)
    yield from _of_the_holder(table, band, collection, machine)
    if not table.inference and band.copies > 1:
        yield from _of_copies(band, collection, machine)


def conversions_of(table: Table, collection: Hashable, formats: Formats) -> Iterator[Overhead]:
    """A cast is one launch at each end. A codec also copies what it decoded, and scales gradients twice."""
    ways = formats[:1] if table.inference else formats
    launches = sum(2 + each.is_quantised for each in ways if each != PLAIN.forward)
    launches += 2 * (formats.backward.is_quantised and not table.inference)
    if launches:
        yield Overhead("conversions", collection, launches=launches, kernels=("assembly",))


def _of_the_reader(table: Table, band: Band, owner: Hashable, machine: Machine) -> Iterator[Overhead]:
    shared = int(machine.world_size > 1)
    passes = 1 if table.inference else 2
    travels = band.copies < machine.world_size
    launches = 8 + table.weighted
    yield Overhead(
        "routing", owner, launches, waits=1, collectives=shared, headers=shared, kernels=("routing",)
    )
    if band.sorts:
        yield Overhead("sorting ids", owner, launches=5, calls=1, sorts=("routing",))
    if band.merges_repeats and table.dynamic and machine.compute_device == "npu":
        yield Overhead("sorting raw ids", owner, launches=_FOR_TWO_DIGITS, sorts=("routing",))
    if travels:
        yield Overhead("exchanges", owner, collectives=1 + passes)
    if travels or band.gathers or band.parts > 1 or table.pooling == "mean":
        yield Overhead("assembly", owner, launches=passes, kernels=("assembly",))
    if band.merges_repeats and not table.inference:
        yield Overhead("shared vectors", owner, launches=1)
    if table.pooling == "mean":
        yield Overhead("means", owner, launches=3)
    if band.relays and shared:
        yield Overhead("relays", owner, launches=passes, collectives=passes, calls=1, kernels=("assembly",))


def _of_the_holder(table: Table, band: Band, owner: Hashable, machine: Machine) -> Iterator[Overhead]:
    copies = kind_of_copies(int(band.copies), machine.world_size)
    widths = width_group(int(band.width), band.cached if band.in_host else None)
    store = (
        owner,
        table.data_type,
        table.optimizer,
        band.in_host,
        band.cached,
        copies,
        bool(table.dynamic),
        widths,
    )
    if table.dynamic:
        yield Overhead("raw ids", owner, launches=1)
        yield from _of_a_map(table, store, machine)
    if table.inference:
        yield Overhead("a store", store, launches=1, calls=1, kernels=("lookup",))
    elif copies == "one":
        yield Overhead("a store", store, launches=5, calls=1, kernels=("lookup", "update"), sorts=("update",))
    else:
        # Their gradients are added up where they fall, with no sort. Adam also notes which rows were read.
        launches = 3 + (table.optimizer_traits.timed_as == "adam")
        yield Overhead("a store of copies", store, launches, calls=1, kernels=("lookup", "update"))


def _of_a_map(table: Table, store: Hashable, machine: Machine) -> Iterator[Overhead]:
    if table.inference:
        yield Overhead("a map of ids", store, launches=3, calls=1, kernels=("lookup",))
        return
    launches = 8 + _FOR_THREE_DIGITS * (machine.compute_device == "npu")
    yield Overhead("a map of ids", store, launches, calls=1, kernels=("lookup",), sorts=("lookup",) * 2)
    if table.dynamic and table.dynamic.eviction == "lfu":
        yield Overhead("counting steps", store, launches=1)


def _of_copies(band: Band, owner: Hashable, machine: Machine) -> Iterator[Overhead]:
    yield Overhead("dense gradients", owner, launches=1, is_for_update=True)
    if band.copies == machine.world_size:
        yield Overhead("all-reduce", owner, collectives=1, is_for_update=True)
    else:
        yield Overhead(
            "sums in groups",
            owner,
            launches=4,
            collectives=2,
            calls=1,
            kernels=("update",),
            is_for_update=True,
        )
