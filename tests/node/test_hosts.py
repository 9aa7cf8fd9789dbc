"""Jobs of several nodes: what happens to ranks, and to nodes, once they run."""

import contextlib
import os
import re
import signal
import sys
import time

import psutil

import actorcomm as ac
from tests.jobs import await_mark, die, mark, sync_until_size, until
from tests.node.test_cleanup import is_gone

QUICK = ["--node-timeout", 2]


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
    job, ranks = start(jobs, [1, 1, 1, 1, 0], flags=QUICK)
    numbers = (signal.SIGKILL, signal.SIGSTOP, signal.SIGINT)
    for node, number in zip(job.nodes[1:], numbers, strict=False):
        node.send_signal(number)
    assert job.node.exit_code() == 0, job.output
    job.nodes[2].kill()
    assert job.exit_codes() == [0, -9, -9, 130, 0], job.output
    assert job.returned() == {0: (0,)}
    assert "this node was stopped by SIGINT, and has left the job" in job.nodes[3].output
    assert "rank 2 was lost with node 2" in job.node.output
    until(lambda: all(map(is_gone, ranks)), "the ranks to end")


def counts_until_told(comm):
    """Each step adds one to the state, through whatever happens, and notes who took part."""
    state = {"step": 0, "sizes": []}
    try:
        while not (state := comm.sync(state).wait()).get("done"):
            with contextlib.suppress(ac.MembershipChanged):
                ones, done = comm.all_reduce([1, os.path.exists("stop")]).wait()
                sizes = state["sizes"] + [ones] * (state["sizes"][-1:] != [ones])
                state = {"step": state["step"] + 1, "sizes": sizes, "done": done}
                mark(f"sizes {sizes}")
                time.sleep(0.01)
    except (ac.NoQuorum, ac.Evicted) as error:
        mark(f"{type(error).__name__} {comm.rank}")
        raise
    return state


def test_the_job_outlives_one_leader_after_another(jobs):
    job = jobs.start(counts_until_told, [1, 1, 1, 1])
    await_mark(job.folder / "sizes [4]")
    job.nodes[0].kill()
    await_mark(job.folder / "sizes [4, 3]")
    job.nodes[1].terminate()
    await_mark(job.folder / "sizes [4, 3, 2]")
    mark(job.folder / "stop")
    assert job.exit_codes() == [-9, 143, 0, 0], job.output
    assert job.returned()[2] == job.returned()[3]


def test_a_founder_that_is_started_again_joins_the_job_that_outlived_it(jobs):
    job = jobs.prepare(counts_until_told)
    addresses = [f"127.0.0.1:{jobs.reserve_port()}" for _ in range(3)]
    flags = ["--join", ",".join(addresses), "--start-ranks", 3, "--listen"]
    for address in addresses:
        job.add_node(1, *flags, address)
    await_mark(job.folder / "sizes [3]")
    job.node.kill()
    job.node.wait()
    await_mark(job.folder / "sizes [3, 2]")
    job.add_node(1, *flags, addresses[0])
    await_mark(job.folder / "sizes [3, 2, 3]")
    mark(job.folder / "stop")
    assert job.exit_codes() == [-9, 0, 0, 0], job.output


def test_two_nodes_do_not_outlive_the_first(jobs):
    job = jobs.start(counts_until_told, [1, 1])
    await_mark(job.folder / "sizes [2]")
    job.node.kill()
    assert job.exit_codes() == [-9, 1], job.output
    assert (job.folder / "NoQuorum 1").exists()
    assert "A node with -n 0 adds a vote" in job.nodes[1].output


def test_a_frozen_node_learns_that_it_is_evicted_and_joins_again(jobs):
    job = jobs.start(counts_until_told, [1, 1, 1], failure_timeout=1.5)
    await_mark(job.folder / "sizes [3]")
    job.node.send_signal(signal.SIGSTOP)
    await_mark(job.folder / "sizes [3, 2]")
    job.node.send_signal(signal.SIGCONT)
    await_mark(job.folder / "sizes [3, 2, 3]")
    mark(job.folder / "stop")
    assert job.exit_codes() == [0, 0, 0], job.output
    assert (job.folder / "Evicted 0").exists()
    assert [*job.returned().values()] == [job.returned()[3]] * 3


def test_only_one_side_of_a_partition_goes_on_and_the_other_comes_back(jobs, network):
    hosts = network(3)
    job = jobs.start(counts_until_told, [1, 1, 1], hosts=hosts, failure_timeout=1.5)
    await_mark(job.folder / "sizes [3]")
    hosts[0].unplug()
    await_mark(job.folder / "sizes [3, 2]")
    await_mark(job.folder / "NoQuorum 0")
    hosts[0].plug()
    await_mark(job.folder / "sizes [3, 2, 3]")
    mark(job.folder / "stop")
    assert job.exit_codes() == [0, 0, 0], job.output
    assert not (job.folder / "sizes [3, 1]").exists()
    assert [*job.returned().values()] == [job.returned()[3]] * 3


def test_a_node_behind_a_firewall_is_told_so_and_gets_no_seat_until_it_is_reached(jobs, network):
    first, walled = network(2)
    job = jobs.start(counts_until_told, [1], hosts=[first])
    await_mark(job.folder / "sizes [1]")
    walled.drop([first], port=29501)
    flags = ["--join", job.address, "--listen", f"{walled.address}:29501"]
    cause = rf"cannot reach this node at {walled.address}:29501.*firewall.*--advertise"
    impatient = job.add_node(1, *flags, "--join-timeout", 2, host=walled)
    assert impatient.exit_code(20) == 1
    assert re.search(cause, impatient.output)
    job.add_node(1, *flags, host=walled).await_output(cause)
    assert "joined" not in job.output
    walled.heal()
    await_mark(job.folder / "sizes [1, 2]")
    mark(job.folder / "stop")
    assert job.exit_codes() == [0, 1, 0], job.output
    assert [*job.returned()] == [0, 1]


def test_a_job_that_is_suspended_as_a_whole_evicts_nobody(jobs):
    job = jobs.start(counts_until_told, [2, 1], failure_timeout=1.5)
    await_mark(job.folder / "sizes [3]")
    nodes = [psutil.Process(node.pid) for node in job.nodes]
    everything = [*nodes, *(child for node in nodes for child in node.children())]
    for process in everything:
        process.suspend()
    time.sleep(3)
    for process in everything:
        process.resume()
    time.sleep(1)
    mark(job.folder / "stop")
    assert [state["sizes"] for state in job.results().values()] == [[3]] * 3


def sleeps():
    mark(f"running {os.environ['ACTORCOMM_RANK']}", os.getpid())
    time.sleep(200)


def test_a_job_ends_with_the_last_node_that_has_ranks(jobs):
    job = jobs.start(sleeps, [0, 1])
    rank = psutil.Process(int(await_mark(job.folder / "running 0")))
    job.nodes[1].terminate()
    assert job.exit_codes() == [143, 143]
    assert "the job was stopped by SIGTERM" in job.node.output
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
