"""Traces of real jobs, with deaths and with clocks that differ."""

import contextlib
import json
import os
import random
import re
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import actorcomm as ac
from actorcomm.telemetry import ring
from actorcomm.telemetry.clocks import Clock
from actorcomm.telemetry.trace import TraceFile
from tests.jobs import await_mark, die, mark

ODD = 'a "b"\n<b>\\'


def read(path):
    """Each process's events, by its title."""
    events, by_title = json.loads(Path(path).read_text()), defaultdict(list)
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    for event in events:
        by_title[titles[event["pid"]]] += [event] * (event["ph"] != "M")
    return by_title


def named(events, pattern):
    return [event for event in events if re.match(pattern, event["name"])]


def assert_nested(events):
    """Perfetto needs the spans of a thread to lie within each other, or apart."""
    ends = defaultdict(list)
    for span in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        stack, end = ends[span["tid"]], span["ts"] + span["dur"]
        while stack and stack[-1] <= span["ts"] + 0.01:
            stack.pop()
        assert not stack or end <= stack[-1] + 0.01, span
        stack.append(end)


def train(comm):
    params = {"w": np.zeros(10_000)}
    trainer = ac.ArrayTrainer(comm, params, ac.optim.SGD(lr=0.1), global_batch=6, codec="fp16")
    for step in trainer.steps(6, epochs=10**6):
        for _ in step:
            time.sleep(0.01)
            if (step.index, comm.rank, comm.joined_late) == (20, 2, False):
                die()
            step.add({"w": np.ones(10_000)}, 1.0)
        if step.index > 20 and len(step.contributors) == 3:
            comm.send(1, comm.members[comm.index - 1], tag='a "b" <b>\\').wait()
            comm.recv(tag='a "b" <b>\\').wait()
            return step.index
    return None


def test_one_file_has_all_hosts_on_one_clock_and_a_killed_ranks_past(jobs, network):
    hosts = network(2)
    job = jobs.prepare(train)
    job.address = f"{hosts[0].address}:29500"
    job.add_node(2, "--listen", job.address, "--start-ranks", 3, "--trace", "t.json", host=hosts[0])
    ahead = SimpleNamespace(prefix=[*hosts[1].prefix, "unshare", "--time", "--monotonic", "1000"])
    job.join(1, host=ahead)
    last = job.results()[0]
    trace = read(job.folder / "t.json")
    assert set(trace) == {"job", "rank 0", "rank 1", "rank 2", "rank 2, restart 1"}
    for events in trace.values():
        assert_nested(events)
    kinds = {"step", "compute", "operation", "wait", "wire", "encode", "recovery", "message"}
    assert {event["cat"] for event in trace["rank 0"]} >= kinds

    assert [e["name"] for e in named(trace["rank 2"], "step")] == [f"step {n}" for n in range(20)]
    assert named(trace["rank 2, restart 1"], f"step {last}")
    [death] = named(trace["rank 2"], "rank 2 was killed by SIGKILL")
    recovery = named(trace["rank 0"], "recovery")[0]
    assert death["ts"] < recovery["ts"] + recovery["dur"]
    assert named(trace["job"], "replacing rank 2")
    assert named(trace["rank 1"], r"""recv\(source=None, tag='a "b" <b>""")

    # No rank can end an operation before another has begun it.
    here, there = (named(trace[title], "the end of a step")[:20] for title in ("rank 0", "rank 2"))
    for a, b in zip(here, there, strict=True):
        assert max(a["ts"], b["ts"]) < min(a["ts"] + a["dur"], b["ts"] + b["dur"]) + 5000


