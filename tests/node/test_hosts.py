"""Jobs of several nodes, on loopback: what happens to ranks, and to nodes, once they run."""

import os

from tests.jobs import await_mark, mark, until

QUICK = ["--node-timeout", 3]


def view_of(comm):
    view = until(lambda: comm._engine.view)
    return list(view.ranks), list(view.nodes)


def describes_itself(comm):
    view = view_of(comm)
    mark(f"saw {comm.rank}")
    for rank in comm.members:
        await_mark(f"saw {rank}")
    return comm.members, view, os.environ["ACTORCOMM_JOB"], os.environ["OMP_NUM_THREADS"]


def test_nodes_form_one_job_and_number_their_ranks_in_turn(jobs, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = jobs.start(describes_itself, [2, 0, 1])
    members, views, brokers, threads = zip(*job.results().values(), strict=True)
    assert members == ((0, 1, 2),) * 3
    assert views == (([0, 1, 2], [0, 0, 2]),) * 3
    assert brokers[0] == brokers[1] != brokers[2]
    cores = len(os.sched_getaffinity(0))
    assert [int(count) for count in threads] == [max(1, cores // 2)] * 2 + [cores]
    assert "waiting for more nodes: the job has 2 of 3 ranks" in job.node.output


def test_each_node_runs_on_its_host(jobs, network):
    hosts = network(2)
    for host in hosts:
        host.shape(100e6)
    job = jobs.start(describes_itself, [1, 1], hosts=hosts)
    assert [result[0] for result in job.results().values()] == [(0, 1)] * 2
    assert f"node 1 at {hosts[1].address} joined with 1 rank" in job.output
    assert min(hosts[1].traffic()) > 1000
