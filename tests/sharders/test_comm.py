import sys
import types

import pytest
import torch

from coshard import InputError
from coshard.cost.traffic import ring_bytes
from coshard_torch import comm
from coshard_torch.comm.devices import load_device
from coshard_torch.transport.choice import transport_for
from tests.support.commands import on_ranks, run
from tests.support.ranks import run_ranks


def check_collectives(group):
    size, rank, last = group.size, group.rank, group.size - 1
    ranks, mine = torch.arange(size), torch.tensor([rank, 1])
    total = [sum(range(size)), size]
    assert group.all_reduce(mine).tolist() == total
    assert [group.all_reduce(mine + 1, op)[0].item() for op in ("min", "max", "product")] == [
        1,
        size,
        (ranks + 1).prod(),
    ]
    assert group.reduce_scatter(ranks.repeat_interleave(2) + 0.0).tolist() == [rank * size] * 2
    assert group.broadcast(mine, root=last).tolist() == [last, 1]
    reduced = group.reduce(mine, root=last)
    assert reduced.tolist() == total if rank == last else reduced is None
    assert mine.tolist() == [rank, 1], "a collective changed its input"

    uneven = torch.full((rank, 2), rank)
    everyone = [[[peer, peer]] * peer for peer in range(size)]
    assert [part.tolist() for part in group.all_gather(uneven)] == everyone
    assert [part.item() for part in group.all_gather(torch.tensor(rank))] == list(range(size))
    gathered = group.gather(uneven, root=last)
    assert [part.tolist() for part in gathered] == everyone if rank == last else gathered is None
    assert group.scatter(
        list(ranks[:, None] * 2) if rank == last else None, like=ranks[:1], root=last
    ).tolist() == [2 * rank]
    assert group.all_to_all_single(ranks + 10 * rank).tolist() == [rank + 10 * peer for peer in range(size)]
    assert (
        group.all_to_all_single(ranks.repeat_interleave(ranks), list(range(size))).tolist()
        == [rank] * rank * size
    )
    found = group.all_to_all([torch.full((rank + peer,), rank) for peer in range(size)])
    assert [part.tolist() for part in found] == [[peer] * (rank + peer) for peer in range(size)]
    assert group.all_gather_data({"é": rank}) == [{"é": peer} for peer in range(size)]
    group.barrier()

    following, preceding = (rank + 1) % size, (rank - 1) % size
    assert group.exchange({following: mine}, {preceding: mine}).wait()[preceding].tolist() == [preceding, 1]
    if size > 1:
        sending, receiving = group.isend(mine, following), group.ireceive(mine, preceding)
        assert (receiving.wait().tolist(), sending.wait()) == ([preceding, 1], None)
        if rank == 0:
            group.send(mine + 5, last)
        if rank == last:
            assert group.receive(mine, 0).tolist() == [5, 6]
    for length in (0, 1, 13):
        values = torch.randn(length, 3, generator=torch.Generator().manual_seed(rank))
        ring = comm.ring_all_reduce(values, group)
        torch.testing.assert_close(ring, group.all_reduce(values))
        assert all(torch.equal(ring, other) for other in group.all_gather(ring))


def on_the_world_and_a_subgroup(world):
    check_collectives(world)
    members = list(range(world.size))[1:] or [0]
    group = comm.create_group("tail", members)
    assert (group.name, group.size, group.ranks, comm.get_group("tail")) == (
        "tail",
        len(members),
        tuple(members),
        group,
    )
    assert [group.from_world_rank(group.to_world_rank(rank)) for rank in range(group.size)] == list(
        range(group.size)
    )
    if group.is_member:
        check_collectives(group)
    else:
        with pytest.raises(InputError, match="world rank 0 is not in group 'tail'"):
            group.all_reduce(torch.ones(1))
    world.barrier()
    comm.destroy_group("tail")
    with pytest.raises(InputError, match="no group is named 'tail'"):
        comm.get_group("tail")


@pytest.mark.parametrize("metered", [False, True])
@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_every_collective(world_size, metered):
    run_ranks(world_size, on_the_world_and_a_subgroup, metered=metered)


def local_positions(world):
    group = comm.create_group("some", [0, 2, 3])
    return (
        world.local_rank,
        world.local_size,
        (group.local_rank, group.local_size) if group.is_member else None,
    )


def test_local_ranks_and_sizes():
    assert run_ranks(4, local_positions, local=2) == [
        (0, 2, (0, 1)),
        (1, 2, None),
        (0, 2, (0, 2)),
        (1, 2, (1, 2)),
    ]


