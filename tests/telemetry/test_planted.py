"""Faults that are planted in real jobs, as `actorcomm status` names them from another host."""

import ctypes
import json
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

import actorcomm as ac
from tests.jobs import ACTORCOMM, await_mark, mark, until

ODD = 'a "b"\n[red]<b>\x1b[2J'


def train(comm, size=1000):
    """Faults come and go with files, and last until the file `end` is there."""
    params, ballast = {"w": np.zeros(size, np.float32)}, None
    gradients = {"w": np.ones(size, np.float32)}
    options = {"global_batch": 6, "checkpoint_dir": "saves" if size == 1000 else None}
    options |= {"checkpoint_every": 5} if size == 1000 else {}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=0.1), **options)
    ended = None
    for step in trainer.steps(6, epochs=10**6):
        began = ended or time.monotonic()
        for _ in step:
            time.sleep(2.0 if Path(f"slow-{comm.rank}").exists() else 0.5)
            step.add(gradients, 1.0)
        if (ended := time.monotonic()) - began > 0.65:  # Less is under every alarm's threshold.
            Path("held-up").touch()
        if Path(f"heavy-{comm.rank}").exists() and ballast is None:
            ballast = np.ones(400 << 20, np.uint8)
        if comm.all_reduce(Path("end").exists(), "max").wait():
            comm.stats(reset=True)
            comm.all_reduce(gradients).wait()
            return comm.gather_stats().wait()
    return None


def look(node, host=None):
    command = [*(host.prefix if host else ()), *ACTORCOMM, "status", node, "--json"]
    return json.loads(subprocess.check_output(command))["job"]


def findings(job):
    return [(each["kind"], each["ranks"]) for each in job["recent"]["diagnosis"]["bottlenecks"]]


def await_job(node, condition, host=None):
    def is_met():
        time.sleep(0.7)
        return (job := look(node, host)) and condition(job) and job

    return until(is_met)


def name_of(node, host=None):
    """As a user finds it who has given that node no --listen."""
    command = [*(host.prefix if host else ()), *ACTORCOMM, "status", "--json"]
    reports = map(json.loads, subprocess.check_output(command).splitlines())
    return next(each["name"] for each in reports if each["pid"] == node.pid)


def has_a_verdict(job):
    ranks = job["recent"]["ranks"].values()
    return len(ranks) == 3 and all(each.get("training", {}).get("seconds", 0) > 3 for each in ranks)


def await_health(job, node, host=None):
    """A busy machine may hold a job up. Only if its own clock says so may an alarm come and go."""

    def is_healthy(seen):
        if not has_a_verdict(seen):
            return False
        assert findings(seen) == [] or (job.folder / "held-up").exists(), seen["recent"]
        return findings(seen) == []

    return await_job(node, is_healthy, host)


def test_a_healthy_job_then_uneven_memory_then_a_slow_rank(jobs):
    job = jobs.start(train, [2, 1])
    node = name_of(job.nodes[1])
    healthy = await_health(job, node)
    assert [(rank["rank"], rank["node"]) for rank in healthy["ranks"]] == [(0, 0), (1, 0), (2, 1)]

    (job.folder / "heavy-0").touch()
    heavy = await_job(node, lambda job: job["recent"].get("memory_imbalance", 0) > 0.85)
    assert ("memory imbalance", [0]) in findings(heavy)

    (job.folder / "slow-1").touch()
    await_job(node, lambda job: findings(job) == [("straggler", [1]), ("memory imbalance", [0])])
    watcher = jobs.command("status", job.address, "--watch").node
    watcher.await_output(r"(?s)job: .*job: .*straggler: rank 1, busy")
    watcher.send_signal(signal.SIGINT)
    assert watcher.exit_code() == 0
    text = watcher.output
    assert re.search(
        r"job: 2 nodes, 3 ranks, step \d+, last checkpoint of step \d+, \d+ s ago", text
    )
    assert re.search(r"\nRANK +NODE +STATE +RESTARTS +HEARD +STEP +SHARE +SAMPLES/S +BLOCKED", text)
    assert re.search(rf"\n2 +{node} +running +0 +[\d.]+ s +\d+ +2 ", text)

    job.nodes[1].send_signal(signal.SIGSTOP)
    assert [each["answers"] for each in look(job.address)["nodes"]] in ([True, False], [True])
    job.nodes[1].send_signal(signal.SIGCONT)


def test_a_shaped_link_is_named_with_its_rate(jobs, network):
    hosts = network(3)
    job = jobs.start(train, [1, 1, 1], 250_000, hosts=hosts)
    node = name_of(job.nodes[2], hosts[2])
    await_health(job, node, hosts[2])
    hosts[1].configure("tc", "qdisc add dev eth0 root tbf rate 20mbit burst 16kb latency 20ms")
    found = await_job(node, lambda job: "slow link" in dict(findings(job)), hosts[2])
    assert {(kind, ranks[0]) for kind, ranks in findings(found)} == {("slow link", 1)}
    (job.folder / "end").touch()
    from_there = [link for (_, peer), link in job.results()[0].links.items() if peer == 1]
    assert 1e6 < sum(from_there[1:], from_there[0]).bandwidth < 2 * 2.5e6


def with_one_away(comm):
    comm.barrier().wait()
    time.sleep(1.2)
    if comm.rank == 1:
        mark("away")
        ctypes.PyDLL(None).sleep(80)  # with the GIL
    await_mark("away")  # So it has been silent for as long as the others have waited.
    comm.all_reduce(np.ones(3), codec="fp16", key=ODD).wait()


def test_a_rank_that_never_calls_is_named_though_it_holds_the_gil(jobs):
    job = jobs.start(with_one_away, [2, 1])
    # A rank that the machine holds up is a straggler, until the wait is long enough for a stall.
    stuck = await_job(job.address, lambda job: dict(findings(job)).keys() - {"straggler"})
    assert findings(stuck) == [("stall", [1])]
    assert stuck["ranks"][1]["state"] == "busy"
    assert stuck["ranks"][1]["heartbeat_age_seconds"] > 4
    text = subprocess.check_output([*ACTORCOMM, "status", job.address], text=True)
    assert re.search(r"\n2 .* rank 1, [\d.]+ s, in all_reduce\(", text)
    assert re.search(r"stall: rank 1 kept ranks? [02, ]+ waiting for .* in all_reduce\(", text)
    assert "[red]<b>\\x1b[2J" in text
    assert "\x1b" not in text
