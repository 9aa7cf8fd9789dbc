"""How nodes find each other, and the addresses by which they are known."""

import os
import select
import signal

import psutil

from actorcomm.cluster.secret import Keys
from actorcomm.transports.broker_client import BrokerClient
from tests.jobs import await_mark, mark


def meet(name, ranks):
    mark(f"{name} {os.environ['ACTORCOMM_RANK']}")
    for rank in range(ranks):
        await_mark(f"{name} {rank}")


def dials_every_node(nodes):
    """Each node has one rank. Returns the address at which this one reached each."""
    token = Keys(os.environ["ACTORCOMM_SECRET"]).broker_token
    broker, peers = BrokerClient(os.environ["ACTORCOMM_JOB"], token, 0, 99), []
    meet("started", nodes)
    for node in range(nodes):
        with broker.dial("test", "", node, tcp=True) as request:
            select.select([request], [], [])
            with request.result()[0] as connection:
                peers.append(connection.getpeername()[:2])
    meet("finished", nodes)
    return peers


def test_one_command_serves_every_host_in_any_order(jobs, network):
    hosts = network(2)
    for host in hosts:
        host.shape(100e6)
    job = jobs.prepare(dials_every_node, 2)
    listed = ",".join(host.address6 for host in hosts)
    flags = ["--listen", "::", "--join", listed, "--min-ranks", 2, "--ports", "4000-4001"]
    job.add_node(1, *flags, host=hosts[1]).await_output(r"waiting up to 600 s .* \[fd77::1\]:29500")
    job.add_node(1, *flags, host=hosts[0])
    assert job.results() == {
        0: [("127.0.0.1", 4000), ("fd77::2", 4000)],
        1: [("fd77::1", 4000), ("fd77::2", 4000)],
    }
    assert min(hosts[1].traffic()) > 1000


def test_all_reach_a_node_that_joined_through_loopback_or_advertises_itself(jobs, network):
    home, away = network(2)
    job = jobs.prepare(dials_every_node, 3)
    ports = ["--ports", "4000-4001"]
    job.add_node(1, "--listen", "0.0.0.0", "--min-ranks", 3, *ports, host=home).await_output(
        "1 of 3"
    )
    member = job.add_node(1, "--join", "127.0.1.1", "--listen", ":5000", *ports, host=home)
    member.await_output("node 1 on the founder's host joined")
    job.add_node(1, "--join", f"{home.address}:5000", "--advertise", "fd77::2", *ports, host=away)
    results = job.results()
    assert results[0] == [("127.0.0.1", 4000), ("127.0.0.1", 4001), ("fd77::2", 4000)]
    assert results[2] == [(home.address, 4000), (home.address, 4001), ("fd77::2", 4000)]


def test_a_job_waits_in_peace_through_a_misfit_and_a_port_in_use(jobs):
    job = jobs.prepare(dials_every_node, 2)
    founder = job.add_node(1, "--listen", "localhost:0", "--min-ranks", 2)
    address = f"localhost:{founder.port}"
    misfit, rival = (
        job.add_node(1, "--join", address, "--tls"),
        job.add_node(1, "--listen", address),
    )
    assert (misfit.exit_code(), rival.exit_code()) == (2, 2)
    for node in misfit, founder:
        node.await_output("has --tls and the job does not")
    assert f"port {founder.port} is in use" in rival.output
    assert psutil.Process(founder.pid).children() == []
    founder.send_signal(signal.SIGINT)
    assert founder.exit_code() == 130
