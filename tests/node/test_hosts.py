"""Jobs of several nodes: what happens to ranks, and to nodes, once they run."""

import os
import signal
import sys
import time

import psutil
import pytest

from tests.jobs import await_mark, die, mark, sync_until_size, until
from tests.node.test_cleanup import is_gone

QUICK = ["--node-timeout", 3]


def describes_itself(comm):
    view = until(lambda: comm._engine.standing.view)
    mark(f"saw {comm.rank}")
    for rank in comm.members:
        await_mark(f"saw {rank}")
    return (comm.members, view.nodes), os.environ["OMP_NUM_THREADS"]


def test_nodes_form_one_job_and_number_their_ranks_in_turn(jobs, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = jobs.start(describes_itself, [2, 1])
    views, threads = zip(*job.results().values(), strict=True)
    assert views == (((0, 1, 2), (0, 0, 1)),) * 3
    cores = len(os.sched_getaffinity(0))
    assert [int(count) for count in threads] == [max(1, cores // 2)] * 2 + [cores]
    assert "waiting for more nodes: the job has 2 of 3 ranks" in job.node.output


def is_replaced_once(comm):
    state = comm.sync({"from": os.getpid()}).wait()
    if comm.rank == 1 and not comm.joined_late:
        die()
    if not comm.joined_late:
        sync_until_size(comm, state, 2)
    return state["from"], os.getppid()


def test_a_rank_is_replaced_on_its_own_node_by_a_founder_without_ranks(jobs):
    job = jobs.start(is_replaced_once, [0, 2])
    survivor, replacement = job.results().values()
    assert survivor == replacement
    assert replacement[1] == job.nodes[1].pid
    assert all("replacing rank 1 (restart 1 of 3)" in node.output for node in job.nodes)


def only_the_first_works(comm):
    """Rank 0 gets through its barrier once the others are out."""
    mark(f"running {comm.rank}", os.getpid())
    if comm.rank:
        time.sleep(200)
    await_mark("go")
    comm.barrier().wait()
    comm.sync().wait()
    return comm.members


def start(jobs, counts, **options):
    job = jobs.start(only_the_first_works, counts, on_failure="shrink", **options)
    pids = [int(await_mark(job.folder / f"running {rank}")) for rank in range(sum(counts))]
    mark(job.folder / "go")
    return job, [psutil.Process(pid) for pid in pids]


def test_a_rank_on_another_node_is_named_in_a_stall_and_removed_at_op_timeout(jobs):
    job, _ = start(jobs, [1, 1], op_timeout=0.5)
    assert job.results() == {0: (0,)}
    assert all("rank 1 was removed for keeping barrier" in node.output for node in job.nodes)
    assert "s for rank 1" in job.nodes[1].output


def test_the_job_goes_on_without_nodes_that_are_killed_frozen_or_told_to_stop(jobs):
    job, ranks = start(jobs, [1, 1, 1, 1], flags=QUICK)
    numbers = (signal.SIGKILL, signal.SIGSTOP, signal.SIGINT)
    for node, number in zip(job.nodes[1:], numbers, strict=True):
        node.send_signal(number)
    assert job.exit_codes() == [0, -9, -9, 130], job.output
    assert job.returned() == {0: (0,)}
    assert "this node was stopped by SIGINT, and has left the job" in job.nodes[3].output
    assert "rank 2 was lost with node 2" in job.node.output
    until(lambda: all(map(is_gone, ranks)), "the ranks to end")


def test_a_node_that_is_cut_off_ends_its_ranks_before_the_job_goes_on(jobs, network):
    hosts = network(2)
    job, ranks = start(jobs, [1, 1], hosts=hosts, flags=QUICK)
    hosts[1].unplug()
    job.node.await_output("node 1 at 10.77.0.2 is lost")
    assert is_gone(ranks[1])
    assert (job.exit_codes(), job.returned()) == ([0, 1], {0: (0,)})
    assert "lost the founder at 10.77.0.1" in job.nodes[1].output


def sleeps():
    mark(f"running {os.environ['ACTORCOMM_RANK']}", os.getpid())
    time.sleep(200)


@pytest.mark.parametrize(
    ("number", "codes", "text"),
    [
        (signal.SIGTERM, [143, 143], "the job was stopped by SIGTERM"),
        (signal.SIGKILL, [-9, 1], "This node has ended its ranks"),
    ],
    ids=["SIGTERM", "SIGKILL"],
)
def test_the_job_ends_with_its_founder(jobs, number, codes, text):
    job = jobs.start(sleeps, [0, 1])
    rank = psutil.Process(int(await_mark(job.folder / "running 0")))
    job.node.send_signal(number)
    assert job.exit_codes() == codes
    assert text in job.nodes[1].output
    until(lambda: is_gone(rank), "the rank to end")


def the_first_fails_when_told():
    if os.environ["ACTORCOMM_RANK"] == "0":
        await_mark("running 1")
        sys.exit(7)
    sleeps()


def test_a_late_node_is_stopped_if_the_job_ends_first_and_shares_its_code(jobs):
    job = jobs.start(the_first_fails_when_told, [1])
    late = job.join(1)
    assert job.exit_code() == 7
    assert "rank 1 will come in at a sync(state)" in late.output
    assert "stopping rank 1, which came late: the job ended before" in late.output
    assert late.output.endswith("[node]   rank 0 exited with code 7\n")
