"""TorchRec's `ShardingOption`s, for the tables that Coshard does not model or that an enumerator lists."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from math import ceil, prod
from typing import Any

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.planner import planners
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection

from coshard.errors import InputError
from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.plan.model import Plan
from coshard.targets import TORCHREC
from coshard.targets.serving import NO_BANDS_OF_SEQUENCES, NO_SPLIT_MEANS
from coshard.targets.stated import recipe_of, shard_ranks
from coshard.topology.machine import Machine
from coshard.workload.stated import StatedOption
from coshard.workload.table import Table
from coshard_torch.adapter.tables import table_of
from coshard_torch.planning.collections import Collection, TableKey, optimizer_of
from coshard_torch.planning.constraints import (
    COLUMN_SPLITS,
    PLAIN_KERNELS,
    Offer,
    asked_for,
    has_plain_sharder,
)
from coshard_torch.planning.kernel_options import kernel_options_of
from coshard_torch.planning.machines import placement_of, stock_topology
from coshard_torch.planning.offers import offer_of, with_whole_rows
from coshard_torch.upstream.torchrec import (
    BaseQuantEmbeddingSharder,
    Enumerator,
    constraints_of,
    unasked_storage,
)

_MODELLED = (
    EmbeddingBagCollection,
    EmbeddingCollection,
    FeatureProcessedEmbeddingBagCollection,
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)
_KNOWN_KERNELS = {kernel.value for kernel in EmbeddingComputeKernel}
_DATA_TYPES = {"FP32": "fp32", "FP16": "fp16", "INT8": "int8", "INT4": "int4"}


class Enumeration:
    """`tables` describes each such table, and `options` has TorchRec's objects in the order of its own.

    Coshard models every table of its own sharders, and takes an enumerator's options for them as `offers`.
    """

    def __init__(
        self,
        model: nn.Module,
        sharders: Sequence[Any],
        collections: Sequence[Collection],
        machine: Machine,
        batch_size: int,
        constraints: Mapping[str, Any],
        enumerator: Any = None,
    ) -> None:
        self._machine = machine
        self._batch_size = batch_size
        self._constraints = constraints
        self.tables: dict[TableKey, Table] = {}
        self.options: dict[TableKey, list[Any]] = {}
        self.offers: dict[TableKey, Offer] = {}
        # By collection, the tables that TorchRec's plain sharders run.
        self._plain: dict[str, list[Table]] = defaultdict(list)
        if enumerator is None:
            listed = self._by_default(model, collections)
        else:
            listed = enumerator.enumerate(module=model, sharders=list(sharders))
        by_table = defaultdict(list)
        for option in listed:
            by_table[option.path, option.name].append(option)
        given = dict(constraints) | constraints_of(enumerator)
        for collection in collections:
            for name in collection.weights:
                options = by_table.get((collection.path, name))
                if options and collection.is_ours:
                    self.offers[collection.path, name] = offer_of(options, given.get(name))
                elif options:
                    self._add(collection, name, options)

    def keep(self, key: TableKey, numbers: Sequence[int]) -> None:
        """Leaves the table only these of its options."""
        table = self.tables[key]
        self.tables[key] = table.model_copy(update={"options": tuple(table.options[n] for n in numbers)})
        self.options[key] = [self.options[key][n] for n in numbers]

    def drop_single_bands(self, key: TableKey) -> None:
        """TorchRec lists a narrow table as one band of columns too, which is its table-wise option again."""
        options = self.tables[key].options
        whole = [(each.compute_kernel, each.shards) for each in options if each.sharding_type == "table_wise"]
        self.keep(
            key,
            [
                number
                for number, each in enumerate(options)
                if each.sharding_type not in COLUMN_SPLITS or (each.compute_kernel, each.shards) not in whole
            ],
        )

    def prefer_whole_rows(self, keys: Iterable[TableKey]) -> None:
        """Leaves out these tables' column splits. If a table has nothing else, they were asked for."""
        for key in keys:
            options = self.tables[key].options if key in self.tables else ()
            if whole := [number for number, option in enumerate(options) if option.bands == 1]:
                self.keep(key, whole)
            if key in self.offers:
                self.offers[key] = with_whole_rows(self.offers[key])

    def check(self, plan: Plan, names: Mapping[TableKey, str]) -> None:
        """Refuses what stock sharders would get wrong. Such an option is there only if no other is."""
        for path, tables in self._plain.items():
            TORCHREC.check_results([(table, plan.layouts[names[path, table.name]]) for table in tables])

    def count_disks(self, disk_bytes: float) -> None:
        """The search packs no disks. So a shard is charged the share of host memory that it takes of a disk,
        if that is more than it takes of the memory, and then neither can overflow."""
        scale = min(self._machine.ddr_cap) / max(disk_bytes, 1)
        for key, options in self.options.items():
            stated = tuple(_stated(option, scale) for option in options)
            self.tables[key] = self.tables[key].model_copy(update={"options": stated})

    def chosen(self, plan: Plan, names: Mapping[TableKey, str]) -> list[Any]:
        """TorchRec's option for each table, with the plan's ranks filled in."""
        found = []
        for key, options in self.options.items():
            table = plan.tables[names[key]]
            layout = plan.layouts[names[key]]
            found.append(option := copy.copy(options[layout.option or 0]))
            option.shards = [copy.copy(shard) for shard in option.shards]
            for shard, rank in zip(option.shards, shard_ranks(table, layout).tolist(), strict=True):
                shard.rank = rank
        return found

    def entries(self, chosen: list[Any]) -> dict[TableKey, Any]:
        """TorchRec makes the `ParameterSharding`s, since stacks replace that function to add their own
        fields.
        """
        plan = planners.to_sharding_plan(chosen, stock_topology(self._machine)).plan
        found = {(path, name): entry for path, module in plan.items() for name, entry in module.items()}
        if self._machine.compute_device not in ("cpu", "cuda"):
            for entry in found.values():
                for shard in entry.sharding_spec.shards if entry.sharding_spec else ():
                    shard.placement = type(shard.placement)(
                        placement_of(shard.placement.rank(), self._machine)
                    )
        return found

    def _by_default(self, model: nn.Module, collections: Sequence[Collection]) -> list[Any]:
        machine = self._machine
        found = []
        wanted = {
            (collection.path, name): collection.sharder
            for collection in collections
            for name in collection.weights
            if not _is_modelled(collection, name, self._constraints.get(name))
        }
        for sharder in {id(each): each for each in wanted.values()}.values():
            # On a CPU, TorchRec offers no row splits. It runs them, and managed collision has nothing else.
            asked = {
                each for wanted in self._constraints.values() for each in asked_for(wanted, "sharding_types")
            }
            on_cpu = set(sharder.sharding_types("cpu"))
            like = "cpu" if machine.on_cpu and on_cpu and asked <= on_cpu else "cuda"
            enumerator = Enumerator(stock_topology(machine, like), self._batch_size, dict(self._constraints))
            try:
                options = enumerator.enumerate(model, [sharder])
            except (RuntimeError, ValueError) as error:
                raise InputError(
                    f"TorchRec has no way to shard a table with {type(sharder).__name__}: {error}"
                ) from error
            for option in options:
                if wanted.get((option.path, option.name)) is sharder:
                    _add_storage(option, unasked_storage(sharder, option.tensor, like, option.compute_kernel))
                    found.append(option)
        return found

    def _add(self, collection: Collection, name: str, options: list[Any]) -> None:
        # TorchRec lists them in the order of a set, which differs from one process to the next.
        options = sorted(options, key=lambda each: (each.sharding_type, each.compute_kernel))
        key = (collection.path, name)
        first = options[0]
        config = collection.configs.get(name, (None,))[0]
        if len(first.tensor.shape) != 2:
            raise InputError(
                f"table {name!r} has the shape {tuple(first.tensor.shape)}; only matrices are planned"
            )
        data = {
            "name": name,
            "num_embeddings": first.tensor.shape[0],
            "embedding_dim": first.tensor.shape[1],
            "data_type": _DATA_TYPES.get(config.data_type.name if config else "", "fp32"),
            "pooling": "sum" if first.is_pooled else "sequence",
            "optimizer": optimizer_of(collection, name),
            "options": [_stated(option) for option in options],
            "kernel_options": kernel_options_of(first),
            "tower": None
            if first.dependency is None or self._machine.pods == 1
            else first.dependency or "tower",
        }
        self.tables[key] = validate(Table, Document(f"table {name!r}", data))
        self.options[key] = options
        if _is_plain(collection, name):
            self._plain[collection.path].append(table_of(*collection.configs[name]))
        sound = [
            n for n, each in enumerate(self.tables[key].options) if self._is_sound(collection, name, each)
        ]
        if sound:
            self.keep(key, sound)
        if config and isinstance(collection.sharder, BaseQuantEmbeddingSharder):
            table = self.tables[key]
            faults = [self._serving_fault(table, config, each) for each in table.options]
            if all(faults):
                raise InputError(f"table {name!r}: {faults[0]}; allow another sharding type")
            self.keep(key, [number for number, fault in enumerate(faults) if not fault])

    def _serving_fault(self, table: Table, config: Any, option: StatedOption) -> str | None:
        if option.sharding_type == "column_wise" and table.embedding_dim != config.embedding_dim:
            return "its rows hold their own scales, which a split by columns would take for values"
        if option.sharding_type == "column_wise" and self._machine.on_cpu and not table.pooled:
            return NO_BANDS_OF_SEQUENCES
        is_mean = getattr(config, "pooling", None) == PoolingType.MEAN
        return NO_SPLIT_MEANS if is_mean and option.count > option.bands else None

    def _is_sound(self, collection: Collection, name: str, option: StatedOption) -> bool:
        """An unsound option is kept only if there is no other. It then fails, or `check` refuses it."""
        machine = self._machine
        if "uvm" in option.compute_kernel and (machine.on_cpu or not machine.host_memory):
            return False
        if option.compute_kernel not in PLAIN_KERNELS or not _is_plain(collection, name):
            return True
        table = table_of(*collection.configs[name], optimizer=optimizer_of(collection, name))
        recipe = recipe_of(table, option)
        is_split_mean = table.pooling == "mean" and recipe.parts > 1
        return not (TORCHREC.refusal(table, recipe, machine) or recipe.row_counts or is_split_mean)


