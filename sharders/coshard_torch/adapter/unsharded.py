"""A dynamic table that is not sharded: the references, around a plain parameter that any optimizer trains."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coshard.arrays import Ints
from coshard.errors import InputError
from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import MapRules, tick
from coshard.schedule.records import MAP_TALLY, words_of
from coshard_torch.adapter.renewed import forget_renewed_rows, note_renewed_rows
from coshard_torch.primitives.data import IdMap, Records, Resolved
from coshard_torch.primitives.first_values import first_values
from coshard_torch.primitives.id_map import resolve
from coshard_torch.tables.id_maps import TOTALS, DynamicTable, first_values_of


def is_whole_in(state_dict: Container[str], keys: Sequence[str]) -> bool:
    """Whether it has these keys of one table. To have only some of a dynamic table's is an error."""
    missing = [key for key in keys if key not in state_dict]
    if 0 < len(missing) < len(keys):
        raise InputError(
            f"the state dict lacks {missing[0]}, and a dynamic table's rows mean nothing without its map of "
            "ids; give all of its keys, or none"
        )
    return not missing


class UnshardedTable(nn.Module):
    """It stands in for an `nn.EmbeddingBag` that has this `mode`, or without one for an `nn.Embedding`.

    `id_map` has the map's four arrays and its `clock` as buffers, under the keys that the sharders use.
    """

    def __init__(self, described: DynamicTable, weight: nn.Parameter, mode: str | None) -> None:
        super().__init__()
        self.described = described
        self.mode = mode
        self.num_embeddings, self.embedding_dim = weight.shape
        self.weight = weight
        self.id_map = nn.Module()
        for name, values in IdMap.empty(described.rows, weight.device)._asdict().items():
            self.id_map.register_buffer(name, values)
        self.id_map.register_buffer("clock", torch.zeros(2, dtype=torch.int64, device=weight.device))
        self.totals = np.zeros(len(TOTALS), dtype=np.int64)
        self._rules = MapRules(
            [(described.rows, described.policy)], [range(described.rows)], np.zeros(1, np.int64)
        )
        self.reset_parameters()

    @property
    def clock(self) -> Ints:
        return self.id_map.get_buffer("clock").cpu().numpy().copy()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for values in (self.weight, *self.id_map.buffers()):
            values.zero_()

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Any = None) -> Tensor:
        vectors: Tensor = _Read.apply(self.weight, self, input.long().clone())  # type: ignore[no-untyped-call]
        if self.mode is None:
            return vectors
        assert offsets is not None
        return F.embedding_bag(
            torch.arange(len(input), device=input.device),
            vectors,
            offsets.long(),
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.float(),
            include_last_offset=True,
        )

    @torch.no_grad()
    def take_in(self, ids: Tensor, inserts: bool) -> None:
        """Counts a batch's ids. If it `inserts`, they are those of a training step."""
        tally = ids.new_zeros(1, words_of(MAP_TALLY), dtype=torch.int32)
        rows, is_new = self._resolve(ids, inserts, tally)
        self.totals += [len(ids), *tally[0].tolist()]
        if is_new.any():
            first = first_values_of([self.described], [0], 0.0, ids.device)
            new_ids = ids[is_new]
            values = first_values(first, torch.zeros_like(new_ids), new_ids, self.embedding_dim)
            self.weight[rows[is_new]] = values.to(self.weight.dtype)
            note_renewed_rows(self.weight, rows[is_new])

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which of the ids have a row, and those rows."""
        rows = self._resolve(ids, False, ids.new_zeros(1, words_of(MAP_TALLY), dtype=torch.int32)).rows
        is_held = rows < self.num_embeddings
        return is_held, rows[is_held]

    def tick(self) -> None:
        clock = self.clock
        tick(clock, self.described.policy)
        self.id_map.get_buffer("clock").copy_(torch.from_numpy(clock))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.described.policy.describe()}"

    def _resolve(self, ids: Tensor, inserts: bool, tally: Tensor) -> Resolved:
        rules = self._rules.for_step(np.array([len(ids)]), self.clock[None], np.array([inserts]))
        buffers = [self.id_map.get_buffer(name) for name in IdMap._fields]
        with_spare = IdMap(*(F.pad(values, (0, BUCKET_ROWS)) for values in buffers))
        resolved = resolve(with_spare, Records(rules, ids.device), ids, tally)
        for values, changed in zip(buffers, with_spare, strict=True) if inserts else ():
            values.copy_(changed[:-BUCKET_ROWS])
        return resolved

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if is_whole_in(state_dict, [prefix + name for name in self.state_dict()]):
            forget_renewed_rows(self.weight)
        super()._load_from_state_dict(state_dict, prefix, *others)


class _Read(torch.autograd.Function):
    """A gradient goes to the row that its id has by then, since a later lookup may have given one away."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: UnshardedTable, ids: Tensor) -> Tensor:
        ctx.table = table
        ctx.ids = ids
        is_held, rows = table.find(ids)
        vectors = torch.zeros(len(ids), table.embedding_dim, dtype=torch.float32, device=weight.device)
        vectors[is_held] = weight[rows].float()
        return vectors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.table.weight
        is_held, rows = ctx.table.find(ctx.ids)
        sums = torch.zeros_like(weight, dtype=torch.float32).index_add_(0, rows, gradients[0][is_held])
        return sums.to(weight.dtype), None, None
