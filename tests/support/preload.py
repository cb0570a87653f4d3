"""Imported once by the server that ranks are forked from."""

import gc
import logging
import os

# A rank imports its test's module, and through it these.
import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint._fsspec_filesystem

import coshard
import coshard_torch.commands.comparison
import coshard_torch.commands.loop  # noqa: F401
import tests.support.habits
import tests.support.standin  # noqa: F401
from coshard_torch.diagnostics.trial import run_trial
from coshard_torch.kernels.numba import NUMBA
from tests.support.cases import random_case

torch.set_num_threads(1)
logging.disable(logging.WARNING)
# Otherwise every rank would compile or load the kernels for itself.
for seed in range(6):
    run_trial(random_case(seed), NUMBA, torch.device("cpu"))
coshard.make_plan(
    coshard.Workload(batch_size=1, tables=[{"name": "t", "num_embeddings": 9, "embedding_dim": 4}]), "cpu"
)
# Otherwise each rank would scan all that was imported whenever it collects garbage, and copy its pages.
gc.freeze()
gc.set_threshold(20_000)
# gloo's network thread spins while the rank's own thread holds a lock. This keeps it from taking the core
# away from that thread, where ranks outnumber the cores.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
