import asyncio

import pytest

from tests.actors.probes import Journal, settle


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