def _is_plain(collection: Collection, name: str) -> bool:
    return has_plain_sharder(collection.sharder) and _is_modelled(collection, name, None)


def _is_modelled(collection: Collection, name: str, wanted: Any) -> bool:
    """Whether the table is an ordinary one, in one of fbgemm's ordinary kernels."""
    sharder = collection.sharder
    config = collection.configs.get(name, (None,))[0]
    if collection.is_ours:
        return True
    if not isinstance(collection.module, _MODELLED) or config is None:
        return False
    offered = {k for each in sharder.sharding_types("cuda") for k in sharder.compute_kernels(each, "cuda")}
    return (
        config.data_type.name in ("FP32", "FP16")
        and not any(getattr(each, "use_virtual_table", False) for each in (config, wanted))
        and getattr(wanted, "key_value_params", None) is None
        and set(asked_for(wanted, "compute_kernels")) <= PLAIN_KERNELS
        and offered <= _KNOWN_KERNELS
        and bool(offered & PLAIN_KERNELS)
        and type(sharder).storage_usage.__module__.startswith("torchrec.")
    )


def _add_storage(option: Any, by_tier: Mapping[str, int]) -> None:
    """Each shard takes its share of the table's bytes."""
    for shard in option.shards:
        for tier, size in by_tier.items():
            share = ceil(size * prod(shard.size) / option.tensor.numel())
            setattr(shard.storage, tier, getattr(shard.storage, tier) + share)


