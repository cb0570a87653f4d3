"""Runs a function on real ranks over gloo. Ranks are forked from a server that has imported torch once."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


class RankError(Exception):
    """What a rank raised: `kind` is the class's name."""

    def __init__(self, kind, message, trace):
        super().__init__(kind, message, trace)
        self.kind, self.message, self.trace = kind, message, trace


def run_ranks(world_size, function, *args, **options):
    """Each rank's result of `function(group, *args)`. Fails if any rank does."""
    outcomes = outcomes_of(world_size, function, *args, **options)
    failures = [
        f"rank {rank}: {each.trace}" for rank, each in enumerate(outcomes) if isinstance(each, RankError)
    ]
    assert not failures, "\n".join(failures)
    return outcomes


def outcomes_of(
    world_size,
    function,
    *args,
    local=None,
    metered=False,
    standin=None,
    backend="",
    timeout=60,
    deadline=240,
    silent=(),
):
    """Each rank's result or `RankError`. Ranks in `silent` are expected never to answer.

    With `standin`, the options of `standin.install`, the ranks run on that device.
    """
    if backend == "":
        backend = "metered" if metered else "gloo" if standin is None else "cpu:gloo,npu:hccl"
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_context.Pipe(duplex=False) for _ in range(world_size)]
        job = (
            world_size,
            local or world_size,
            backend,
            standin,
            timeout,
            Path(folder) / "store",
            function,
            args,
        )
        ranks = [
            _context.Process(target=_rank, args=(rank, pipes[rank][1], *job)) for rank in range(world_size)
        ]
        try:
            for process, (_, writer) in zip(ranks, pipes, strict=True):
                process.start()
                writer.close()
            end = time.monotonic() + deadline
            return [None if rank in silent else _answer(pipes[rank][0], end) for rank in range(world_size)]
        finally:
            for process in (each for each in ranks if each.pid):
                process.kill()
                process.join()


def _answer(pipe, end):
    if not pipe.poll(max(end - time.monotonic(), 0)):
        return RankError("Hang", "", "no answer before the deadline")
    try:
        return pipe.recv()
    except EOFError:
        return RankError("Death", "", "the rank died")


def _rank(rank, pipe, world_size, local, backend, standin, timeout, store, function, args):
    import torch.distributed as dist

    from coshard_torch import comm
    from tests.support.standin import install

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % local), LOCAL_WORLD_SIZE=str(local))
    try:
        if standin is not None:
            install(**standin)
        backend = comm.METERED_BACKEND if backend == "metered" else backend
        patience = timedelta(seconds=timeout)
        dist.init_process_group(backend, f"file://{store}", patience, world_size, rank)
        result = function(comm.world(), *args)
    except BaseException as error:
        pipe.send(RankError(type(error).__name__, str(error), traceback.format_exc()))
        os._exit(1)
    pipe.send(result)
    # Leaving now could cut off a rank that is still receiving. The parent ends all ranks together.
    time.sleep(300)
