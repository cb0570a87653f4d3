"""The transport between the CPU ranks of one host, against gloo."""

import os
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from coshard import CoshardError
from coshard_torch.comm import Group
from coshard_torch.transport import peers
from coshard_torch.transport.choice import transport_for_steps
from coshard_torch.transport.pool import Pool
from coshard_torch.transport.shared import SharedMemoryTransport
from tests.support.ranks import outcomes_of, run_ranks

MIB = 2**20


def drawn(seed, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def against_gloo(group):
    transport = transport_for_steps(group)
    assert isinstance(transport, SharedMemoryTransport)
    started = []
    for seed, most in enumerate([1, 3, 2049, 50_000, 50_000, 9]):
        sizes = torch.randint(most, (group.size,) * 2, generator=torch.Generator().manual_seed(seed))
        send, receive = sizes[group.rank].tolist(), sizes[:, group.rank].tolist()
        values = drawn(seed + 10 * group.rank, sum(send)).to(torch.bfloat16 if seed == 4 else torch.float32)
        outgoing = transport.buffer(len(values), values.dtype).copy_(values) if seed % 2 else values
        expected = group.start_all_to_all(values, send, receive).wait()
        started.append((transport.start_exchange(outgoing, send, receive), expected))
    # Each rank waits in an order of its own, on either side of a collective, and one never does.
    for number, (pending, expected) in enumerate(started[:: 1 if group.rank else -1]):
        if number == group.rank:
            group.barrier()
        if (group.rank, number) != (1, 3):
            assert torch.equal(pending.wait(), expected)
    for count in (1, 5, 1001, 70_001, 2 * MIB + 3):
        values = drawn(count + group.rank, count)
        summed = transport.start_sum(transport.buffer(count, torch.float32).copy_(values)).wait()
        assert torch.equal(summed, group.all_reduce(values))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_exchanges_and_sums_give_the_bits_of_gloo(ranks):
    run_ranks(ranks, against_gloo)


def pool_bytes():
    files = [each for each in Path("/proc/self/fd").iterdir() if "memfd:coshard" in str(each.resolve())]
    assert {each.stat().st_mode & 0o777 for each in files} == {0o600}
    return max(512 * each.stat().st_blocks for each in files)


def for_many_rounds(group):
    in_shm = set(Path("/dev/shm").iterdir())
    transport = transport_for_steps(group)
    sizes = [MIB * (peer != group.rank) for peer in range(2)]
    for number in range(300):
        pending = transport.start_exchange(transport.buffer(MIB, torch.uint8).fill_(1), sizes, sizes)
        if number % 2 or not group.rank:
            pending.wait()
    assert pool_bytes() <= 8 * MIB
    assert set(Path("/dev/shm").iterdir()) <= in_shm
    small = [2000 * (peer != group.rank) for peer in range(2)]
    # One rank sends a hundred while the other reads none. No socket has room for a thousand.
    for count, is_late in [(100, group.rank), (1000, False)]:
        if is_late:
            group.barrier()
        started = [transport.start_exchange(torch.full((2000,), n / 1), small, small) for n in range(count)]
        if not is_late and count == 100:
            group.barrier()
        assert [int(each.wait()[0]) for each in started] == list(range(count))


def test_memory_stays_flat_and_private_even_if_messages_are_dropped():
    run_ranks(2, for_many_rounds)


def test_a_pool_reuses_its_gaps_and_gives_back_what_one_large_batch_took():
    pool = Pool()
    pool.allocate(32 * MIB)[:] = 1
    first, second = pool.allocate(MIB), pool.allocate(MIB)
    second[:] = 7
    view = first[5:]
    del first
    assert pool.offset_of(pool.allocate(9)) == 2 * MIB
    del view
    for _ in range(2048):
        assert pool.offset_of(pool.allocate(MIB)) == 0
    assert 512 * os.fstat(pool.descriptor).st_blocks == 2 * MIB
    assert (second == 7).all()


def with_a_lost_peer(group, how):
    transport = transport_for_steps(group)
    sizes = [MIB * (peer != group.rank) for peer in range(2)]
    last = transport.start_exchange(torch.full((MIB,), 3.0), sizes, sizes)
    if group.rank == 1:
        os._exit(0) if how == "has ended" else time.sleep(60)
    assert last.wait().eq(3).all()
    with pytest.raises(RuntimeError, match=f"rank 1 {how}"):
        transport.start_exchange(torch.zeros(MIB), sizes, sizes).wait()
    return "noticed"


@pytest.mark.parametrize("how", ["has ended", "has not answered"])
def test_a_lost_peer_ends_the_wait_and_what_it_had_sent_arrives(how):
    assert outcomes_of(2, with_a_lost_peer, how, timeout=2, silent=[1])[0] == "noticed"


def out_of_step(group):
    sizes = [(5 + group.rank) * (peer != group.rank) for peer in range(2)]
    with pytest.raises(CoshardError, match="same collections in the same order"):
        transport_for_steps(group).start_exchange(torch.zeros(sum(sizes)), sizes, sizes).wait()


def test_a_message_of_another_size_is_refused():
    run_ranks(2, out_of_step)


def shares_memory(group, fault=None):
    def fail(*_):
        raise OSError

    if fault and group.rank == 1:
        owner, name = {
            "pool": (os, "memfd_create"),
            "socket": (socket.socket, "connect"),
            "user": (peers, "_is_own_user"),
        }[fault]
        setattr(owner, name, (lambda _: False) if fault == "user" else fail)
    transport = transport_for_steps(group)
    assert transport.start_sum(torch.ones(3)).wait().tolist() == [group.size] * 3
    return isinstance(transport, SharedMemoryTransport)


@pytest.mark.parametrize("fault", ["pool", "socket", "user"])
def test_if_one_rank_cannot_share_memory_all_keep_their_process_group(fault):
    assert run_ranks(3, shares_memory, fault) == [False] * 3


def wrapped(group):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    return shares_memory(Group(dist.new_group(backend="gloo")))


def test_other_hosts_and_wrapped_or_metered_groups_keep_their_process_group():
    assert run_ranks(2, shares_memory, local=1) == [False] * 2
    assert run_ranks(2, shares_memory, metered=True) == [False] * 2
    assert run_ranks(2, wrapped) == [False] * 2
    assert run_ranks(2, shares_memory, backend="cpu:gloo") == [True] * 2
