"""The work that every library's actor does, and how it is driven."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from actorcomm.errors import ActorcommError

CASTS_PER_CALL = 1000
IN_FLIGHT = 100
START_S = 60.0
STOP_S = 10.0


class Adder:
    """It answers a number with the next, and 0 with the sum of all since the last 0."""

    total = 0

    async def handle(self, number: int) -> int:
        if number:
            self.total += number
            return number + 1
        total, self.total = self.total, 0
        return total


@dataclass
class Driver:
    """Each way of sending `numbers` returns whether all answers, and the sum, were right."""

    call: Callable[[int], Awaitable[int]]
    cast: Callable[[int], Any]

    async def calls(self, numbers: range) -> bool:
        return await self._one_by_one(numbers) and await self.call(0) == sum(numbers)

    async def pipelined(self, numbers: range) -> bool:
        callers = (self._one_by_one(numbers[first::IN_FLIGHT]) for first in range(IN_FLIGHT))
        return all(await asyncio.gather(*callers)) and await self.call(0) == sum(numbers)

    async def casts(self, numbers: range) -> bool:
        total = 0
        for first in range(0, len(numbers), CASTS_PER_CALL):
            await self._cast_all(numbers[first : first + CASTS_PER_CALL])
            total += await self.call(0)
        return total == sum(numbers)

    async def _one_by_one(self, numbers: range) -> bool:
        call = self.call
        for number in numbers:
            if await call(number) != number + 1:
                return False
        return True

    async def _cast_all(self, numbers: range) -> None:
        cast = self.cast
        for number in numbers:
            cast(number)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def server(arguments: Sequence[str], port: int) -> Iterator[int]:
    """Another Python process, once it listens on loopback. Yields its pid."""
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            deadline = time.monotonic() + START_S
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ActorcommError(f"`python {' '.join(arguments)}` did not start")
                time.sleep(0.02)
            yield process.pid
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_S)
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
