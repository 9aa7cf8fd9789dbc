"""Stalls, mismatches and lost nodes over TCP, where a rank hears of most peers only indirectly."""

import ctypes
import os
import re
import signal
import time

import numpy as np
import pytest

import actorcomm as ac
from tests.comm.test_groups import data, sums
from tests.jobs import await_mark, mark

OP_TIMEOUT_S = 2


def start_together(comm):
    """On a busy machine, ranks can start further apart than op_timeout."""
    mark(f"started {comm.rank}")
    for rank in comm.members:
        await_mark(f"started {rank}")
    comm.barrier().wait()


def expect_removal(comm, rank, call):
    with pytest.raises(
        ac.MembershipChanged, match=f"rank {rank} was removed for keeping"
    ) as caught:
        call().wait()
    assert caught.value.lost == (rank,)
    comm.sync().wait()


def one_after_another_sleeps(comm):
    """The ranks that only wait for a rank that waits must not be removed."""
    start_together(comm)
    if comm.rank == 3:
        time.sleep(300)
    expect_removal(comm, 3, lambda: comm.all_reduce(data(comm.rank), algorithm="ring"))
    if comm.rank == 5:
        time.sleep(300)
    if comm.rank in (1, 4):
        time.sleep(OP_TIMEOUT_S / 8)
        expect_removal(comm, 5, comm.group([5, 4, 1]).barrier)
    else:
        expect_removal(comm, 5, comm.barrier)
    if comm.rank == 0:
        time.sleep(300)
    if comm.rank == 4:
        expect_removal(comm, 0, comm.barrier)
    else:
        expect_removal(comm, 0, lambda: comm.recv(comm.rank - 1))
    with pytest.raises(ac.CallTimeout, match="got no message in 2 s"):
        comm.recv().wait()
    sums(comm, 1)
    return comm.members


def test_only_the_rank_that_has_not_arrived_is_named_and_removed(jobs):
    job = jobs.start(one_after_another_sleeps, 6, transport="tcp", op_timeout=OP_TIMEOUT_S)
    assert job.results() == dict.fromkeys((1, 2, 4), (1, 2, 4))
    assert re.findall(r"ring\) has waited 1 s for (.*)", job.output) == ["rank 3"]
    assert "barrier() has waited 1 s for rank 5\n" in job.output
    assert "recv(source=0, tag=0) has waited 1 s for rank 0\n" in job.output


def waits_in_a_circle(comm):
    start_together(comm)
    with pytest.raises(ac.MembershipChanged) as caught:
        (comm.recv(1 - comm.rank) if comm.rank < 2 else comm.barrier()).wait()
    comm.sync().wait()
    return caught.value.lost


def test_a_deadlock_costs_one_rank(jobs):
    results = jobs.run(waits_in_a_circle, 3, op_timeout=OP_TIMEOUT_S)
    assert results in ({0: (1,), 2: (1,)}, {1: (0,), 2: (0,)})


def makes_a_group_while_a_change_is_held_up(comm):
    start_together(comm)
    if comm.rank == 0:
        mark("holding the GIL")
        ctypes.PyDLL(None).sleep(300)
    await_mark("holding the GIL")
    time.sleep(0.3)
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)
    with pytest.raises(ac.MembershipChanged):
        comm.group([0, 1]).barrier().wait()
    comm.sync().wait()
    return comm.members


def test_a_wait_in_a_group_that_was_made_during_a_change_ends_too(jobs):
    results = jobs.run(makes_a_group_while_a_change_is_held_up, 3, op_timeout=OP_TIMEOUT_S)
    assert results == {1: (1,)}


def moves_slowly(comm):
    """Only rank 1's link is slow, and rank 2 has nothing to do but wait for the closing."""
    start_together(comm)
    big = np.arange(750_000.0)
    part = comm.scatter([None, big, None] if comm.rank == 0 else None, root=0).wait()
    if comm.rank == 1:
        assert np.array_equal(part, big)
        comm.send(big, 0).wait()
    elif comm.rank == 0:
        assert np.array_equal(comm.recv(1).wait(), big)
    return comm.members


