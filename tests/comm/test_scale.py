"""Many ranks, and very large arrays."""

import numpy as np
import psutil
import pytest

from actorcomm.arrays import values
from actorcomm.schedules.algorithms import Choice, schedule
from actorcomm.schedules.pattern import Kind, Pattern
from actorcomm.schedules.program import Code, encode
from actorcomm.schedules.topology import Layout

HUGE = 2**31 + 5
MARKS = [0, 2**31 - 1, 2**31, HUGE - 1]


def crowd(comm):
    for length, algorithm in [(3, "auto"), (300_000, "auto"), (100, "tree"), (100, "torus")]:
        x = np.arange(length) + comm.rank
        total = comm.all_reduce(x, algorithm=algorithm).wait()
        assert (total == 64 * np.arange(length) + sum(range(64))).all()
    assert comm.all_gather(comm.rank).wait().tolist() == list(range(64))
    descriptors = psutil.Process().num_fds()
    comm.barrier().wait()
    return descriptors


def test_64_ranks_start_and_reduce(jobs):
    descriptors = jobs.run(crowd, 64, failure_timeout=60)
    assert len(descriptors) == 64
    assert max(descriptors.values()) < 100


def test_a_length_of_more_than_32_bits_stays_whole_in_outlines_and_programs():
    x = np.broadcast_to(np.uint8(0), (2**32 + 5,))
    assert values.reader(values.outline_of(x, "x")).nbytes == len(x)
    choice = Choice("linear", Layout.of([0, 1], range(2)), 1 << 40)
    code = encode(schedule(Pattern(Kind.ALL_GATHER, (len(x), 0)), choice, 0, 0))
    steps = np.frombuffer(code, np.int64).reshape(-1, 6)
    assert steps[steps[:, 0] == Code.SEND, -1].sum() == len(x)


def huge(comm):
    def marked(factor):
        array = np.zeros(HUGE, np.uint8)
        array[MARKS] = np.arange(1, 5) * factor
        return array

    def check(array, factor):
        assert (len(array), np.count_nonzero(array)) == (HUGE, len(MARKS))
        assert array[MARKS].tolist() == [factor, 2 * factor, 3 * factor, 4 * factor]

    x = marked(comm.rank + 1)
    check(comm.broadcast(x if comm.rank else None, 1).wait(), 2)
    part = comm.scatter([x[:1], x], 0).wait()
    if comm.rank:
        check(part, 1)
        del part
        check(comm.recv(0).wait(), 1)
    else:
        comm.send(x, 1).wait()
    check(comm.all_reduce(x, out=x).wait(), 3)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_array_of_more_than_2_gib(jobs, request, transport):
    if not request.config.getoption("huge"):
        pytest.skip("it takes 10 GB of memory; pass --huge")
    assert len(jobs.start(huge, 2, transport=transport).results(timeout=170)) == 2
