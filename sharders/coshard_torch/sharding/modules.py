"""Our `ShardedModule`s. Their outputs have the unsharded modules' keys, in the same order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedTensor
from torchrec.distributed.types import Awaitable, LazyAwaitable, ShardedModule
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.streamable import Multistreamable

from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard_torch.engine.autograd import PendingOutput
from coshard_torch.engine.context import BatchShape
from coshard_torch.engine.engine import Engine
from coshard_torch.engine.ids import CountsInFlight, IdsInFlight, ReceivedIds
from coshard_torch.primitives.data import Batch
from coshard_torch.sharding.optimizer import TablesOptimizer
from coshard_torch.sharding.state import TableStates
from coshard_torch.upstream.torchrec import (
    KJTListSplitsAwaitable,
    divides_gradients,
    get_embedding_names_by_table,
    maybe_td_to_kjt,
)


@dataclass
class Context(Multistreamable):
    """What the output of sequences needs of its batch: for each feature, its lengths and maybe its ids."""

    received: ReceivedIds | None = None

    def record_stream(self, stream: torch.Stream) -> None:
        """The received ids record their own tensors."""


class _Stage(Awaitable):
    """One of the engine's stages as TorchRec waits for it. It lets go of the stage's buffers when done."""

    def __init__(self, stage: CountsInFlight | IdsInFlight) -> None:
        super().__init__()
        self._stage = [stage]

    def _wait_impl(self) -> Any:
        following = self._stage.pop().wait()
        return _Stage(following) if isinstance(following, IdsInFlight) else following


class _Output(LazyAwaitable):
    """Stands in for the output, and waits for the vectors when it is first used."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = [finish]
        self._value = None
        self._grad_enabled = torch.is_grad_enabled()

    def _wait_impl(self) -> Any:
        if self._finish:
            # A first look under no_grad, for a metric, must not cut the tables off from the loss.
            with torch.set_grad_enabled(self._grad_enabled):
                self._value = self._finish.pop()()
        return self._value

    def __getitem__(self, key: str) -> Any:
        return self.wait()[key]


class _SequenceOutput(_Output):
    def __iter__(self) -> Any:
        return iter(self.wait())

    def __len__(self) -> int:
        return len(self.wait())


class ShardedCollection(ShardedModule, FusedOptimizerModule):
    """The tables are no `Parameter`s, so DDP and dense optimizers never see them."""

    tables_attribute: ClassVar[str]

    def __init__(self, module: Any, configs: Sequence[Any], engine: Engine) -> None:
        super().__init__()
        self.configs = list(configs)
        self.states = TableStates(engine)
        self._optimizer = TablesOptimizer(lambda: self.states, self.tables_attribute)
        self._features = [name for config in configs for name in config.feature_names]
        self._output_names = [name for names in get_embedding_names_by_table(configs) for name in names]
        self._dims = [config.embedding_dim for config in configs for _ in config.feature_names]
        self._need_indices = hasattr(module, "need_indices") and module.need_indices()
        self._known_keys: list[str] | None = None
        self._key_of_feature: tuple[int, ...] = ()

    @property
    def fused_optimizer(self) -> TablesOptimizer:
        return self._optimizer

    def create_context(self) -> Context:
        return Context()

    def input_dist(self, ctx: Context, features: Any) -> Any:
        counts = self.states.engine.send_counts(*self._batch(maybe_td_to_kjt(features, None)))
        return KJTListSplitsAwaitable([_Stage(counts)], ctx)

    def compute(self, ctx: Context, dist_input: Any) -> PendingOutput:
        engine, ctx.received = self.states.engine, dist_input[0]
        self._optimizer.push_learning_rates()
        return engine.look_up(dist_input[0], 1 / engine.group.size if divides_gradients() else 1.0)

    def _batch(self, features: Any) -> tuple[Batch, BatchShape]:
        if features.variable_stride_per_key():
            raise InputError("a variable batch size per feature (stride_per_key_per_rank) is not supported")
        weights = features.weights_or_none() if self.states.engine.tables[0].weighted else None
        if self.states.engine.tables[0].weighted and weights is None:
            raise InputError("the collection is weighted, so its KeyedJaggedTensor needs weights")
        if weights is not None and weights.requires_grad:
            raise InputError("gradients through per-sample weights are not supported; detach the weights")
        keys = features.keys()
        if keys != self._known_keys:
            positions = {key: position for position, key in enumerate(keys)}
            if missing := [name for name in self._features if name not in positions]:
                raise InputError(f"the batch has no feature {missing[0]!r}; {suggest(missing[0], keys)}")
            self._known_keys = list(keys)
            self._key_of_feature = tuple(positions[name] for name in self._features)
        batch = Batch(
            features.values().long().contiguous(),
            features.lengths().contiguous().view(-1),
            None if weights is None else weights.float().contiguous(),
        )
        return batch, BatchShape(self._key_of_feature, (features.stride(),) * len(keys))

    def _state_keys(self, prefix: str) -> list[str]:
        return [f"{prefix}{self.tables_attribute}.{config.name}.weight" for config in self.configs]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for table, key in enumerate(self._state_keys(prefix)):
            destination[key] = self.states.read(table, 0)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = dict.fromkeys(self._state_keys(prefix))
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        for table, key in enumerate(keys):
            if key in state_dict:
                self.states.write(table, 0, state_dict[key])
            else:
                missing_keys.append(key)


class ShardedBags(ShardedCollection):
    tables_attribute = "embedding_bags"
    unsharded_module_type = EmbeddingBagCollection

    def output_dist(self, ctx: Context, output: PendingOutput) -> Any:
        return _Output(
            lambda: KeyedTensor(keys=self._output_names, length_per_key=self._dims, values=output.wait())
        )

    def embedding_bag_configs(self) -> list[Any]:
        return self.configs

    def is_weighted(self) -> bool:
        return self.states.engine.tables[0].weighted


class ShardedSequences(ShardedCollection):
    tables_attribute = "embeddings"
    unsharded_module_type = EmbeddingCollection

    def output_dist(self, ctx: Context, output: PendingOutput) -> Any:
        assert ctx.received is not None, "compute comes first"
        (ids, lengths, _), lanes = ctx.received.routed.batch, ctx.received.shaped.lanes.lanes.host
        lane = self.states.engine.context.vector_layouts.lane_of_feature
        bags, runs = lanes[["first_bag", "bags"]][lane].tolist(), ctx.received.counts.own.lanes[lane].tolist()

        def by_feature() -> dict[str, Any]:
            whole = output.wait()
            vectors = whole.split(output.heights.tolist()) if len(runs) > 1 else [whole]
            return {
                name: JaggedTensor(
                    values=values,
                    lengths=lengths.narrow(0, *own_bags),
                    weights=ids.narrow(0, *own_ids) if self._need_indices else None,
                )
                for name, values, own_bags, own_ids in zip(
                    self._output_names, vectors, bags, runs, strict=True
                )
            }

        return _SequenceOutput(by_feature)

    def embedding_configs(self) -> list[Any]:
        return self.configs

    def embedding_dim(self) -> int:
        return int(self._dims[0])
