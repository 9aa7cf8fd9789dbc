"""Small all-reduces that are issued together go as one exchange, and nobody can tell."""

import math
import threading
import time

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.comm.exchanges import fixed, nothing_but
from actorcomm.comm.procedure import Pending
from actorcomm.schedules import planner


def exchanges(comm):
    return comm._channel._progress().committed


def queue_on_all(comm, calls):
    """They wait behind an operation that holds the worker until all of them are queued."""
    queued = threading.Event()

    def hold(party):
        queued.wait()
        yield fixed(party, "a gate", nothing_but(None))

    gate = comm._channel.submit(Pending(ac.Operation("a gate"), hold))
    operations = [call() for call in calls]
    queued.set()
    gate.wait()
    return operations


def issued_together(comm):
    planner.FIRST_SURVEY_AFTER_S = math.inf  # On a busy machine, a survey would add its exchanges.
    me = comm.rank
    inputs = [np.arange(n % 7 + 1.0) * (me + 1) + n for n in range(300)]
    calls = [
        lambda x=x, n=n: comm.all_reduce(x, out=x if n % 2 else None) for n, x in enumerate(inputs)
    ]
    before = exchanges(comm)
    operations = queue_on_all(comm, calls)
    for n, operation in enumerate(operations):
        assert operation.wait().tolist() == (np.arange(n % 7 + 1.0) * 3 + 2 * n).tolist()
        assert (operation.wait() is inputs[n]) == bool(n % 2)
        assert operation.contributors == (0, 1)
    assert sum(op.bytes_sent for op in operations) == pytest.approx(
        sum(x.nbytes for x in inputs), 0.01
    )
    assert exchanges(comm) - before <= 5

    x = np.ones(2)
    mixed = [
        *[lambda: comm.all_reduce(x, out=x)] * 3,  # Each needs the one before.
        lambda: comm.all_reduce(me + 1.0),
        lambda: comm.all_reduce(np.ones(2 + me)),
        lambda: comm.all_reduce(me + 2.0),
        lambda: comm.all_reduce(me + 3.0, "max"),
        lambda: comm.all_reduce(me + 4),
        lambda: comm.all_reduce(x, out=x),
        lambda: comm.all_reduce(x[1:]),
    ]
    operations = queue_on_all(comm, mixed)
    with pytest.raises(ac.Mismatch, match=r"\(2,\).*\(3,\)"):
        operations.pop(4).wait()
    assert [operation.wait() for operation in operations][3:7] == [3.0, 5.0, 4.0, 9]
    assert (x.tolist(), operations[-1].wait().tolist()) == ([16, 16], [32])

    # One member waits for each, so the other's queue is always the longer.
    totals = [comm.all_reduce(n + 1) if me else comm.all_reduce(n).wait() for n in range(100)]
    assert [total.wait() if me else total for total in totals] == list(range(1, 200, 2))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_small_all_reduces_are_fused(jobs, transport):
    assert len(jobs.run(issued_together, 2, transport=transport)) == 2


def beside_a_busy_caller(comm):
    inputs = [np.full(1_000_000, float(n + comm.rank)) for n in range(4)]
    operations = [comm.all_reduce(x) for x in inputs] + [comm.all_gather(inputs[0])]
    deadline = time.monotonic() + 60
    while not all(operation.done() for operation in operations):  # It waits for none of them.
        assert time.monotonic() < deadline
    return [operation.wait().max() for operation in operations]


def test_operations_progress_while_the_caller_computes(jobs):
    assert jobs.run(beside_a_busy_caller, [1, 1]) == {rank: [1, 3, 5, 7, 1] for rank in (0, 1)}
