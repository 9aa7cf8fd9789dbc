"""Nodes that adopt the ranks of mpiexec. However the job ends, nothing of it remains."""

import contextlib
import fcntl
import glob
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import actorcomm as ac
from tests.jobs import await_mark, mark, until
from tests.node.test_cleanup import is_gone
from tests.transports.libraries import check_every_collective

# Like srun, mpiexec then lets the others run on when a rank dies.
CARELESS = "-disable-auto-cleanup"


def is_lifeline(fd):
    with contextlib.suppress(OSError):
        return fcntl.fcntl(fd, fcntl.F_GETSIG) == signal.SIGKILL


def target_of(link):
    with contextlib.suppress(OSError):  # A node may have closed it since it was listed.
        return os.readlink(link)


def own_node():
    """The one that holds the other end of the pipe by which this rank would be killed."""
    [pipe] = (os.readlink(f"/proc/self/fd/{fd}") for fd in range(256) if is_lifeline(fd))
    for process in psutil.process_iter(["cmdline"]):
        is_node = "actorcomm.node.embedded" in (process.info["cmdline"] or ())
        if is_node and pipe in map(target_of, glob.glob(f"/proc/{process.pid}/fd/*")):
            return process.pid
    raise AssertionError("no node holds this rank's lifeline")


def work(fault):
    haste = {"failure_timeout": 1.5} if fault == "SIGSTOP" else {}
    with ac.connect(transport="mpi", on_failure="shrink", **haste) as comm:
        comm.all_reduce(np.ones(9)).wait()
        mark(f"running {comm.rank}", f"{os.getpid()} {own_node()}")
        await_mark("watched")
        if comm.rank == 1 and fault == "exception":
            raise ValueError("a bad batch")
        if comm.rank == 1 and fault in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, fault))
        while True:
            comm.all_reduce(np.ones(100_000)).wait()


def start(jobs, fault):
    job, family = jobs.prepare(work, fault), set()
    job.mpiexec(2, CARELESS)
    for rank in range(2):
        family |= {*map(int, await_mark(job.folder / f"running {rank}").split())}
    family = [*map(psutil.Process, family)]
    mark(job.folder / "watched")
    return job, family


def await_the_end_of(family):
    until(lambda: all(map(is_gone, family)), "the ranks and their nodes to end")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("exception", 'raise ValueError("a bad batch")'),
        ("SIGKILL", "rank 1 has died"),
        ("SIGSTOP", "rank 1 was removed for giving no sign of life"),
    ],
)
def test_one_ranks_failure_ends_the_job(jobs, fault, words):
    job, family = start(jobs, fault)
    assert job.exit_code() != 0
    assert words in job.output
    await_the_end_of(family)


def fail_early():
    if os.environ["PMI_RANK"] == "1":
        raise ValueError("no such data")
    with ac.connect(transport="mpi"):
        pass


def test_an_exception_before_connect_ends_the_job(jobs):
    job = jobs.prepare(fail_early)
    job.mpiexec(2)
    assert job.exit_code() != 0
    assert "ValueError: no such data" in job.output


@pytest.mark.parametrize("victim", ["mpiexec", "node"])
def test_a_kill_from_outside_ends_the_job(jobs, victim):
    job, family = start(jobs, None)
    [node] = [each for each in family if "actorcomm.node.embedded" in each.cmdline()]
    (node if victim == "node" else job.node).kill()
    assert job.exit_code() != 0
    await_the_end_of(family)


def locate(comm):
    check_every_collective(comm, "mpi")
    return comm.rank, own_node()


def test_ranks_keep_their_numbers_across_hosts(jobs, network):
    a, b = network(2)
    results = jobs.run(locate, 4, transport="mpi", hosts=[a, a, b, a])
    assert [rank for rank, _ in results.values()] == list(results) == [0, 1, 2, 3]
    nodes = [node for _, node in results.values()]
    assert [nodes.index(node) for node in nodes] == [0, 0, 2, 3]
    until(lambda: not any(Path(f"/proc/{pid}/fd/2").exists() for pid in nodes), "the nodes to end")
