"""The actors and the ranks' script of the tests' tree files. It is copied beside each file."""

import asyncio
import contextlib
import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import actorcomm as ac


class Worker(ac.Actor):
    def __init__(self, title="worker", fails=False, lingers=False, hangs=False):
        self.title, self.fails, self.lingers, self.hangs = title, fails, lingers, hangs

    async def on_start(self):
        if self.fails:
            raise OSError("no such device")
        if self.hangs:
            print(f"{self.title} hangs")
            await self.wait_for_ever()
        print(f"{self.title} started")

    async def handle(self, message):
        match message:
            case "crash":
                raise ValueError("told to")
            case "hang":
                await self.wait_for_ever()
            case "kill the top":
                self.supervisor().myself().kill()
            case ["stop the top", reason]:
                self.supervisor().stop(reason)
            case "block":
                self.block()
            case ["call", name, request]:
                with contextlib.suppress(ac.CallCycle):
                    return await self.lookup(name).call(request, timeout=60)
                return "a cycle"
            case ["cast", name, request]:
                self.lookup(name).cast(request)
        return self.title

    async def on_stop(self, reason):
        if self.lingers:
            print(f"{self.title} lingers")
            await self.wait_for_ever()
        print(f"{self.title} stopped")

    async def wait_for_ever(self):
        await asyncio.sleep(80)

    def block(self):
        print(f"{self.title} blocks")
        time.sleep(80)


def hold_the_gil(fifo):
    ctypes.PyDLL(None).open(os.fsencode(fifo), os.O_RDONLY)  # until the test opens the other end


def train():
    """Steps until the test says so, and checks every sum."""
    with ac.connect() as comm:
        print(f"in with {os.environ.get('FLAVOUR')} in {Path.cwd().name}")
        if name := os.environ.get("ASK"):
            print(f"{name} is {ac.run(comm.tree['own'].call(['call', name, 'hello'], 60))}")
        state, size = {"step": 0}, 0
        while state := comm.sync(state).wait():
            if size != (size := comm.size):
                print(f"size {size}")
            if (fifo := Path(f"hold-{comm.rank}")).exists():
                hold_the_gil(fifo.rename("held"))
            try:
                mine = np.arange(5.0) * (comm.rank + 1) + state["step"]
                total = comm.all_reduce(mine).wait()
                if comm.all_reduce(int(Path("enough").exists())).wait():
                    return
            except ac.MembershipChanged:
                continue
            weights = sum(rank + 1 for rank in comm.members)
            assert (total == np.arange(5.0) * weights + size * state["step"]).all()
            state = {"step": state["step"] + 1}
            time.sleep(0.02)


def idle():
    """It passes no state."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("got SIGTERM"))
    with ac.connect():
        print("idling")
        time.sleep(80)


def count(*codes):
    """Each run of the job exits with the next code."""
    runs = Path("runs")
    runs.write_text(done := (runs.read_text() if runs.exists() else "") + "x")
    sys.exit(int(codes[len(done) - 1]))


def fit(comm, kills):
    data, rng = np.random.default_rng(0).normal(size=(64, 50)), random.Random(comm.rank)
    params = {"w": np.ones(50)}
    rule, codec = ac.optim.AdamW(lr=0.1), "topk:fraction=0.2"
    trainer = ac.ArrayTrainer(comm, params, rule, global_batch=16, codec=codec)
    for step in trainer.steps(64, epochs=10):
        for indices in step:
            step.add({"w": (params["w"] - data[indices]).mean(axis=0)}, 0.0)
            if kills:
                name = rng.choice(["communicator", "compressor", "optimizer", "heartbeat", "own"])
                comm.tree._cell.loop.call_soon_threadsafe(
                    comm.tree._cell.loop.call_later, rng.random() / 500, comm.tree[name].kill
                )
    return params["w"]


def compare():
    with ac.connect(op_timeout=40) as comm:
        settings = comm._tree._settings
        print(
            f"options {settings.terms.on_failure} {settings.failure_timeout} {settings.op_timeout}"
        )
        assert (fit(comm, kills=False) == fit(comm, kills=True)).all()
        restarts = {child.name: child.restarts for child in comm.tree.status().children}
        assert list(restarts)[-1] == "own"
        # The last child restarts along with each of the others.
        assert restarts["own"] == max(restarts.values()) > 5
        print("the same weights")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