async def in_a_block(comm):
    await comm.all_gather(1)
    async with comm.profile("first.json"):
        with pytest.raises(ac.InvalidArgument, match="open already"):
            await comm.profile("inner.json").__aenter__()
        await comm.all_reduce(np.ones(3), codec="fp16", key=ODD)
    titles = sorted(read("first.json")) if comm.rank == 0 else None
    for number in range(2):
        async with comm.profile("again.json"):
            await comm.all_gather(number)
    if comm.rank == 0:  # Nobody's next block is in it.
        assert all(len(named(each, "all_gather")) <= 1 for each in read("again.json").values())
    await comm.all_gather(2)
    with comm.profile("second.json"):
        comm.barrier().wait()
        mark(f"passed-{comm.rank}")
        if comm.rank == 0 and comm.size > 1:
            for rank in comm.members:  # Or its death could discard their barrier.
                await_mark(f"passed-{rank}")
            die()
        comm.sync().wait()
        comm.broadcast(1, comm.leader).wait()
    if comm.size > 1:
        async with comm.profile("third.json"):  # A rank that has left it by draining goes on.
            if comm.rank == 2:
                comm.drain()
            with pytest.raises(ac.Drained) if comm.rank == 2 else contextlib.nullcontext():
                await comm.sync()
    return titles


def test_profile_covers_its_block_and_outlives_the_leader(jobs):
    job = jobs.start(in_a_block, [1, 2], restarts=0)
    job.results()
    first, second = (read(job.folder / name) for name in ("first.json", "second.json"))
    for rank in range(3):
        operations = [e["name"] for e in first[f"rank {rank}"] if e["cat"] == "operation"]
        assert [name.partition("(")[0] for name in operations] == ["all_reduce"]
        assert repr(ODD) in operations[0]
        assert len(named(second[f"rank {rank}"], "barrier|broadcast")) == (2 if rank else 1)


def test_a_job_of_one_writes_its_own(tmp_path, monkeypatch):
    async def alone():
        async with ac.connect() as comm:
            with pytest.raises(ac.InvalidArgument, match="name a file in a folder that exists"):
                await comm.profile("no/such.json").__aenter__()
            return await in_a_block(comm)

    monkeypatch.chdir(tmp_path)
    assert ac.run(alone()) == ["job", "rank 0"]


def test_a_bad_path_is_refused_before_any_rank_starts(jobs):
    job = jobs.start(train, 1, flags=["--trace", "no/such.json"])
    assert job.exit_code() == 2
    assert job.output.startswith("actorcomm: cannot write the trace to 'no/such.json'")


def test_a_pipe_is_refused_and_a_link_is_followed(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ac.InvalidArgument, match="no regular file"):
        TraceFile(str(tmp_path / "pipe"), print)
    (tmp_path / "old").write_text("x" * 1000)
    (tmp_path / "link").symlink_to("old")
    TraceFile(str(tmp_path / "link"), print).close()
    assert set(read(tmp_path / "old")) == {"job"}
    assert sorted(os.listdir(tmp_path)) == ["link", "old", "pipe"]


def test_a_late_rank_leaves_alone_the_file_that_has_a_closed_rings_number(tmp_path):
    closed = ring.Ring()
    with open(tmp_path / "log", "w") as log:
        os.dup2(log.fileno(), closed._fd)
        with pytest.raises(FileNotFoundError):
            ring.Ring(closed.address)


def test_a_ring_that_overflows_says_how_much_is_lost():
    reader = ring.Ring()
    writer = ring.Ring(reader.address)
    for number in range(ring.CAPACITY + 10):
        writer.add(ring.Kind.WAIT, "é" * 200, number, number + 1)
    records, lost = reader.take()
    events = list(ring.read_events(records))
    assert (lost, events[0].began, events[0].name) == (10, 10, "é" * 49)
    rest, _ = reader.take()
    assert len(events) + len(rest) // ring.RECORD_BYTES == ring.CAPACITY


def test_a_drifting_clock_is_followed_and_no_moment_changes_its_time():
    def theirs(moment):
        return 1000 + moment * 1.0001

    rng, clock, given = random.Random(0), Clock(), {}
    for call in range(2000):
        now, slowness = call * 0.2, 0.02 if call < 20 else 0.0005
        there, back = rng.uniform(0, slowness), rng.uniform(0, slowness / 5)
        clock.compare(now, theirs(now + there), theirs(now + there), now + there + back)
        clock.settle()
        given |= {moment: clock.to_own(theirs(moment)) for moment in (now - 0.1, now)}
    assert all(clock.to_own(theirs(moment)) == own for moment, own in given.items())
    assert [*given.values()] == sorted(given.values())
    assert max(abs(own - moment) for moment, own in given.items() if moment > 10) < 0.002
