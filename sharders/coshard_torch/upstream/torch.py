"""torch's private names."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.distributed import distributed_c10d
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor import ShardedTensor, custom_sharded_op_impl
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.shard import Shard
from torch.distributed._shard.sharding_spec.api import EnumerableShardingSpec
from torch.distributed.constants import default_pg_timeout
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "ChangingShardedTensor",
    "EnumerableShardingSpec",
    "LazyShardedTensor",
    "Shard",
    "ShardMetadata",
    "ShardedTensor",
    "apply_optimizer_in_backward",
    "children_of",
    "compiled_or_recomputed",
    "declared_optimizers",
    "graph_is_retained",
    "is_in_autograd_function",
    "is_in_backward_pass",
    "is_plain_gloo",
    "job_store",
    "make_sharded_tensor",
    "mark_as_fused",
    "mend_device_of_shards",
    "optimizers_in_backward",
    "process_group_of_tensor",
    "schedulers_in",
    "shape_and_type",
    "timeout_of",
    "tree_leaves",
    "tree_map_only",
    "without_torch_function",
    "writes_to",
]

without_torch_function = torch._C.DisableTorchFunctionSubclass


def make_sharded_tensor(
    local: list[Shard],
    shards: list[ShardMetadata],
    size: Sequence[int],
    dtype: torch.dtype,
    process_group: Any,
) -> ShardedTensor:
    """Every rank knows all the shards already, so this needs no collective."""
    metadata = ShardedTensorMetadata(shards, torch.Size(size), TensorProperties(dtype=dtype))
    return ShardedTensor._init_from_local_shards_and_global_metadata(local, metadata, process_group)


class LazyShardedTensor(ShardedTensor):
    """Its metadata is at hand, and its shards are those of `fetch()`, which is called whenever they are
    needed.
    """

    fetch: Callable[[], ShardedTensor]

    @classmethod
    def of(
        cls,
        fetch: Callable[[], ShardedTensor],
        shards: list[ShardMetadata],
        size: Sequence[int],
        dtype: torch.dtype,
        process_group: Any,
    ) -> "LazyShardedTensor":
        properties = {"dtype": dtype, "layout": torch.strided, "pin_memory": False, "requires_grad": False}
        made: LazyShardedTensor = cls.__new__(cls, EnumerableShardingSpec(shards), *size, **properties)
        made._prepare_init(process_group=process_group)  # type: ignore[no-untyped-call]
        made.fetch = fetch
        return made

    @property
    def _local_shards(self) -> list[Shard]:
        return self.fetch()._local_shards

    @_local_shards.setter
    def _local_shards(self, _: list[Shard]) -> None:
        """torch begins with an empty list."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)


class ChangingShardedTensor(ShardedTensor):
    """It stays one object while its shards move. They are described again whenever `version()` is another."""

    _described: tuple[object, ShardedTensorMetadata, EnumerableShardingSpec] | None = None
    _properties: TensorProperties

    @classmethod
    def blank(cls, size: Sequence[int], dtype: torch.dtype, process_group: Any) -> Self:
        made: Self = torch.Tensor._make_wrapper_subclass(cls, size, dtype=dtype)
        made._prepare_init(process_group=process_group)  # type: ignore[no-untyped-call]
        made._properties = TensorProperties(dtype=dtype)
        return made

    def version(self) -> object:
        raise NotImplementedError

    def describe(self) -> tuple[list[ShardMetadata], tuple[int, ...]]:
        """The shards of all ranks, and the shape that they make."""
        raise NotImplementedError

    def fetch(self) -> list[Shard]:
        raise NotImplementedError

    def _description(self) -> tuple[object, ShardedTensorMetadata, EnumerableShardingSpec]:
        if self._described is None or self._described[0] is not self.version():
            shards, size = self.describe()
            metadata = ShardedTensorMetadata(shards, torch.Size(size), self._properties)
            self._described = self.version(), metadata, EnumerableShardingSpec(shards)
        return self._described

    @property
    def _metadata(self) -> ShardedTensorMetadata:  # type: ignore[override]
        return self._description()[1]

    @property
    def _sharding_spec(self) -> EnumerableShardingSpec:  # type: ignore[override]
        return self._description()[2]

    @property
    def _local_shards(self) -> list[Shard]:  # type: ignore[override]
        return self.fetch()

    def __reduce_ex__(self, protocol: Any) -> Any:
        metadata = self._metadata
        dtype = self._properties.dtype
        plain = make_sharded_tensor(
            self.fetch(), metadata.shards_metadata, metadata.size, dtype, self._process_group
        )
        return plain.__reduce_ex__(protocol)


