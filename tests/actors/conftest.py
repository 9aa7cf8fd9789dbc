import asyncio

import pytest

import actorcomm as ac
from actorcomm.actors import LoopThread
from tests.actors.probes import PATIENCE_S, Journal, settle


@pytest.fixture
def journal():
    return Journal()


class Clock:
    """The time of a plain asyncio loop, which stands still until it is advanced."""

    now = 0.0

    async def advance(self, seconds):
        await settle()
        self.now += seconds
        await settle()


@pytest.fixture
async def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: clock.now)
    return clock


@pytest.fixture
def start_elsewhere():
    """Starts a supervisor on a thread of its own."""
    running = []

    def start(top):
        running.append((thread := LoopThread("elsewhere"), top))
        return thread.submit(top.__aenter__()).result(PATIENCE_S)

    yield start
    for thread, top in running:
        thread.submit(top.__aexit__()).result(PATIENCE_S)
        thread.stop()


@pytest.fixture
def elsewhere(journal, start_elsewhere):
    return start_elsewhere(ac.Supervisor(journal.children("a"), max_restarts=9))
