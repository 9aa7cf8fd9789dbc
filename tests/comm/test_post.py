"""`send` and `recv` on real ranks."""

import asyncio
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.comm import inbox
from tests.comm.conformance import assert_equal
from tests.comm.test_groups import TRANSPORTS, crashing
from tests.jobs import await_mark, die, mark, sync_until_size, until


def letter(rank, number, length=3):
    return np.arange(length, dtype=np.int32) + 1000 * number + 100 * rank


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def keeps_order_per_peer_and_tag(comm):
    others = [rank for rank in comm.members if rank != comm.rank]
    lengths = [0, 1, 70_000, 3, 300_000, 5] * 3
    calls = [(n, length, ("x", 7, "7")[n % 3]) for n, length in enumerate(lengths)]
    sends = [
        comm.send(letter(comm.rank, n, length), to, tag)
        for n, length, tag in calls
        for to in others
    ]
    for wanted in ("7", 7, "x"):
        for source in others:
            for n, length, tag in calls:
                if tag == wanted:
                    assert_equal(comm.recv(source, tag).wait(), letter(source, n, length))
    for send in sends:
        send.wait()


def takes_from_any_source(comm):
    for number in range(20):
        comm.send((comm.rank, number), 1).wait()
    if comm.rank == 1:
        got = {rank: [] for rank in comm.members}
        for receipt in [comm.recv() for _ in range(20 * comm.size)]:
            rank, number = receipt.wait()
            assert receipt.source == rank
            got[rank].append(number)
        assert got == {rank: [*range(20)] for rank in comm.members}


def carries_plain_values_and_copies(comm):
    values = [None, True, -3, 2.5, "é", b"\0", [], {"a": [letter(0, 1)], 2: None}, letter(0, 2)]
    for source, to in (neighbours(comm), (comm.rank, comm.rank)):
        for value in values:
            comm.send(value, to).wait()
            assert_equal(comm.recv(source).wait(), value)
        comm.send(x := letter(comm.rank, 0, 100_000), to).wait()
        x[:] = -1
        assert_equal(comm.recv(source).wait(), letter(source, 0, 100_000))


def lets_two_large_sends_face_each_other(comm):
    if comm.rank < 2:
        comm.send(letter(comm.rank, 0, 6_000_000), 1 - comm.rank).wait()
        assert_equal(comm.recv(1 - comm.rank).wait(), letter(1 - comm.rank, 0, 6_000_000))


def keeps_groups_apart(comm):
    source, to = neighbours(comm)
    with comm.group(comm.members) as group:
        group.send("group", to).wait()
        comm.send("job", to).wait()
        assert (comm.recv(source).wait(), group.recv(source).wait()) == ("job", "group")


def withdraws_an_abandoned_recv(comm):
    source, to = neighbours(comm)
    receipt = comm.recv(source)

    def interrupt():
        until(lambda: receipt._wakers, "the wait to begin")
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        receipt.wait()
    comm.barrier().wait()

    async def send():
        for number in range(100):
            await comm.send(number, to)
            await asyncio.sleep(number % 3 / 1000)

    async def receive():
        """Many a timeout comes just as its message does."""
        sending, got = asyncio.create_task(send()), []
        while len(got) < 100:
            try:
                async with asyncio.timeout(0.001):
                    got.append(await comm.recv(source))
            except TimeoutError:
                continue
        await sending
        return got

    assert ac.run(receive()) == [*range(100)]

    async def give_up_before_waiting():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comm.recv(source), 0)
        (task := asyncio.ensure_future(comm.recv(source))).cancel()
        await asyncio.wait([task])
        shielded = comm.recv(source)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(shielded), 0.001)
        await comm.barrier()
        return await asyncio.gather(asyncio.shield(shielded), comm.send("first", to))

    assert ac.run(give_up_before_waiting()) == ["first", None]