def shape_and_type(value: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """Asked directly, a `ShardedTensor` warns that it is deprecated, and TorchRec's keys require it."""
    if isinstance(value, ShardedTensor):
        return tuple(value.metadata().size), value.metadata().tensor_properties.dtype
    return tuple(value.shape), value.dtype


def process_group_of_tensor(value: ShardedTensor) -> Any:
    return value._process_group


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, it has a child under each of its names, and no class overrides it."""
    return {name: child for name, child in module._modules.items() if child is not None}


def compiled_or_recomputed(module: torch.nn.Module) -> torch.nn.Module | None:
    """What the module wraps, if it is from `torch.compile` or `checkpoint_wrapper`."""
    return module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))


def graph_is_retained() -> bool:
    """During a backward pass, whether it was called with `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_in_autograd_function() -> bool:
    """Its `forward` turns off both modes of differentiation, where `no_grad` turns off only one."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def writes_to(tensor: torch.Tensor) -> int:
    """Rises with each change in place, through the tensor or any view of it."""
    with without_torch_function():
        return int(tensor._version)


def job_store() -> Any:
    return distributed_c10d._get_default_store()


def is_plain_gloo(process_group: Any) -> bool:
    """Whether CPU tensors go straight to gloo, with no wrapper of the group or of its back end."""
    cpu = torch.device("cpu")
    return (
        type(process_group) is distributed_c10d.ProcessGroup
        and cpu in process_group._device_types
        and type(process_group._get_backend(cpu)) is distributed_c10d.ProcessGroupGloo
    )


def timeout_of(process_group: Any, device: torch.device) -> float:
    """In seconds. A back end that does not say is taken to have torch's default."""
    options = getattr(process_group._get_backend(device), "options", None)
    return float(getattr(options, "_timeout", default_pg_timeout).total_seconds())


def mark_as_fused(parameter: torch.Tensor, optimizer: Any) -> None:
    """So that TorchRec's `in_backward_optimizer_filter` keeps it from the dense optimizer."""
    parameter._in_backward_optimizers = [optimizer]  # type: ignore[attr-defined]


def _device_of_shards(
    types: Any, args: Any = (), kwargs: Any = None, process_group: Any = None
) -> torch.device:
    """On a rank that has no shard, torch asks CUDA for its device, whatever the job runs on."""
    sharded = args[0]
    if sharded._local_shards:
        return torch.device(sharded._local_shards[0].tensor.device)
    kind = next((each.placement.device().type for each in sharded.metadata().shards_metadata), "cpu")
    if kind in ("cpu", "meta"):
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())


def mend_device_of_shards() -> None:
    """For the whole process. `torch.distributed.checkpoint.load` reads the device of every ShardedTensor."""
    custom_sharded_op_impl(torch.Tensor.device.__get__)(_device_of_shards)


def declared_optimizers(parameter: torch.Tensor) -> list[tuple[type, dict[str, Any]]]:
    """The classes and arguments that `apply_optimizer_in_backward` was given."""
    classes = getattr(parameter, "_optimizer_classes", [])
    arguments = getattr(parameter, "_optimizer_kwargs", [])
    return list(zip(classes, arguments, strict=True))


def optimizers_in_backward(parameter: torch.Tensor) -> list[torch.optim.Optimizer]:
    return list(getattr(parameter, "_in_backward_optimizers", []))


def schedulers_in(scheduler: Any) -> Iterator[Any]:
    """The scheduler, and all that it chains or runs in sequence."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from schedulers_in(inner)