def _stated(option: Any, ddr_per_disk_byte: float = 0.0) -> StatedOption:
    def described(shard: Any) -> dict[str, Any]:
        perf = shard.perf
        storage = shard.storage
        if perf is None or storage is None:
            raise InputError(
                f"table {option.name!r}: the enumerator left a shard without its perf or its storage"
            )
        return {
            "rows": shard.size[0],
            "columns": shard.size[1],
            "lookup_ms": perf.fwd_compute,
            "forward_ms": perf.fwd_comms,
            "backward_ms": perf.bwd_comms,
            "update_ms": perf.bwd_compute,
            "prefetch_ms": perf.prefetch_compute,
            "hbm_bytes": ceil(storage.hbm),
            "ddr_bytes": ceil(max(storage.ddr, getattr(storage, "ssd", 0) * ddr_per_disk_byte)),
        }

    data = {
        "sharding_type": option.sharding_type,
        "compute_kernel": option.compute_kernel,
        "partition_by": option.partition_by,
        "bands": len({shard.offset[1] for shard in option.shards}),
        "cache_load_factor": getattr(option.cache_params, "load_factor", None),
        "shards": [each | {"count": len(list(run))} for each, run in groupby(map(described, option.shards))],
    }
    return validate(StatedOption, Document(f"an option of table {option.name!r}", data))
