"""The least that an actor can be on asyncio: no timeouts, no limits and no failures."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from actorcomm.cli.bench.actors.work import Adder, Driver


class Mailbox:
    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[int, asyncio.Future[int] | None]] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self.task = self._loop.create_task(self._serve())

    async def call(self, number: int) -> int:
        answer: asyncio.Future[int] = self._loop.create_future()
        self._queue.put_nowait((number, answer))
        return await answer

    def cast(self, number: int) -> None:
        self._queue.put_nowait((number, None))

    async def _serve(self) -> None:
        get, handle = self._queue.get, Adder().handle
        while True:
            number, answer = await get()
            result = await handle(number)
            if answer is not None:
                answer.set_result(result)


@contextlib.asynccontextmanager
async def local() -> AsyncIterator[Driver]:
    mailbox = Mailbox()
    try:
        yield Driver(mailbox.call, mailbox.cast)
    finally:
        mailbox.task.cancel()
