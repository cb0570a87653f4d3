"""One training step of the commands' model, in as many passes as its workload has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coshard.arrays import edges_of
from coshard.profile.samples import Samples
from coshard.schedule.groups import even_runs
from coshard.workload.model import Workload
from coshard_torch.adapter.overlap import OverlappedPipeline
from coshard_torch.comm.group import Group
from coshard_torch.commands.model import ModelInput, take_step


def micro_batches_of(samples: Samples, count: int) -> list[Samples]:
    if count == 1:
        return [samples]
    edges = [edges_of(lengths) for lengths in samples.lengths]
    return [
        Samples(
            labels=samples.labels[run.start : run.stop],
            dense=samples.dense[run.start : run.stop],
            lengths=[lengths[run.start : run.stop] for lengths in samples.lengths],
            ids=[ids[own[run.start] : own[run.stop]] for ids, own in zip(samples.ids, edges, strict=True)],
        )
        for run in even_runs(len(samples.labels), count)
    ]


class _WithLoss(nn.Module):
    """Gives the loss to train on, and this rank's share of the mean loss over all of a step's `samples`."""

    def __init__(self, model: nn.Module, samples: int, ranks: int) -> None:
        super().__init__()
        self.model = model
        self._samples = samples
        self._ranks = ranks

    def forward(self, batch: ModelInput) -> tuple[Tensor, Tensor]:
        summed = F.binary_cross_entropy_with_logits(self.model(batch), batch.labels, reduction="sum")
        share = summed / self._samples
        # The ranks' gradients are averaged.
        return share * self._ranks, share.detach()


class _Together:
    """Several optimizers as one."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def zero_grad(self) -> None:
        """Each step has done so."""

    def step(self) -> None:
        take_step(self._optimizers)


class Passes:
    def __init__(
        self,
        model: Any,
        optimizers: Sequence[torch.optim.Optimizer],
        workload: Workload,
        samples: int,
        group: Group,
    ) -> None:
        self.count = workload.micro_batches
        self._device = group.device
        self._model = _WithLoss(model, samples, group.size)
        self._optimizer = _Together([*optimizers, *[model.fused_optimizer] * (workload.update == "step")])
        self._pipeline = None
        if workload.pipeline == "overlapped":
            self._pipeline = OverlappedPipeline(self._model, self._optimizer, group.device, self.count)

    def train(self, batches: Sequence[ModelInput]) -> Tensor:
        """Gives this rank's share of the step's mean loss."""
        if self._pipeline:
            return torch.stack(self._pipeline.progress(iter(batches))).sum()
        shares = []
        for batch in batches:
            loss, share = self._model(batch.to(self._device))
            loss.backward()
            shares.append(share)
        self._optimizer.step()
        return torch.stack(shares).sum()
