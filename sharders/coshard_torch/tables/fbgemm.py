"""A store inside one of fbgemm's fused modules, which has a table for each stack."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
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

from coshard.schedule.batch_matrix import BatchMatrix, features_by_stack
from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Bags, Records, Vectors, upload
from coshard_torch.primitives.staging import Places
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

    edge: GradientEdge | None
    assumed: tuple[float, ...]


class FbgemmStore(Store):
    """fbgemm returns a matrix of its own, so `backend` moves the vectors to their places, and back."""

    def __init__(self, shape: StoreShape, backend: Backend, device: torch.device) -> None:
        super().__init__(shape)
        self._backend = backend
        self._cache_changes = 0
        self._features = features_by_stack(shape.stacks)
        self._module = self._new_module(device)
        self._first_rows = upload(np.array([stack.rows.start for stack in shape.stacks]), device)
        for stack in shape.stacks if self.optimizer.initial_accumulator else ():
            self.matrices(stack)[1].fill_(self.optimizer.initial_accumulator)

    def matrices(self, stack: Stack) -> list[Tensor]:
        table = [each.width for each in self.shape.stacks].index(stack.width)
        states = self._module.split_optimizer_states()
        return [self._module.split_embedding_weights()[table], *(states[table] if states else ())]

    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, expected: Step | None) -> _Memo | None:
        matrix, places = self._layout(replies)
        sums = self._forward(matrix, bags, expected)
        places.place(sums.detach(), vectors, self._backend.assemble)
        return _Memo(self._edge(sums), self._assumptions(expected)) if expected else None

    def update(self, bags: Bags, replies: Records, gradients: Vectors, step: Step, memo: object) -> None:
        matrix, places = self._layout(replies)
        if isinstance(memo, _Memo) and memo.assumed == self._assumptions(step):
            edge = memo.edge
        else:
            edge = self._edge(self._forward(matrix, bags, step))
        if edge:
            gradient = gradients.arena.new_empty(matrix.height, matrix.width)
            places.collect(gradient, gradients, self._backend.scatter, step.scale)
            torch.autograd.backward([edge], [gradient])

    def release(self) -> None:
        super().release()
        del self._module

    def write_back(self) -> None:
        self._module.flush()

    def flush(self) -> None:
        self.write_back()
        self._module.reset_cache_states()
        self._cache_changes += 1

    def _layout(self, replies: Records) -> tuple[BatchMatrix, Places]:
        def make() -> tuple[BatchMatrix, Places]:
            matrix = BatchMatrix.of(self.shape.stacks, self._features, replies.host)
            return matrix, Places.of(matrix.assemblies, replies.device)

        return replies.derived(self.shape, make)

    def _assumptions(self, step: Step) -> tuple[float, ...]:
        """fbgemm's forward pass fixes the rate and Adam's count, and finds the cache slots to update.

        After another lookup or a flush, such a slot holds another row, or is never written back.
        """
        return step.lr, step.number if self.optimizer.has_momenta else 0, self._cache_changes

    @staticmethod
    def _edge(sums: Tensor) -> GradientEdge | None:
        """Holding the graph's edge and not the sums lets them be freed once they are in place."""
        return get_gradient_edge(sums) if sums.requires_grad else None

    def _requests(self, matrix: BatchMatrix, bags: Bags) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rows, each counted within its stack, and the offsets and weights of the matrix's bags."""
        replies = self.shape.replies
        first = int(bags.id_edges[replies.start])
        stop = int(bags.id_edges[replies.stop])
        rows = bags.rows[first:stop]
        if len(self.shape.stacks) > 1:
            rows = rows - self._first_rows[torch.bucketize(rows, self._first_rows[1:], right=True)]
        offsets = bags.offsets[matrix.vectors[0].start : matrix.vectors[-1].stop + 1]
        if any(matrix.padding):
            runs = [offsets[:1]]
            for vectors, padding in zip(matrix.vectors, matrix.padding, strict=True):
                runs.append(bags.offsets[vectors.start + 1 : vectors.stop + 1])
                runs.append(bags.offsets[vectors.stop].expand(padding))
            offsets = torch.cat(runs)
        weights = None if bags.weights is None else bags.weights[first:stop]
        return rows, offsets - first if first else offsets, weights

    def _forward(self, matrix: BatchMatrix, bags: Bags, step: Step | None) -> Tensor:
        module = self._module
        rows, offsets, weights = self._requests(matrix, bags)
        if not len(rows):
            return rows.new_zeros(matrix.height, matrix.width, dtype=torch.float32)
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

    def _new_module(self, device: torch.device) -> Any:
        spec = self.optimizer
        key = self.shape.key
        decay_mode = WeightDecayMode.DECOUPLE if spec.decoupled_decay else WeightDecayMode.L2
        runs_on = ComputeDevice.CPU if device.type == "cpu" else ComputeDevice.CUDA
        location = _location(key.host_cache, device)
        return SplitTableBatchedEmbeddingBagsCodegen(
            [(len(stack.rows), stack.width, location, runs_on) for stack in self.shape.stacks],
            feature_table_map=np.repeat(np.arange(len(self._features)), self._features).tolist(),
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
