"""Pykka, whose actors are threads, and which has no remote ones."""

import contextlib
from collections.abc import AsyncIterator

import pykka

from actorcomm.cli.bench.actors.work import Driver


class PykkaAdder(pykka.ThreadingActor):  # type: ignore[misc]
    """As `Adder`, but no coroutine."""

    total = 0

    def on_receive(self, number: int) -> int:
        if number:
            self.total += number
            return number + 1
        total, self.total = self.total, 0
        return total


@contextlib.asynccontextmanager
async def local() -> AsyncIterator[Driver]:
    ref = PykkaAdder.start()

    async def call(number: int) -> int:
        answer: int = ref.ask(number)
        return answer

    try:
        yield Driver(call, ref.tell)
    finally:
        ref.stop()
