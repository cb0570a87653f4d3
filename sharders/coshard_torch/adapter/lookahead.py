"""Starts one collection's lookups before the model asks for them.

The model is not traced. Its first pass shows which part of a batch it gives to the collection, and each later
call is checked against that.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torchrec import KeyedJaggedTensor

from coshard.errors import InputError
from coshard_torch.adapter.batch_paths import Path, found_at, path_to
from coshard_torch.adapter.modules import ShardedCollection
from coshard_torch.step.streams import current_stream, hand_over, on_stream
from coshard_torch.upstream.torch import is_in_backward_pass, writes_to


class Lookup:
    """One call of a collection, in stages. The ids go on `ids_stream`, and making it sends their counts."""

    def __init__(self, collection: ShardedCollection, features: Any, ids_stream: Any) -> None:
        self._features = features
        self._writes = _writes_to(features)
        self._has_gradients = torch.is_grad_enabled()
        self._collection = collection
        self._ids_stream = ids_stream
        self._context = collection.create_context()
        if ids_stream is not None:
            features.record_stream(ids_stream)
        with on_stream(ids_stream):
            self._stage = collection.input_dist(self._context, features)

    def answers(self, features: Any) -> bool:
        """Whether a call with these features would now give the same."""
        is_same = features is self._features and _writes_to(features) == self._writes
        return is_same and torch.is_grad_enabled() == self._has_gradients

    def send_ids(self) -> None:
        with on_stream(self._ids_stream):
            self._stage = self._stage.wait()

    def send_vectors(self) -> None:
        with on_stream(self._ids_stream):
            received = self._stage.wait()
        hand_over(self._ids_stream, current_stream(self._collection.engine.device), self._context)
        self.output = self._collection.compute_and_output_dist(self._context, received)


@dataclass
class _Pass:
    """The model's forward pass over `batch`. Without `started`, no lookup was begun for it."""

    batch: Any
    started: list[Lookup] | None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)


class Lookahead:
    """`paths` has a place in the batch for each of the collection's calls, once a pass has shown them.

    If the model makes any call's input itself, there are none: a dynamic table must meet its ids in order.
    `calls` counts those of the latest pass.
    """

    def __init__(self, collection: ShardedCollection, ids_stream: Any) -> None:
        self.collection = collection
        self.paths: list[Path] | None = None
        self.calls = 0
        self._ids_stream = ids_stream
        self._seen: list[Path | None] = []
        self._pass = _Pass(None, None)

    def inputs_in(self, batch: Any) -> list[Any]:
        return [found_at(path, batch) for path in self.paths or ()]

    def start(self, batch: Any) -> list[Lookup]:
        inputs = self.inputs_in(batch)
        if any(each is None for each in inputs):
            self._refuse("a batch lacks the features that the first one gave to")
        return [Lookup(self.collection, each, self._ids_stream) for each in inputs]

    def begin_pass(self, batch: Any, started: list[Lookup] | None) -> None:
        self._pass = _Pass(batch, started if self.paths else None)
        self._seen = []
        self.calls = 0

    def end_pass(self) -> None:
        if self._pass.started:
            self._refuse("the model left out a call of")
        if self.paths is None:
            self.paths = [] if None in self._seen else [path for path in self._seen if path is not None]
        self._pass = _Pass(None, None)

    def answer(self, features: Any) -> Any:
        self.calls += not is_in_backward_pass()
        started = self._pass.started
        # Activation checkpointing repeats a call in the backward pass.
        if started is None or is_in_backward_pass():
            return self._look_up_now(features)
        if not started or not started[0].answers(features):
            self._refuse("the model changed its batch's features, or made another call than at first of")
        return started.pop(0).output

    def _look_up_now(self, features: Any) -> Any:
        if self.paths is None:
            # The gradient of weights that are learned cannot wait, so nothing would be gained.
            is_plain = isinstance(features, KeyedJaggedTensor) and not _learns_weights(features)
            is_plain = is_plain and torch.is_grad_enabled() == self._pass.has_gradients
            self._seen.append(path_to(features, self._pass.batch) if is_plain else None)
        hand_over(current_stream(self.collection.engine.device), self._ids_stream)
        lookup = Lookup(self.collection, features, self._ids_stream)
        lookup.send_ids()
        lookup.send_vectors()
        return lookup.output

    def _refuse(self, fault: str) -> NoReturn:
        raise InputError(
            f"OverlappedPipeline looks ids up ahead of the model, but {fault} the collection "
            f"{self.collection.path!r}; make the same calls for every batch, or accumulate in a plain loop"
        )


def _learns_weights(features: Any) -> bool:
    return bool((weights := features.weights_or_none()) is not None and weights.requires_grad)


def _writes_to(features: Any) -> list[int]:
    if not isinstance(features, KeyedJaggedTensor):
        return []
    tensors = features.values(), features.lengths(), features.weights_or_none()
    return [writes_to(each) for each in tensors if each is not None and not each.is_inference()]
