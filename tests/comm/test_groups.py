"""Groups on real ranks: their orders, their upkeep, and what a loss does to them."""

import asyncio
import contextlib
import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import actorcomm as ac
from tests.jobs import await_mark, die, mark, sync_until_size, until

TRANSPORTS = ["auto", "tcp"]
PAIRS = [(0, 1), (2, 1), (2, 0), (3, 1, 0)]


def data(rank, step=0, length=5):
    return (np.arange(length) + step + 1.0) * 2**rank


def sums(group, steps, length=5):
    for step in range(steps):
        total = group.all_reduce(data(group.rank, step, length)).wait()
        assert np.array_equal(total, sum(data(rank, step, length) for rank in group.members))


def own_groups(comm):
    """In an order that differs by rank."""
    groups = [comm.group(ranks) for ranks in PAIRS if comm.rank in ranks]
    return random.Random(comm.rank).sample(groups, len(groups))


@contextlib.contextmanager
def crashing(comm):
    """Kills the communicator actor again and again."""
    done = threading.Event()

    def crash():
        while not done.wait(random.uniform(0.001, 0.005)):
            comm.tree["communicator"].kill()

    with ThreadPoolExecutor() as threads:
        crasher = threads.submit(crash)
        try:
            yield
        finally:
            done.set()
        crasher.result()


def keeps_the_order_of_its_ranks(comm):
    if comm.rank == 2:
        return
    with comm.group(np.array([3, 0, 1])) as group:
        assert (group.members, group.leader, group.size) == ((3, 0, 1), 3, 3)
        assert (group.rank, group.members[group.index]) == (comm.rank, comm.rank)
        gathered = group.all_gather(comm.rank)
        assert (gathered.wait().tolist(), gathered.contributors) == ([3, 0, 1], (3, 0, 1))
        assert group.scatter(["a", "b", "c"], root=0).wait() == "abc"[group.index]
        assert group.reduce_scatter(np.arange(3)).wait().tolist() == [3 * group.index]


def overlaps_without_deadlock(comm):
    groups = own_groups(comm)
    with ThreadPoolExecutor(len(groups)) as threads:
        list(threads.map(lambda group: sums(group, 20, 40_000), groups))

    async def add(group):
        for step in range(20):
            assert (
                await group.all_reduce(comm.rank + step) == sum(group.members) + step * group.size
            )

    async def add_all():
        await asyncio.gather(*map(add, groups))

    ac.run(add_all())
    for group in groups:
        group.close()


def has_an_order_apart_from_its_twin(comm):
    with comm.group(comm.members) as first, comm.group(comm.members) as second:
        calls = [lambda: first.all_reduce(comm.rank), lambda: second.all_gather(comm.rank)]
        order = (0, 1) if comm.rank % 2 else (1, 0)
        started = {place: calls[place]() for place in order}
        assert (started[0].wait(), started[1].wait().tolist()) == (6, [0, 1, 2, 3])


def works_in_the_background(comm):
    with comm.group(comm.members) as group, ThreadPoolExecutor() as threads:
        saving = threads.submit(sums, group, 30, 200_000)
        for step in range(30):
            assert comm.sync({"step": step}).wait() == {"step": step}
            sums(comm, 1)
        saving.result()


def keeps_a_mismatch_to_itself(comm):
    if comm.rank in (1, 2):
        with comm.group([2, 1]) as group:
            with pytest.raises(ac.Mismatch, match=r"rank 2 called .*\(2,\).* but rank 1 .*\(1,\)"):
                group.all_reduce(np.ones(comm.rank)).wait()
            with pytest.raises(ac.InvalidArgument if comm.rank == 1 else ac.Mismatch):
                group.broadcast(1, root=0 if comm.rank == 1 else 2).wait()
            sums(group, 1)


def outlives_the_communicator_actor(comm):
    with crashing(comm):
        overlaps_without_deadlock(comm)


def refuses_bad_arguments(comm):
    me, other = comm.rank, (comm.rank + 1) % comm.size
    for ranks in (me, None, [], [other], [me, me], [me, 9], [me, -1], [me, 1.5], [me, True], "01"):
        with pytest.raises(ac.InvalidArgument):
            comm.group(ranks)
    with pytest.raises(ac.InvalidArgument, match="only a group"):
        comm.close()
    with comm.group([me]) as alone:
        with pytest.raises(ac.InvalidArgument, match="of the whole job"):
            alone.sync()
        with pytest.raises(ac.InvalidArgument, match="not a member"):
            alone.send(1, other)
        pending = alone.all_reduce(data(me, 0, 400_000))
    assert np.array_equal(pending.wait(), data(me, 0, 400_000))
    with comm.group([me]):
        alone.close()
        for call in (alone.barrier, alone.recv, lambda: alone.all_gather(1)):
            with pytest.raises(ac.InvalidArgument, match="closed"):
                call()