def counted_reductions(group):
    values = torch.ones(1200)
    with comm.metering() as ring:
        comm.ring_all_reduce(values, group)
    with comm.metering() as native:
        group.all_reduce(values)
    assert ring.sent == native.sent == {(group.rank + 1) % group.size: ring_bytes(4800, group.size)}
    assert (native.calls, ring.calls["send"]) == ({"all_reduce": 1}, 2 * (group.size - 1))


@pytest.mark.parametrize("world_size", [3, 4])
def test_the_rings_counted_bytes_are_the_cost_models(world_size):
    run_ranks(world_size, counted_reductions, metered=True)


@pytest.mark.parametrize(
    ("ranks", "roots", "sizes"),
    [(16, [0, 4, 8, 12], [4] * 4), (10, [0, 3, 6, 8], [3, 3, 2, 2]), ([9, 7, 5, 3], [9, 7, 5, 3], [1] * 4)],
)
def test_split_ranks(ranks, roots, sizes):
    groups = comm.split_ranks(ranks, 4)
    assert ([group.root for group in groups], [len(group.ranks) for group in groups]) == (roots, sizes)


def test_a_process_without_torchrun_is_a_job_of_one():
    assert comm.init("cpu") == torch.device("cpu")
    try:
        assert comm.world().all_reduce(torch.ones(1)).tolist() == [1]
    finally:
        comm.release()
    with pytest.raises(InputError, match="no job is running"):
        comm.world()


def test_npu_start_up_against_a_stand_in_for_torch_npu(monkeypatch):
    """No NPU is involved: this checks only that we make the calls that Ascend documents, in their order."""
    calls = []
    npu = types.SimpleNamespace(
        device_count=lambda: 8, set_device=lambda index: calls.append(("set_device", index))
    )
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu=npu))
    monkeypatch.setattr(torch, "device", lambda kind, index: f"{kind}:{index}")
    monkeypatch.setattr("torch.distributed.init_process_group", lambda backend, **_: calls.append(backend))
    monkeypatch.setattr("coshard_torch.comm.job.Group", lambda device: None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert comm.init("npu") == "npu:3"
    comm.release()
    assert calls == [("set_device", 3), "cpu:gloo,npu:hccl"]
    with pytest.raises(InputError, match="local rank 8 needs a npu device"):
        load_device("npu").select(8)


def test_a_device_from_outside_the_package_plans_and_trains(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(
        "import sys, torch\nfrom coshard_torch.comm import Device\n\n"
        "def select(local_rank):\n    sys.stderr.write(f'acme {local_rank}\\n')\n"
        "    return torch.device('cpu')\n\n"
        "DEVICE = Device('gloo', select)\n"
    )
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[coshard.devices]\nacme = acme:DEVICE\n")
    (tmp_path / "host.yaml").write_text("compute_device: acme\n")
    monkeypatch.syspath_prepend(tmp_path)
    done = on_ranks(
        2, "coshard_torch.train", "--device", "acme", "--topology", tmp_path / "host.yaml", "--steps", 3
    )
    assert done.returncode == 0, done.stderr
    assert all(words in done.stderr for words in ("acme 0", "on 2 × acme"))


def test_the_plain_parts_import_without_torchrec_or_fbgemm():
    modules = "coshard_torch.comm, coshard_torch.tensors, coshard_torch.step.engine, coshard_torch.calibrate"
    done = run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.modules['torchrec'] = sys.modules['fbgemm_gpu'] = None; import {modules}",
        ]
    )
    assert done.returncode == 0, done.stderr


def exchanged_between_hosts(group):
    """Rank r sends r + p values to rank p.

    One exchange is dropped unfinished, and another waited for twice.
    """
    send, receive = ([group.rank + peer for peer in range(group.size)] for _ in range(2))
    tensor = torch.arange(sum(send)) + 100 * group.rank
    transport = transport_for(group)
    transport.start_exchange(-tensor, send, receive)
    pending = transport.start_exchange(tensor, send, receive)
    pending.wait()
    return group.is_gloo_between_hosts, pending.wait().tolist() == group.all_to_all_single(
        tensor, send, receive
    ).tolist()


def test_the_exchange_between_hosts_gives_what_an_all_to_all_does():
    assert run_ranks(4, exchanged_between_hosts, local=2) == [(True, True)] * 4
