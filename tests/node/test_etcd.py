"""Jobs that meet at a real etcd, and have it as their arbiter."""

import os
import signal
import sys

import psutil

import actorcomm as ac
from tests.jobs import await_mark, mark
from tests.namespaces import LINK
from tests.node.test_hosts import counts_until_told

NOBODY = "02:00:00:00:00:01"  # a hardware address


def reached(job, sizes):
    await_mark(job.folder / f"sizes {sizes}")


def is_replaced_after_a_step():
    if os.environ["ACTORCOMM_INCARNATION"] != "0":
        await_mark("sizes [3, 2]")
    with ac.connect() as comm:
        return counts_until_told(comm)


def test_a_job_outlives_etcd_then_its_data_and_then_all_nodes_but_one(jobs, etcd):
    server, job = etcd(), jobs.prepare(is_replaced_after_a_step)
    url = f"etcd://127.0.0.1:{jobs.reserve_port()},{server.address}/job"
    for _ in range(3):
        job.add_node(1, "--join", url, "--start-ranks", 3)
    reached(job, [3])
    [founder] = (node for node in job.nodes if "has 1 of 3 ranks" in node.output)
    leaver, last = (node for node in job.nodes if node is not founder)

    server.kill()
    founder.await_output("could not drop a lost node: cannot use etcd at .*Connection refused")
    [rank] = psutil.Process(last.pid).children()
    rank.kill()
    reached(job, [3, 2, 3])
    leaver.terminate()
    assert leaver.exit_code() == 143
    reached(job, [3, 2, 3, 2])

    server.start(wipe=True)
    founder.await_output("etcd has the job's record again")
    founder.kill()
    reached(job, [3, 2, 3, 2, 1])
    mark(job.folder / "stop")
    assert last.exit_code() == 0, job.output
    assert server.contents() == {}
    assert "Traceback" not in last.output + founder.output


def test_the_larger_side_wins_though_both_reach_etcd_and_no_side_wins_without_it(
    jobs, etcd, network
):
    *hosts, fourth = network(4)
    server, job = etcd(fourth, fourth.address6), jobs.prepare(counts_until_told)
    flags = ["--join", server.url(), "--start-ranks", 2, "--node-timeout", 1.5]
    first = job.add_node(1, *flags, host=hosts[0])
    first.await_output("has 1 of 2 ranks")
    voter = job.add_node(0, *flags, host=hosts[1])
    voter.await_output(f"node 1 at {hosts[1].address6} joined")
    last = job.add_node(1, *flags, host=hosts[2])
    reached(job, [2])

    others = [f"{host.address6} dev {LINK}" for host in hosts[1:]]
    hosts[0].configure("ip", *(f"neigh replace {each} lladdr {NOBODY}" for each in others))
    await_mark(job.folder / "Evicted 0")
    reached(job, [2, 1])
    hosts[0].configure("ip", *(f"neigh delete {each}" for each in others))
    reached(job, [2, 1, 2])

    server.kill()
    voter.kill()
    for rank in (1, 2):
        await_mark(job.folder / f"NoQuorum {rank}")
    last.await_output("cannot reach all of the job's 3 nodes, and cannot use etcd")
    server.start()
    last.await_output("node 1 .* is lost")
    assert first.exit_code() == last.exit_code() != 0, job.output  # No rank has kept the state.
    assert server.contents() == {}


def waits_until_told():
    mark("running")
    await_mark("stop")


def test_a_job_that_may_be_alive_keeps_its_name_and_a_dead_one_does_not(jobs, etcd, tmp_path):
    server, job = etcd(), jobs.prepare(waits_until_told)
    job.environment = {"ACTORCOMM_SECRET": "open sesame"}
    first = job.add_node(1, "--join", server.url(), "--listen", "127.0.0.1:0")
    await_mark(job.folder / "running")
    [(key, record)] = server.contents().items()
    assert key == "/actorcomm/job"

    plain = job.add_node(1, "--join", f"127.0.0.1:{first.port}")
    assert plain.exit_code() == 2
    assert "the job uses etcd and the joining node does not" in plain.output

    first.send_signal(signal.SIGSTOP)
    late = job.add_node(1, "--join", server.url(), "--join-timeout", 2)
    assert late.exit_code() == 1
    assert f"node 0 at 127.0.0.1:{first.port} does not answer. If that job is dead" in late.output
    assert server.contents() == {key: record}

    first.kill()
    tree = tmp_path / "tree.toml"
    tree.write_text(
        f'node.join = "etcd://{server.address},{server.address}/job"\n'
        '[[supervisor.children]]\nname = "ranks"\nranks = 1\n'
        f'command = ["{sys.executable}", "-c", "print(6 * 7)"]'
    )
    fresh = job.command("node", tree)
    assert fresh.exit_code() == 0, fresh.output
    assert "its nodes are gone" in fresh.output
    assert "42\n" in fresh.output
    assert server.contents() == {}