def leaves_nothing_when_closed(comm):
    def reopen(times, most_threads):
        for _ in range(times):
            with comm.group([3, 2, 1, 0]) as group:
                sums(group, 1, 200_000)
                assert group.all_reduce(1, algorithm="ring").wait() == 4
        with comm.group([3, 2, 1, 0]) as group:
            sums(group, 1)
            comm.barrier().wait()
            gc.collect()
            process = psutil.Process()
            until(lambda: process.num_threads() <= most_threads, "closed groups' workers to end")
            usage = process.num_fds(), process.parent().num_fds(), process.num_threads()
            comm.barrier().wait()
            return *usage, process.memory_info().rss >> 20

    before = reopen(3, 100)
    after = reopen(25, before[2])
    assert (np.subtract(after, before) <= (4, 4, 0, 20)).all(), (before, after)


def healthy(comm):
    for check in (
        leaves_nothing_when_closed,
        keeps_the_order_of_its_ranks,
        overlaps_without_deadlock,
        has_an_order_apart_from_its_twin,
        works_in_the_background,
        keeps_a_mismatch_to_itself,
        outlives_the_communicator_actor,
        refuses_bad_arguments,
    ):
        check(comm)
        sums(comm, 1)
    return comm.members


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_groups_in_a_healthy_job(jobs, transport):
    assert jobs.run(healthy, 4, transport=transport) == dict.fromkeys(range(4), (0, 1, 2, 3))


def through_a_replacement(comm, on_failure):
    """Rank 2 dies. It is in `wide`, but not in `narrow`."""
    wide = comm.group([2, 0, 1])
    narrow = comm.group([1, 0]) if comm.rank != 2 else None
    if comm.joined_late:
        with pytest.raises(ac.InvalidArgument, match="first operation must be sync"):
            wide.barrier()
        await_mark("shrunk")
    else:
        comm.sync("state").wait()
        sums(wide, 1)
        if comm.rank == 2:
            die()
        if on_failure == "shrink":
            assert wide.all_gather(comm.rank).wait().tolist() == [0, 1]
            sums(narrow, 2)
        with pytest.raises(ac.MembershipChanged, match="rank 2 was killed"):
            wide.all_to_all([1, 2, 3]).wait()
        for among in (narrow, comm):
            with pytest.raises(ac.MembershipChanged):
                among.barrier().wait()
        assert wide.members == (2, 0, 1)
        comm.sync("state").wait()
        assert (wide.members, wide.index) == ((0, 1), comm.rank)
        assert wide.all_to_all([comm.rank] * 2).wait() == [0, 1]
        sums(narrow, 2)
        mark("shrunk")
    sync_until_size(comm, "state", 3)
    sums(wide, 2, 200_000)
    comm.barrier().wait()
    return wide.members


@pytest.mark.parametrize(("on_failure", "transport"), [("raise", "tcp"), ("shrink", "auto")])
def test_a_group_outlives_a_death_and_a_replacement(jobs, on_failure, transport):
    options = {"on_failure": on_failure, "transport": transport}
    results = jobs.run(through_a_replacement, 3, on_failure, **options)
    assert results == dict.fromkeys(range(3), (2, 0, 1))


def pending_across_an_admission(comm):
    group, earlier = comm.group([0, 1, 2]), []
    if not comm.joined_late:
        comm.sync("state").wait()
        if comm.rank == 2:
            die()
        until(lambda: comm._engine.waiting_doors, "the replacement's knock")
        earlier = [group.all_gather(comm.rank + step) for step in range(2000)]
    sync_until_size(comm, "state", 3)
    later = group.all_gather(-comm.rank)
    for step, operation in enumerate(earlier):
        assert operation.wait().tolist() == [step, step + 1]
    return later.wait().tolist()


def test_a_newcomer_takes_no_part_in_calls_from_before_its_sync(jobs):
    results = jobs.run(pending_across_an_admission, 3, on_failure="shrink")
    assert results == {rank: [0, -1, -2] for rank in range(3)}


def crashes_as_a_view_begins(comm):
    """Rank 0's new actor resumes the barrier, and is then told of the same view again."""
    engine, install = comm._engine, comm._engine.install

    def install_and_crash(message):
        engine.install = install
        install(message)
        comm.tree["communicator"].kill()
        time.sleep(0.2)
        mark("crashed")

    comm.barrier().wait()
    if comm.rank:
        await_mark("crashed" if comm.rank == 1 else "called")
        die()
    engine.install, barrier = install_and_crash, comm.barrier()
    mark("called")
    barrier.wait()
    return barrier.contributors


def test_a_restarted_communicator_hears_of_a_death_while_an_operation_waits(jobs):
    assert jobs.run(crashes_as_a_view_begins, 3, on_failure="shrink") == {0: (0,)}


def one_leaves_early(comm):
    pair = comm.group([0, 1]) if comm.rank < 2 else None
    wide = comm.group([0, 1, 2])
    sums(wide, 1)
    if comm.rank == 2:
        return None
    until(lambda: comm._engine.standing.lost, "rank 2 to leave")
    sums(pair, 3)
    comm.send(comm.rank, 1 - comm.rank).wait()
    assert comm.recv().wait() == 1 - comm.rank
    pair.barrier().wait()
    for among in (wide, pair, comm):
        with pytest.raises(ac.MembershipChanged, match="rank 2 left the job"):
            among.barrier().wait()
    comm.sync().wait()
    sums(wide, 1)
    return wide.members


def test_a_rank_that_leaves_in_good_order_breaks_only_what_needs_it(jobs):
    assert jobs.run(one_leaves_early, 3) == {0: (0, 1), 1: (0, 1), 2: None}
