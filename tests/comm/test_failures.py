"""What survivors see when a rank dies, leaves, freezes or is only slow."""

import ctypes
import os
import signal
import time

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import await_mark, die, mark, until


def pending_and_later_raise(comm, victim):
    comm.barrier().wait()
    if comm.rank == victim:
        await_mark("called")
        die()
    x, out = np.full(400_000, comm.rank + 1.0), np.full(400_000, -1.0)
    # Survivors have different numbers of operations in flight, and must still meet in the sync.
    operations = [comm.all_reduce(x, out=out), *(comm.barrier() for _ in range(comm.rank))]
    mark("called")
    for operation in [*operations, comm.all_reduce(x, out=x), comm.broadcast(1, comm.rank)]:
        with pytest.raises(ac.MembershipChanged, match=f"rank {victim} was killed by SIGKILL") as e:
            operation.wait()
        assert e.value.lost == (victim,)
    with pytest.raises(ac.MembershipChanged):
        comm.all_gather(1).wait()
    assert (x == comm.rank + 1).all()
    assert (out == -1).all()
    assert comm.members == (0, 1, 2)
    assert comm.sync().wait() is None
    return comm.members, comm.index, comm.leader, set(comm.all_reduce(x).wait())


@pytest.mark.parametrize(
    ("victim", "expected"),
    [
        (2, {0: ((0, 1), 0, 0, {3}), 1: ((0, 1), 1, 0, {3})}),
        (0, {1: ((1, 2), 0, 1, {5}), 2: ((1, 2), 1, 1, {5})}),
    ],
)
def test_every_operation_raises_until_sync(jobs, victim, expected):
    job = jobs.start(pending_and_later_raise, 3, victim)
    assert job.results() == expected
    assert "replacing" not in job.output


def shrinking(comm):
    comm.barrier().wait()
    if comm.rank == 0:
        die()
    mean = comm.all_reduce(np.full(400_000, float(comm.rank)), "mean")
    assert (mean.wait() == 2).all()
    assert mean.contributors == (1, 2, 3)
    assert comm.all_gather(comm.rank).wait().tolist() == [1, 2, 3]
    assert comm.broadcast(comm.rank, 2).wait() == 2
    assert comm.all_reduce(np.array([1.0, 3]), "mean", codec="topk:k=1").wait().tolist() == [0, 3]
    comm.barrier().wait()
    assert comm.members == (0, 1, 2, 3)
    for operation in (comm.broadcast(None, 0), comm.barrier()):
        with pytest.raises(ac.MembershipChanged):
            operation.wait()
    comm.sync().wait()
    return comm.members, comm.all_reduce(1).wait()


def test_shrink_finishes_what_still_has_a_meaning(jobs):
    results = jobs.run(shrinking, 4, on_failure="shrink")
    assert results == dict.fromkeys((1, 2, 3), ((1, 2, 3), 3))


def dies_after_its_commit(comm, length):
    """Rank 1 is frozen inside the operation, while rank 0 commits it and dies."""
    x = np.full(length, comm.rank + 1.0)
    pids = comm.all_gather(os.getpid()).wait()
    if comm.rank == 1:
        operation = comm.all_reduce(x, out=x)
        mark("called")
    else:
        await_mark("called")
        os.kill(pids[1], signal.SIGSTOP)
        assert (comm.all_reduce(x).wait() == 3).all()
        mark("committed", pids[1])
        die()
    operation.wait()
    with pytest.raises(ac.MembershipChanged):
        comm.barrier().wait()
    return operation.contributors, set(x)


def test_an_operation_that_the_dead_rank_committed_is_rolled_forward(jobs):
    job = jobs.start(dies_after_its_commit, 2, 100, failure_timeout=60)
    frozen = int(await_mark(job.folder / "committed"))
    until(lambda: "rank 0 was killed" in job.output)
    os.kill(frozen, signal.SIGCONT)
    assert job.results() == {1: ((0, 1), {3})}


def uneven_work(comm):
    for batch in range(4 if comm.rank == 0 else 2):
        try:
            comm.all_reduce(1.0).wait()
        except ac.MembershipChanged as error:
            return batch, str(error)
    return None


def test_a_rank_with_more_batches_learns_that_the_other_left(jobs):
    batch, message = jobs.run(uneven_work, 2)[0]
    assert batch == 2
    assert "rank 1 left the job" in message


def dies_before_connecting():
    if os.environ["ACTORCOMM_RANK"] == "1":
        die()
    with ac.connect() as comm:
        with pytest.raises(ac.MembershipChanged):
            comm.barrier().wait()
        comm.sync().wait()
        return comm.members


def test_a_rank_that_dies_before_connecting_is_lost_like_any_other(jobs):
    assert jobs.run(dies_before_connecting, 3) == {0: (0, 2), 2: (0, 2)}


def one_is_absent(comm, how):
    comm.barrier().wait()
    if comm.rank == 2:
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif how == "forked" and os.fork():
            die()
        time.sleep(300)
    x = np.full(3, comm.rank + 1)
    with pytest.raises(ac.MembershipChanged) as caught:
        comm.all_reduce(x, out=x).wait()
    comm.sync().wait()
    assert comm.all_reduce(x).wait().tolist() == [3, 3, 3]
    return str(caught.value)


def test_a_frozen_rank_is_removed(jobs):
    for message in jobs.run(one_is_absent, 3, "frozen", failure_timeout=2).values():
        assert "rank 2 was removed for giving no sign of life for 2 s" in message


def test_a_death_is_noticed_although_a_forked_child_lives(jobs):
    for message in jobs.run(one_is_absent, 3, "forked", failure_timeout=300).values():
        assert "rank 2 was killed" in message


def test_a_stall_is_logged_once_and_ends_at_op_timeout(jobs):
    job = jobs.start(one_is_absent, 3, "asleep", op_timeout=6)
    for message in job.results().values():
        assert "rank 2 was removed for keeping all_reduce" in message
    assert job.output.count("all_reduce(int64 (3,), sum) has waited 3 s for rank 2") == 1


def holds_the_gil(comm):
    comm.barrier().wait()
    if comm.rank == 1:
        ctypes.PyDLL(None).sleep(10)
    return comm.all_reduce(1).wait()


def test_a_rank_that_holds_the_gil_for_ten_timeouts_is_not_dead(jobs):
    assert jobs.run(holds_the_gil, 2, failure_timeout=1) == {0: 2, 1: 2}


def broadcast_behind_a_sync(comm):
    comm.barrier().wait()
    if comm.rank == 0:
        await_mark("called")
        die()
    syncing, broadcast = comm.sync(), comm.broadcast(None, 0)
    mark("called")
    syncing.wait()
    with pytest.raises(ac.InvalidArgument, match=r"the members became \(1,.* after broadcast"):
        broadcast.wait()
    return comm.all_reduce(1).wait()


def test_a_root_that_an_earlier_sync_drops_is_refused(jobs):
    assert jobs.run(broadcast_behind_a_sync, 2) == {1: 1}
