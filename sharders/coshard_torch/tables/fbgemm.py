"""A store inside fbgemm's fused modules, one for each stack."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Bags, Records, Vectors
from coshard_torch.primitives.staging import Staging
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import Store

_OPTIMIZER_TYPES = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": EmbOptimType.ADAM,
    "partial_rowwise_adam": EmbOptimType.PARTIAL_ROWWISE_ADAM,
}
# fbgemm's own, which it wants even for a table that has no cache.
_DEFAULT_CACHE_FRACTION = 0.2


class _Memo(NamedTuple):
    """The graph of a lookup, whose backward pass is the update for as long as what it `assumed` holds."""

    edges: dict[Stack, GradientEdge | None]
    assumed: tuple[float, ...]


class FbgemmStore(Store):
    """fbgemm returns a matrix of its own, so `backend` moves the vectors to their places, and back."""

    def __init__(self, shape: StoreShape, backend: Backend, device: torch.device) -> None:
        super().__init__(shape)
        self._backend = backend
        self._cache_changes = 0
        self._modules = {stack.width: self._module(stack, device) for stack in shape.stacks}
        for stack in shape.stacks if self.optimizer.initial_accumulator else ():
            self.matrices(stack)[1].fill_(self.optimizer.initial_accumulator)

    def matrices(self, stack: Stack) -> list[Tensor]:
        module = self._modules[stack.width]
        return [
            *module.split_embedding_weights(),
            *(s for table in module.split_optimizer_states() for s in table),
        ]

    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, expected: Step | None) -> _Memo | None:
        edges = {}
        for stack in self.shape.stacks:
            staging = Staging.of(replies, stack)
            sums = self._forward(staging, bags, expected)
            edges[stack] = self._edge(sums)
            staging.place(sums.detach(), vectors, self._backend.assemble)
        return _Memo(edges, self._assumptions(expected)) if expected else None

    def update(self, bags: Bags, replies: Records, gradients: Vectors, step: Step, memo: object) -> None:
        edges = memo.edges if isinstance(memo, _Memo) and memo.assumed == self._assumptions(step) else None
        for stack in self.shape.stacks:
            staging = Staging.of(replies, stack)
            edge = self._edge(self._forward(staging, bags, step)) if edges is None else edges[stack]
            if edge:
                gradient = staging.collect(gradients, self._backend.scatter)
                torch.autograd.backward([edge], [gradient if step.scale == 1 else gradient.mul_(step.scale)])

    def release(self) -> None:
        super().release()
        self._modules.clear()

    def write_back(self) -> None:
        for module in self._modules.values():
            module.flush()

    def flush(self) -> None:
        self.write_back()
        for module in self._modules.values():
            module.reset_cache_states()
        self._cache_changes += 1

    def _assumptions(self, step: Step) -> tuple[float, ...]:
        """fbgemm's forward pass fixes the rate and Adam's count, and finds the cache slots to update.

        After another lookup or a flush, such a slot holds another row, or is never written back.
        """
        return step.lr, step.number if self.optimizer.has_momenta else 0, self._cache_changes

    @staticmethod
    def _edge(sums: Tensor) -> GradientEdge | None:
        """Holding the graph's edge and not the sums lets them be freed once they are in place."""
        return get_gradient_edge(sums) if sums.requires_grad else None

    def _forward(self, staging: Staging, bags: Bags, step: Step | None) -> Tensor:
        module = self._modules[staging.stack.width]
        rows, offsets, weights = staging.bags(bags)
        if not len(rows):
            return rows.new_zeros(len(staging.vectors), staging.stack.width, dtype=torch.float32)
        self._cache_changes += 1
        if step:
            module.set_learning_rate(step.lr)
        if step and self.optimizer.has_momenta:
            # fbgemm counts forward calls, evaluation included, and skips steps in which nothing is read.
            module.iter_cpu.fill_(step.number - 1)
            module.iter.fill_(step.number - 1)
        # Activation checkpointing must not see what fbgemm saves, since that differs from rank to rank.
        with torch.set_grad_enabled(step is not None), saved_tensors_hooks(_unchanged, _unchanged):
            sums: Tensor = module(rows, offsets, weights)
        return sums

    def _module(self, stack: Stack, device: torch.device) -> Any:
        spec = self.optimizer
        key = self.shape.key
        decay_mode = WeightDecayMode.DECOUPLE if spec.decoupled_decay else WeightDecayMode.L2
        runs_on = ComputeDevice.CPU if device.type == "cpu" else ComputeDevice.CUDA
        return SplitTableBatchedEmbeddingBagsCodegen(
            [(len(stack.rows), stack.width, _location(key.host_cache, device), runs_on)],
            device=device,
            weights_precision=SparseType(key.data_type),
            optimizer=_OPTIMIZER_TYPES[spec.name],
            learning_rate=spec.lr,
            eps=spec.eps,
            beta1=spec.betas[0],
            beta2=spec.betas[1],
            weight_decay=spec.weight_decay,
            weight_decay_mode=decay_mode if spec.weight_decay else WeightDecayMode.NONE,
            stochastic_rounding=spec.stochastic_rounding,
            cache_load_factor=key.host_cache or _DEFAULT_CACHE_FRACTION,
            # Ids were checked by the rank that sent them.
            bounds_check_mode=BoundsCheckMode.NONE,
            **dict(spec.fbgemm_options),
        )


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _location(host_cache: float | None, device: torch.device) -> EmbeddingLocation:
    if device.type == "cpu":
        return EmbeddingLocation.HOST
    if host_cache is None:
        return EmbeddingLocation.DEVICE
    return EmbeddingLocation.MANAGED_CACHING if host_cache else EmbeddingLocation.MANAGED
