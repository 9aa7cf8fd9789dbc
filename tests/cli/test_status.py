"""`actorcomm status`, `restart`, `drain` and `stacks`, on running nodes."""

import json
import os
import re
import signal
import socket

import psutil
import pytest

import actorcomm as ac
from actorcomm.cli.status import render
from tests.jobs import ROOT, mark, until
from tests.node.trees import actor, child, ranks, section, site  # noqa: F401

# ruff: noqa: F811

ODD = "[red]x\x1b[2J\n"


def refusal(site, *request, **options):
    with pytest.raises(ac.InvalidArgument) as caught:
        site.ask(*request, **options)
    return str(caught.value)


def test_operating_a_tree_of_actors(site):
    pool = child("supervisor", name="pool") + 'template = { actor = "tenant:Worker" }\n'
    top = section("node", name="lab") + section("supervisor", max_restarts=0)
    once = actor("once", restart="temporary")
    node = site.start(
        top, actor(ODD), actor("a"), actor("b", shutdown=0), once, pool, actor("z", shutdown=0)
    )
    node.await_output("z started")

    site.call("a", ["cast", "pool", {}])
    site.await_entry("pool/worker-1", state="running")
    assert site.command("restart", "once") == "restarted once\n"
    for path in "once", "pool/worker-1", "pool/worker-1":
        site.ask("restart", path)
    assert site.entry("once")["restarts"] == site.entry("pool/worker-1")["restarts"] == 2
    assert "did you mean 'pool/worker-1'?" in refusal(site, "restart", "pol/worker-1")
    assert "runs no job" in refusal(site, "drain", "0")

    for path, message in ("b", "hang"), ("a", ["call", "b", "hello"]), ("b", "more"):
        site.call(path, message, cast=True)
    site.await_entry("b", mailbox=2)
    stacks = site.command("stacks")
    assert re.search(r"actor a: calling b\n.* in handle: return await self.lookup", stacks)
    assert re.search(r"actor b: waiting\n.* in handle: .*\n.* in wait_for_ever: ", stacks)
    assert "actor z: idle" in stacks
    assert "thread actorcomm tree" in stacks

    for _ in range(2):
        site.call("z", ["cast", "pool", {}])
    text = site.command("status", "lab")
    assert re.match(rf"node lab at 127.0.0.1:\d+, pid {node.pid}\n", text)
    assert re.search(r"\n  b +Worker +running +0 +2 +0\n", text)
    assert r"[red]x\x1b[2J\n " in text
    assert "\x1b" not in text + stacks
    site.call("z", "hang", cast=True)
    site.call("z", "lost", cast=True)
    site.ask("restart", "z")
    assert site.ask("status")["tree"]["dead_letters"] == 1

    async def fill_pool():
        async with ac.attach(re.search(r"at (\S+),", text)[1]) as attached:
            for _ in range(1100):
                attached["pool"].cast({})
            await attached["pool"].call({}, timeout=60)

    ac.run(fill_pool())
    assert (len(site.entry("pool")["children"]), site.entry("pool")["omitted"]) == (994, 110)
    assert "cut at 1,000 actors" in "".join(site.ask("stacks", "pool"))


