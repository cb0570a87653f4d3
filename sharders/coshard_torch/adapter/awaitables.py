"""The engine's stages, in the forms that TorchRec waits for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torchrec.distributed.types import Awaitable, LazyAwaitable

from coshard_torch.adapter.modes import never_compiled
from coshard_torch.step.ids import CountsInFlight, IdsInFlight
from coshard_torch.upstream.pipelines import BackwardSite

T = TypeVar("T")


def outside_inference_mode(action: Callable[[], T]) -> T:
    """A step keeps some of its tensors for later steps, and gloo fills others from a thread of its own."""
    if not torch.is_inference_mode_enabled():
        return action()
    with torch.inference_mode(False), torch.no_grad():
        return action()


class IdStage(Awaitable):
    """It lets go of the stage's buffers when it is done. Some pipelines wait for it a second time."""

    def __init__(self, stage: CountsInFlight | IdsInFlight) -> None:
        super().__init__()
        self._stage: CountsInFlight | IdsInFlight | None = stage
        self._result: Any = None

    def _wait_impl(self) -> Any:
        stage = self._stage
        self._stage = None
        if isinstance(stage, CountsInFlight):
            self._result = IdStage(outside_inference_mode(stage.wait_for_counts))
        elif stage:
            self._result = outside_inference_mode(stage.wait_for_ids)
        return self._result


class Output(BackwardSite, LazyAwaitable):
    """Stands in for the output, and waits for the vectors when it is first used."""

    def __init__(self, finish: Callable[[], Any], hook_site: object) -> None:
        super().__init__()
        self.hook_site = hook_site
        self._finish: Callable[[], Any] | None = finish
        self._value = None
        self._grad_enabled = torch.is_grad_enabled()

    @never_compiled
    def finish(self) -> None:
        if finish := self._finish:
            self._finish = None
            self._value = outside_inference_mode(lambda: self._finished(finish))

    def _wait_impl(self) -> Any:
        if self._finish is not None:
            self.finish()
        return self._value

    def wait(self) -> Any:
        """TorchRec's makes a span for the profiler even while that is off, and a step has its own."""
        value = self._wait_impl()
        for callback in self.callbacks:
            value = callback(value)
        return value

    def _finished(self, finish: Callable[[], Any]) -> Any:
        # A first look under no_grad, for a metric, must not cut the tables off from the loss.
        with torch.set_grad_enabled(self._grad_enabled):
            return finish()

    def __getitem__(self, key: str) -> Any:
        return self.wait()[key]


class SequenceOutput(Output):
    """It has no `__iter__`, because pipelines take an iterable output for managed collision's pair."""

    def __getitem__(self, key: str | int) -> Any:
        """Without `__iter__`, a loop over the keys asks for them by number."""
        sequences = self.wait()
        return list(sequences)[key] if isinstance(key, int) else sequences[key]

    def __len__(self) -> int:
        return len(self.wait())