def test_a_slow_transfer_that_keeps_moving_is_no_stall(jobs, network):
    hosts = network(3)
    hosts[1].shape(16e6)
    job = jobs.start(moves_slowly, [1, 1, 1], hosts=hosts, op_timeout=OP_TIMEOUT_S)
    assert job.results() == dict.fromkeys(range(3), (0, 1, 2))
    assert "scatter(root=0) has waited" not in job.output
    assert "tag=0) has waited" not in job.output


def disagrees(comm):
    odd = comm.rank == 3
    small, large = data(comm.rank), data(comm.rank, 0, 400_000)
    for call in (
        lambda: comm.all_reduce(large if odd else small),
        lambda: comm.all_reduce(small if odd else large, out=small if odd else large),
        lambda: comm.all_reduce(large, algorithm="butterfly" if odd else "ring"),
        lambda: comm.all_reduce(large, algorithm="auto" if odd else "linear"),
        lambda: comm.all_gather(large) if odd else comm.all_reduce(large),
        lambda: comm.all_to_all([large] * comm.size) if odd else comm.barrier(),
        lambda: comm.broadcast(large, root=int(odd)),
        lambda: comm.sync() if odd else comm.reduce_scatter(large),
    ):
        for _ in range(2):  # The second time, all links are there and all programs are cached.
            with pytest.raises(ac.Mismatch, match=r"ranks 0, 1, 2, 4 called .* but rank 3 called"):
                call().wait()
            sums(comm, 1, 400_000)
    assert np.array_equal(large, data(comm.rank, 0, 400_000))


def disagrees_then_is_busy_then_freezes(comm):
    disagrees(comm)
    if comm.rank == 2:
        ctypes.PyDLL(None).sleep(3)
    sums(comm, 1, 400_000)
    if comm.rank == 4:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(ac.MembershipChanged, match="rank 4 was removed for giving no sign of life"):
        comm.all_reduce(data(comm.rank, 0, 400_000)).wait()
    comm.sync().wait()
    sums(comm, 1)
    return comm.members


def test_across_nodes_only_a_frozen_rank_is_removed_and_not_one_that_errs_or_is_busy(jobs):
    results = jobs.run(disagrees_then_is_busy_then_freezes, [2, 3], failure_timeout=2)
    assert results == dict.fromkeys(range(4), (0, 1, 2, 3))


def counts_steps(comm):
    """Ranks 2 and 3 are lost with their node, and then rank 4 comes with another."""
    state = {"step": 0, "weights": np.zeros(200_000)}
    while 4 not in comm.members or not state["step"]:
        state = comm.sync(state).wait()
        step = state["step"]
        try:
            with comm.group(comm.members[::-1]) as group:
                group.send(step, group.members[group.index - 1]).wait()
                assert group.recv().wait() == step
                total = group.all_reduce(data(0, step, 200_000), "mean").wait()
            comm.barrier().wait()
        except ac.MembershipChanged:
            continue
        state = {"step": step + 1, "weights": state["weights"] + total}
        if step >= 3:
            mark(f"running with {comm.size}")
    assert np.array_equal(state["weights"], sum(data(0, n, 200_000) for n in range(state["step"])))
    return comm.members, state["step"]


def test_a_node_is_killed_in_mid_run_and_a_late_one_gets_the_state(jobs):
    job = jobs.start(counts_steps, [2, 2])
    await_mark(job.folder / "running with 4")
    job.nodes[1].kill()
    await_mark(job.folder / "running with 2")
    job.join(1)
    assert job.exit_codes() == [0, -signal.SIGKILL, 0], job.output
    results = job.returned()
    assert results == dict.fromkeys((0, 1, 4), ((0, 1, 4), results[0][1]))