def test_operating_a_job(site):
    group = child("supervisor", name="work")
    job = (
        ranks(3, "train", table="supervisor.children", restarts=1) + 'env = { FLAVOUR = "mint" }\n'
    )
    node = site.start(group, job, section("rank", failure_timeout=60), actor("own", "rank"))
    for rank in range(3):
        node.await_output(rf"\[{rank}\] in with mint in site\n")
        node.await_output(rf"\[{rank}\] size 3")
        site.await_entry(f"work/trainers/{rank}/own", state="running")
    pids = {each["pid"] for each in site.entry("work/trainers")["ranks"]}
    assert pids == {process.pid for process in psutil.Process(node.pid).children()}

    for name in "communicator", "heartbeat", "optimizer", "own":
        site.ask("restart", f"work/trainers/1/{name}")
        site.await_entry(f"work/trainers/1/{name}", restarts=1)
    wrong = refusal(site, "restart", "work/trainers/1/optimiser")
    assert "did you mean 'work/trainers/1/optimizer'?" in wrong
    assert "did you mean 'work/trainers/" in refusal(site, "drain", "7")
    # A rank that the machine holds up is busy for that long, and shows no actors.
    until(lambda: "actor heartbeat: idle" in "\n".join(site.ask("stacks", "work/trainers/0")))

    os.mkfifo(site.folder / "hold-2")
    until((site.folder / "held").exists)
    site.await_entry("work/trainers/2", state="busy")
    assert re.search(r"\n +2 +rank, pid \d+ +busy +0\n", render(site.ask("status")))
    assert "in hold_the_gil" in "\n".join(site.ask("stacks", "work/trainers/2"))
    assert "is busy" in refusal(site, "restart", "work/trainers/2/optimizer")
    (site.folder / "held").write_text("")
    site.await_entry("work/trainers/2", state="running", incarnation=0)

    os.kill(pid := site.entry("work/trainers/1")["pid"], signal.SIGSTOP)
    stacks = site.ask("stacks", "work/trainers/1")
    os.kill(pid, signal.SIGCONT)
    assert stacks == [f"rank work/trainers/1, pid {pid}: silent, as if frozen"]

    assert "incarnation 1" in site.ask("restart", "work/trainers/2")
    until(lambda: node.output.count("[2] size 3") == 2, "the replacement")
    assert site.entry("work/trainers/2")["pid"] not in pids
    assert "used up its restarts" in refusal(site, "restart", "work/trainers/2")

    assert site.command("drain", 2) == "work/trainers/2 has left the job\n"
    site.ask("drain", "work/trainers/0")
    node.await_output(r"\[1\] size 1")
    assert "no other rank holds" in refusal(site, "restart", "work/trainers/1")
    mark(site.folder / "enough")
    assert node.exit_code() == 0, node.output


def keys_in(value):
    """Without those within the statistics."""
    if isinstance(value, dict):
        yield from value
        value = [each for key, each in value.items() if key not in ("total", "recent")]
    for each in value if isinstance(value, list) else ():
        yield from keys_in(each)


def test_finding_nodes(site, monkeypatch):
    assert "no node of yours" in refusal(site, "status")
    plain = site.job.command("run", "-n", 2, site.folder / "tenant.py", "idle")
    named = site.start(section("node", name="lab"), actor("a"))
    named.await_output("a started")
    until(lambda: plain.output.count("idling") == 2)
    reports = {r["pid"]: r for r in map(json.loads, site.command("status", "--json").splitlines())}
    assert set(reports) == {plain.pid, named.pid}
    manual = (ROOT / "docs/watching.md").read_text("utf-8")
    table = manual.partition("| Object | Its keys |")[2].partition("\n\n")[0]
    assert {*keys_in(reports[plain.pid])} == {*re.findall(r"`(\w+)`", table)}
    name, address = reports[plain.pid]["name"], reports[plain.pid]["address"]

    assert re.search(f"--node: .*{name} at {address}", refusal(site, "stacks"))
    assert "did you mean 'lab'?" in refusal(site, "status", node="lap")
    assert "passed no state" in site.command("restart", "ranks/1", "--node", name, code=2)
    assert "has not left in 0.1 s" in refusal(site, "drain", "1", address, 0.1)
    stranger = site.job.command("run", "--join", address, site.folder / "tenant.py", "idle")
    assert stranger.exit_code() == 2
    assert "has no --listen" in stranger.output

    watch = site.job.command("status", "lab", "--watch")
    until(lambda: watch.output.count("node lab at") >= 2)
    watch.send_signal(signal.SIGINT)
    assert watch.exit_code() == 0

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ac.Disconnected, match=nobody):
            site.ask("status", node=nobody)
    monkeypatch.setenv("ACTORCOMM_SECRET", os.environ["ACTORCOMM_SECRET"] + "other")
    assert "no node of yours" in refusal(site, "status")
    assert "secret" in site.command("status", address, code=2)