def holds_a_sender_back_at_the_limit(comm):
    for limit, value in (("MAX_MESSAGES_PER_SENDER", 5), ("MAX_BYTES_PER_SENDER", 2_000_000)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(inbox, limit, value)
            comm.barrier().wait()
            if comm.rank == 0:
                sends = [comm.send(letter(0, n, 100_000), 1) for n in range(12)]
                sends[4].wait()
                time.sleep(0.1)
                assert [send.done() for send in sends] == [True] * 5 + [False] * 7
            comm.barrier().wait()
            if comm.rank == 2:
                comm.send("not held back", 1).wait()
            elif comm.rank == 1:
                assert comm.recv(2).wait() == "not held back"
                for n in range(12):
                    assert_equal(comm.recv(0).wait(), letter(0, n, 100_000))
            else:
                assert [send.wait() for send in sends] == [None] * 12


def outlives_the_communicator_actor(comm):
    with crashing(comm):
        for _ in range(10):
            keeps_order_per_peer_and_tag(comm)


def is_not_disturbed_by_a_forked_child(comm):
    source, to = neighbours(comm)
    receipt = comm.recv(source)
    with warnings.catch_warnings(action="ignore"):  # about forking beside threads
        child = os.fork()
    if not child:
        refused = 0
        for call in (lambda: comm.send("child", to), comm.recv):
            try:
                call().wait()
            except ac.Disconnected:
                refused += 1
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    comm.send("parent", to).wait()
    assert receipt.wait() == "parent"


def refuses_bad_arguments(comm):
    for to, tag in ((3, 0), (-1, 0), (None, 0), (1.0, 0), (0, 1 << 63), (0, None), (0, "x" * 201)):
        with pytest.raises(ac.InvalidArgument):
            comm.send(1, to, tag)
    for call in (lambda: comm.send(object(), 0), lambda: comm.recv(3), lambda: comm.recv(0, 1.5)):
        with pytest.raises(ac.InvalidArgument):
            call()


def healthy(comm):
    for check in (
        keeps_order_per_peer_and_tag,
        takes_from_any_source,
        carries_plain_values_and_copies,
        lets_two_large_sends_face_each_other,
        keeps_groups_apart,
        withdraws_an_abandoned_recv,
        holds_a_sender_back_at_the_limit,
        outlives_the_communicator_actor,
        is_not_disturbed_by_a_forked_child,
        refuses_bad_arguments,
    ):
        check(comm)
        comm.barrier().wait()
    return comm.members


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_messages_in_a_healthy_job(jobs, transport):
    assert jobs.run(healthy, 3, transport=transport) == dict.fromkeys(range(3), (0, 1, 2))


def leaves_at_once():
    """First the receiver, right after its last recv. Then the sender, without a wait."""
    for number in range(18):
        with ac.connect() as comm:
            if comm.rank == number % 2:
                comm.send(letter(0, number, 10 ** (number % 6)), 1 - comm.rank).wait()
            else:
                assert_equal(comm.recv().wait(), letter(0, number, 10 ** (number % 6)))
    with ac.connect() as comm:
        if comm.rank == 0:
            sends = [comm.send(letter(0, number, 250_000), 1) for number in range(200)]
        else:
            until(lambda: comm._engine.standing.lost, "rank 0 to leave")
            for number in range(200):
                assert_equal(comm.recv(0).wait(), letter(0, number, 250_000))
            with pytest.raises(ac.MembershipChanged, match="rank 0 left the job"):
                comm.recv().wait()
            return None
    return sum(send.wait() is None for send in sends)


@pytest.mark.parametrize("ranks", [2, [1, 1]], ids=["one node", "two nodes"])
def test_leaving_loses_no_message(jobs, ranks):
    assert jobs.run(leaves_at_once, ranks) == {0: 200, 1: None}


def through_a_death(comm, on_failure):
    """Rank 2 dies, and is replaced."""
    if comm.joined_late:
        await_mark("sent")
    else:
        comm.sync("state").wait()
        other = 1 - comm.rank
        if comm.rank == 2:
            for text in ("last words", "never read"):
                comm.send(text, 0).wait()
            for rank in (0, 1):
                await_mark(f"waiting {rank}")
            die()
        comm.send("stale", other).wait()
        from_the_living = comm.recv(other, "never sent")
        from_the_dead = comm.recv(2, "never sent") if on_failure == "raise" else None
        mark(f"waiting {comm.rank}")
        if on_failure == "shrink":
            comm.barrier().wait()
            comm.send(comm.rank, other, "goes on").wait()
            assert comm.recv(other, "goes on").wait() == other
            assert comm.rank == 1 or comm.recv(2).wait() == "last words"
            comm.barrier().wait()
            from_the_dead = comm.recv(2, "never sent") if comm.rank else comm.send(1, 2)
        for operation in (from_the_dead, from_the_living):
            with pytest.raises(ac.MembershipChanged, match="rank 2 was killed"):
                operation.wait()
        for operation in (comm.recv(other), comm.send(1, other)):
            with pytest.raises(ac.MembershipChanged):
                operation.wait()
        comm.sync("state").wait()
        comm.send("fresh", other).wait()
        assert comm.recv().wait() == "fresh"
        comm.send("kept", other, "early").wait()
        pending = comm.recv(other, "late")
        mark("sent")
    sync_until_size(comm, "state", 3)
    if not comm.joined_late:
        comm.send("awaited", other, "late").wait()
        assert (comm.recv(other, "early").wait(), pending.wait()) == ("kept", "awaited")
    source, to = neighbours(comm)
    comm.send(("new", comm.rank), to).wait()
    assert comm.recv().wait() == ("new", source)
    comm.barrier().wait()
    return comm.joined_late


@pytest.mark.parametrize(("on_failure", "transport"), [("raise", "auto"), ("shrink", "tcp")])
def test_a_failure_drops_old_messages_and_an_admission_keeps_them(jobs, on_failure, transport):
    results = jobs.run(through_a_death, 3, on_failure, on_failure=on_failure, transport=transport)
    assert results == {0: False, 1: False, 2: True}


def test_a_recv_from_oneself_ends_at_op_timeout():
    with ac.connect(op_timeout=0.1) as comm, pytest.raises(ac.CallTimeout, match="got no message"):
        comm.recv(comm.rank).wait()


def test_a_recv_from_any_rank_says_that_it_waits(caplog):
    from actorcomm.testing import simulate

    def job(comm):
        for receipt in [comm.recv(tag=tag) for tag in range(3)]:
            with pytest.raises(ac.CallTimeout, match="got no message in 60 s"):
                receipt.wait()

    assert simulate(job, 1, op_timeout=60).seconds == pytest.approx(60, abs=0.1)
    said = [line.partition(") ")[2] for line in caplog.messages]
    assert said == ["has waited 5 s for any rank", "has waited 20 s for any rank"]
