"""Waiting, not waiting, and giving up on waiting."""

import asyncio
import gc
import signal
import threading
import warnings

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.comm import sequencer
from tests.jobs import await_mark, mark, until

LENGTHS = [3, 400_000]  # for the caller's thread, and for the communicator's


async def many_in_flight(comm):
    inputs = [np.full(LENGTHS[n % 50 == 0], float(n * (comm.rank + 1))) for n in range(500)]
    operations = [comm.all_reduce(x, out=x) for x in inputs]
    if comm.rank == 0:
        await asyncio.gather(*operations)
    else:
        for operation in reversed(operations):
            await operation
    assert all((x == 6 * n).all() for n, x in enumerate(inputs))
    assert all(operation.done() for operation in operations)
    return operations[0].contributors, operations[0].bytes_sent, operations[1].bytes_sent


def test_operations_commit_in_the_order_of_their_calls(jobs):
    assert jobs.run(many_in_flight, 3) == dict.fromkeys(range(3), ((0, 1, 2), 3_200_000, 24))


def without_waiting(comm):
    for length in LENGTHS:
        x = np.ones(length)
        if comm.rank == 1:
            await_mark(f"called {length}")
        operation = comm.all_reduce(x, out=x)
        if comm.rank == 0:
            assert not operation.done()
            assert (x == 1).all()
            mark(f"called {length}")
        until(operation.done)
        assert (x == 2).all()
        assert operation.wait() is x


def test_a_call_returns_at_once_and_finishes_by_itself(jobs):
    assert len(jobs.run(without_waiting, 2)) == 2


async def cancelled(comm):
    x = np.ones(3)
    if comm.rank == 1:
        await_mark("cancelled")
    operation = comm.all_reduce(x, out=x)
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(operation, 0.05)
        mark("cancelled")
    return (await comm.all_reduce(10)), (await operation).tolist()


def test_cancelling_abandons_the_wait_but_not_the_operation(jobs):
    assert jobs.run(cancelled, 2) == dict.fromkeys(range(2), (20, [2, 2, 2]))


def interrupted(comm):
    """Rank 0 gets a Ctrl-C while it spins in the call, or later while it sleeps in the wait."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    warnings.filterwarnings("ignore", "nobody waited")
    comm.all_reduce(np.ones(3)).wait()
    for turn, delay in enumerate([150e-6, 250e-6, 500e-6, 1e-3, 1.1e-3, 0.02] * 5):
        x = np.ones(3)
        if comm.rank == 0:
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                comm.all_reduce(x, out=x).wait()
            except KeyboardInterrupt:
                # On a loaded machine the signal can come before the call has begun.
                mark(f"turn {turn}", "began" if comm._engine.newest() else "")
        elif await_mark(f"turn {turn}"):
            comm.all_reduce(x, out=x).wait()
        assert comm.all_reduce(turn).wait() == 2 * turn
        assert (x == (2 if await_mark(f"turn {turn}") else 1)).all()


def test_ctrl_c_abandons_the_wait_but_not_the_operation(jobs):
    assert len(jobs.run(interrupted, 2)) == 2


def interrupted_in_a_shortcut(comm):
    def broadcast(length):
        return comm.broadcast(np.ones(length) if comm.rank == 0 else None, 0)

    def interrupting_bind(*move):
        del transport.bind

        def attempt(*arrays):
            comm._channel._party.directs.clear()
            transport.bind(*move)(*arrays)
            raise KeyboardInterrupt

        return attempt

    comm.barrier().wait()
    while not comm.all_reduce(bool(comm._channel._party.shortcuts), "min").wait():
        broadcast(4).wait()
    # Behind a pending call, this one changes the guess and leaves the shortcut as it was.
    for operation in (comm.all_reduce([np.ones(1 << 19)]), broadcast(1 << 17)):
        operation.wait()
    if comm.rank == 0:
        await_mark("interrupted")
        broadcast(4).wait()
    else:
        transport = comm._channel._transport
        transport.bind = interrupting_bind
        comm._channel._party.directs.clear()
        with pytest.raises(KeyboardInterrupt):
            broadcast(4)
        mark("interrupted")
    return [comm.all_reduce(10 + n).wait() for n in range(3)]


def test_ctrl_c_in_an_outdated_shortcut_harms_no_later_operation(jobs):
    assert jobs.run(interrupted_in_a_shortcut, 2) == {0: [20, 22, 24], 1: [20, 22, 24]}


def leaves_early(comm):
    if comm.rank == 1:
        await_mark("called")
    totals = [np.full(400_000, float(n)) for n in range(20)]
    warnings.filterwarnings("ignore", "nobody waited")
    for total in totals:
        comm.all_reduce(total, out=total)
    mark("called")
    return totals


def test_leaving_waits_for_pending_operations(jobs):
    for totals in jobs.run(leaves_early, 2).values():
        assert [set(total[::1000]) for total in totals] == [{2.0 * n} for n in range(20)]


def past_the_limit(comm):
    sequencer.MAX_PENDING = 4
    if comm.rank == 0:
        threading.Timer(0.2, mark, ["go"]).start()
    else:
        await_mark("go")
    operations = [comm.all_reduce(n) for n in range(5)]
    assert operations[0].done() or comm.rank == 1  # Its queue may never have been full.
    return [operation.wait() for operation in operations]


def test_a_call_past_the_limit_waits_for_the_oldest(jobs):
    assert jobs.run(past_the_limit, 2) == {0: [0, 2, 4, 6, 8], 1: [0, 2, 4, 6, 8]}


async def test_await_yields_once_even_when_done():
    async with ac.connect() as comm:
        await comm.barrier()
        operation = comm.barrier()
        assert operation.done()
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, 1)
        await operation
        assert turns


def test_an_operation_that_nobody_waits_for_warns():
    with ac.connect() as comm:
        comm.barrier().wait()
        with pytest.warns(RuntimeWarning, match="nobody waited for all_reduce"):
            comm.all_reduce(1), gc.collect()


def test_gathering_a_dict_names_the_call_that_can():
    with ac.connect() as comm:
        for call in (comm.all_gather, lambda x: comm.gather(x, 0)):
            with pytest.raises(ac.InvalidArgument, match="use all_gather_list"):
                call({"loss": 1.0})
