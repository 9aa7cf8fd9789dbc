"""`transport="mpi"`, under mpiexec. The conformance test has a setting for it too."""

import os
import pickle
import random
import time

import numpy as np
import pytest

import actorcomm as ac
from tests.jobs import MPI_ON_LOOPBACK
from tests.transports import libraries


def beside_the_users_own_calls():
    from mpi4py import MPI

    from actorcomm.transports import mpi

    world = MPI.COMM_WORLD
    receipt = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    MPI.pickle.__init__(pickle.dumps, lambda _: pytest.fail("something was unpickled"))
    with ac.connect(transport="mpi") as comm:
        assert (comm.rank, comm.size) == (world.rank, world.size)
        libraries.check_all(comm, "mpi")
    mpi.MAX_COUNT = 700  # as if the arrays were too long for a C int
    with ac.connect(transport="mpi") as comm:
        libraries.check_every_collective(comm, "mpi")
    MPI.pickle.__init__(pickle.dumps, pickle.loads)
    world.send(world.rank, (world.rank + 1) % world.size)
    return receipt.wait()


def test_mpi_carries_all_in_one_connect_after_another(jobs):
    job = jobs.prepare(beside_the_users_own_calls)
    job.mpiexec(3)
    assert job.results() == {0: 2, 1: 0, 2: 1}
    assert job.output == ""


def leave_while_the_others_work(rounds):
    """A view change cuts calls and the making of cliques short, and MPI can cancel neither."""
    for number in range(rounds):
        with ac.connect(transport="mpi", on_failure="shrink") as comm:
            comm.barrier().wait()
            if comm.rank == 2:
                time.sleep(random.Random(number).random() * 0.02)
                continue
            with comm.group([0, 1]) as pair:
                for step in range(10):
                    x = np.arange(20_000) * (comm.rank + 1) + step
                    assert (pair.all_reduce(x).wait() == np.arange(20_000) * 3 + 2 * step).all()
    return rounds


def test_a_rank_that_leaves_disturbs_no_result(jobs):
    job = jobs.prepare(leave_while_the_others_work, 8)
    job.mpiexec(3)
    assert job.results() == dict.fromkeys(range(3), 8)


@pytest.mark.parametrize(
    ("hidden", "environment", "expected"),
    [
        ("", {}, "[0 1 2]"),
        ("mpi4py", {}, "not installed. Run `pip install '.[mpi]'`"),
        ("", {"MPI4PY_LIBMPI": os.devnull}, "no MPI library that it can use"),
        ("", {"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "needs MPI_THREAD_MULTIPLE"),
        ("", {"SLURM_STEP_NUM_TASKS": "4"}, "but MPI sees only this one"),
        ("", {"ACTORCOMM_NODE": "any"}, "Start the job with `mpiexec -n N python SCRIPT`"),
    ],
    ids=["alone", "no mpi4py", "no MPI", "no threads", "no common world", "actorcomm run"],
)
def test_without_mpiexec(hidden, environment, expected):
    assert expected in libraries.run_alone("mpi", hidden, **environment, **MPI_ON_LOOPBACK)
