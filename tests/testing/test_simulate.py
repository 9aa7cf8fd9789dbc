"""What `simulate` takes, gives and leaves behind."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.testing import (
    Freeze,
    Kill,
    Link,
    Network,
    SetLink,
    Stuck,
    inject,
    now,
    simulate,
    sleep,
)


def blocking(comm):
    return comm.all_reduce(comm.rank).wait()


async def awaiting(comm):
    return await comm.all_reduce(comm.rank)


def connecting():
    with ac.connect() as comm:
        return blocking(comm)


async def connecting_async():
    async with ac.connect() as comm:
        return await awaiting(comm)


def never_leaving():
    return blocking(ac.connect().__enter__())


def connecting_twice():
    connecting()
    return ac.run(connecting_async())


@pytest.mark.parametrize(
    "fn",
    [
        blocking,
        awaiting,
        connecting,
        connecting_async,
        never_leaving,
        connecting_twice,
        lambda comm: comm.all_reduce(comm.rank),
    ],
)
def test_every_kind_of_function(fn):
    result = simulate(fn, [2, 1, 1])
    assert result.values == {0: 6, 1: 6, 2: 6, 3: 6}
    assert (result.log, result.exit_code) == ((), 0)


def test_time_is_virtual():
    async def main():
        sleep(1e5)
        await asyncio.sleep(1e8)
        await asyncio.to_thread(sleep, 5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.1)
        return now()

    result = simulate(main, 2, time_limit=float("inf"))
    assert result.values[1] == pytest.approx(1e8 + 1e5 + 5.1, abs=1e-4)
    assert result.seconds == pytest.approx(result.values[1], abs=1e-3)


def test_polling_lets_the_clock_move():
    async def main(comm):
        sleep(comm.rank)
        operation = comm.barrier()
        while not operation.done():
            await asyncio.sleep(0)
        await operation
        return now()

    assert 1 < simulate(main, 2).values[0] < 1.1


def test_the_same_seed_gives_the_same_run():
    def run(seed):
        trace = []

        def main(comm):
            step = 0
            while (step := comm.sync(step).wait()) < 30:
                try:
                    operation = comm.all_reduce(np.full(999, 0.1 * comm.rank))
                    trace.append((comm.rank, operation.wait()[0], operation.algorithm, now()))
                    step += 1
                except ac.MembershipChanged:
                    trace.append((comm.rank, now()))
                sleep(0.01)

        return simulate(main, [2, 1, 2], faults=[Kill(1, during=20)], seed=seed), trace

    assert run(5) == run(5) != run(6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("connects", [False, True])
def test_the_first_exception_is_raised_with_its_traceback(connects, seed):
    def faulty(comm):
        if comm.rank == 2:
            raise KeyError("mine")
        comm.barrier().wait()

    def main():
        with ac.connect() as comm:
            faulty(comm)

    with pytest.raises(KeyError, match="mine") as caught:
        simulate(main if connects else faulty, [2, 1], seed=seed)
    assert traceback.extract_tb(caught.tb)[-1].name == "faulty"
    assert "simulated rank 2" in caught.value.__notes__[0]


def test_an_exit_code_is_reported():
    result = simulate(lambda comm: sys.exit(3 * comm.rank), 2)
    assert (result.values, result.exit_code) == ({0: None}, 3)


def test_ranks_that_wait_for_each_other_end_at_op_timeout():
    with pytest.raises(ac.MembershipChanged, match=r"keeping recv.* waiting 20 s \(op_timeout"):
        simulate(lambda comm: comm.recv(1 - comm.rank).wait(), 2, op_timeout=20)


@pytest.mark.parametrize("connects", [False, True])
def test_a_wait_without_end_says_where_it_is(connects):
    async def forgotten(*comm):
        await asyncio.Event().wait()

    fn = forgotten if connects else lambda: forgotten()
    with pytest.raises(Stuck, match=r"ranks 0, 1: waiting in forgotten at .*test_simulate.py:\d+"):
        simulate(fn, 2, time_limit=30)


def test_a_stall_is_logged_and_ends_at_op_timeout():
    def main(comm):
        sleep(1000 * (comm.rank == 1))
        return comm.all_reduce(1).wait()

    result = simulate(main, 3, on_failure="shrink", op_timeout=60)
    assert result.values == {0: 2, 2: 2}
    assert "has waited 5 s for rank 1" in result.log[0]
    assert result.seconds == pytest.approx(60, abs=2)


@pytest.mark.parametrize("spins", [False, True])
def test_ctrl_c_ends_every_thread(spins):
    async def main(comm):
        while True:
            await comm.barrier()
            if comm.rank == 1 and now() > 0.001:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                while spins:
                    pass
                await asyncio.sleep(1e9)

    before = threading.enumerate()
    with pytest.raises(KeyboardInterrupt):
        simulate(main, 3, time_limit=float("inf"), op_timeout=float("inf"))
    assert threading.enumerate() == before


def test_a_killed_rank_does_nothing_more():
    events = []

    async def main(comm):
        if comm.rank == 0:
            with pytest.raises(ac.MembershipChanged, match="rank 1 was killed by SIGKILL"):
                await comm.recv(1)
            return list(events)
        try:
            _never_awaited = comm.barrier()
            inject(Kill(1))
            events.append("went on")
        finally:
            events.append("cleaned up")
            await comm.send("last words", 0)
            events.append("sent")

    assert simulate(main, 2).values == {0: []}
    assert events == ["cleaned up"]
    gc.collect()  # Nothing of the dead rank's may warn.


def test_a_replacement_runs_the_function_again():
    def main(comm):
        step = 0
        while (step := comm.sync(step).wait()) < 10:
            sleep(1)
            step += 1
        return comm.joined_late, comm.members

    faults = [Kill(0, at=2.5), Kill(1, at=3.5), Kill(1, at=6.5)]
    result = simulate(main, 3, faults=faults, restarts=1)
    assert result.values == {0: (True, (0, 2)), 2: (False, (0, 2))}
    assert "rank 1 is not replaced: --restarts is 1" in result.log


@pytest.mark.parametrize(("seconds", "total", "ends_at"), [(2, 3, 2.5), (99, 2, 3.5)])
def test_a_frozen_rank_is_removed_after_failure_timeout(seconds, total, ends_at):
    def main(comm):
        operation = comm.all_reduce(1) if comm.rank == 1 else None
        sleep(1)
        return (operation or comm.all_reduce(1)).wait()

    faults = [Freeze(1, at=0.5, seconds=seconds)]
    result = simulate(main, 3, faults=faults, on_failure="shrink", failure_timeout=3)
    assert result.values[0] == total
    assert result.seconds == pytest.approx(ends_at, abs=0.01)
    assert any("failure_timeout" in line for line in result.log) == (total == 2)


@pytest.mark.parametrize(
    ("routes", "seconds"),
    [
        ({0: 1}, 0.001 + 0.1),
        ({0: 2}, 0.01 + 1),
        ({0: 2, 2: 0}, 0.01 + 1),
        ({0: 2, 1: 3}, 0.01 + 2),  # one way out
        ({2: 0, 3: 1}, 0.01 + 2),  # one way in
        ({2: 3}, 0.5 + 4),
    ],
)
def test_link_costs(routes, seconds):
    def main(comm):
        sleep(10 - now())
        sends = [comm.send(np.zeros(10**6, "u1"), routes[comm.rank])] if comm.rank in routes else []
        for receipt in [comm.recv(a) for a, b in routes.items() if b == comm.rank]:
            receipt.wait()
        took = now() - 10 if comm.rank in routes.values() else 0
        for send in sends:
            send.wait()
        sleep(20)
        return took

    links = {(2, 1): Link(0.5, 0.25e6)}
    network = Network(within=Link(0.001, 1e7), between=Link(0.01, 1e6), pairs=links)
    result = simulate(main, [2, 1, 1], network=network)
    assert max(result.values.values()) == pytest.approx(seconds, rel=1e-3)
    assert result.bytes_sent == pytest.approx(len(routes) * 1e6, rel=1e-3)
    assert result.bytes_between_nodes == (0 if routes == {0: 1} else result.bytes_sent)


def test_a_slow_transfer_is_no_stall():
    def main(comm):
        sleep(1)
        comm.all_reduce(np.zeros(1000), algorithm="ring").wait()
        (comm.recv(0) if comm.rank else comm.send(np.zeros(1000), 1)).wait()

    result = simulate(main, [1, 1], faults=[SetLink((0, 1), Link(0, 100), at=0.5)], op_timeout=10)
    assert (result.log, len(result.values)) == ((), 2)
    assert result.seconds > 160


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(blocking, 0), "ranks must be"),
        (lambda: simulate(blocking, []), "a job has 1 to"),
        (lambda: simulate(blocking, 10**9), "a job has 1 to"),
        (lambda: simulate(blocking, [2, 1.5]), "each node's count"),
        (lambda: simulate(3, blocking), "ranks must be"),
        (lambda: simulate(None, 2), "fn must be a function"),
        (lambda: simulate(lambda a, b: 0, 2), "comm or nothing"),
        (lambda: simulate(blocking, 2, restart=1), "'restart' is no option"),
        (lambda: simulate(blocking, 2, on_failure="x"), "on_failure must be"),
        (lambda: simulate(connecting, 2, op_timeout=5), "to its connect"),
        (lambda: simulate(blocking, 2, network=Link(1, 1)), "network must be"),
        (lambda: simulate(blocking, 2, faults=Kill(1)), "faults must be a list"),
        (lambda: simulate(blocking, 2, faults=[1]), "a fault must be"),
        (lambda: simulate(blocking, 2, faults=[Kill(2)]), "names no rank"),
        (lambda: simulate(blocking, 2, faults=[SetLink((0, 1), Link(1, 1))]), "no link"),
        (lambda: simulate(blocking, 2, network=Network(pairs={(0, 1): Link(1, 1)})), "no link"),
        (lambda: simulate(blocking, 2, time_limit=0), "time_limit must be"),
        (lambda: simulate(lambda: simulate(blocking, 1), 1), "inside a simulation"),
        (lambda: simulate(lambda: asyncio.run(connecting_async()), 2), "virtual clock"),
        (lambda: simulate(lambda comm: asyncio.run(awaiting(comm)), 2), "virtual clock"),
        (lambda: simulate(lambda: sleep(-1), 1), "seconds must be"),
        (lambda: Network(between=(1, 1)), "must be a Link"),
        (lambda: Network(within=Link(0, 0)), "bandwidth must be"),
        (lambda: Kill(0, during=0), "during must be"),
        (lambda: Freeze(0, at=float("nan")), "at must be"),
        (now, "only inside a rank"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ac.InvalidArgument, match=message):
        call()


def test_it_is_loaded_only_when_used():
    code = "import sys, actorcomm as ac; print('actorcomm.testing' in sys.modules, ac.testing.Kill)"
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"False <class")
