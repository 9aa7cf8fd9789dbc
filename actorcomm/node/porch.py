"""Where connections to the payload port wait until they have proved the secret."""

import asyncio
import functools
import logging
import socket
from collections.abc import Callable, Coroutine

BACKLOG = 4096
MAX_STRANGERS = 256
HANDSHAKE_TIMEOUT_S = 10.0
CROWDED_TIMEOUT_S = 1.0  # for the oldest stranger, while there is no room for the next
PAUSE_S = 0.05

log = logging.getLogger("actorcomm")

Greeter = Callable[[socket.socket], Coroutine[object, object, None]]


class Porch:
    """Runs `greet` on each connection, then closes it. To keep one, `greet` detaches it."""

    def __init__(self, listener: socket.socket, greet: Greeter) -> None:
        self._listener, self._greet = listener, greet
        self._loop = asyncio.get_running_loop()
        self._strangers: dict[asyncio.Task[None], float] = {}  # with their arrivals, oldest first
        self._pause: asyncio.TimerHandle | None = None
        self._has_warned = False
        listener.setblocking(False)
        listener.listen(BACKLOG)  # A connection that finds the backlog full loses a second.
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
            self._pause = None
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()
        for task in self._strangers:
            task.cancel()

    def _accept(self) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            # A burst of true peers clears by itself, but idlers must not keep those out for long.
            oldest, arrival = next(iter(self._strangers.items()))
            if self._loop.time() - arrival > CROWDED_TIMEOUT_S:
                oldest.cancel()
            self._rest()
        while len(self._strangers) < MAX_STRANGERS:
            try:
                connection = self._listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if not self._has_warned:
                    log.warning("cannot accept a payload connection (%s); raise ulimit -n", error)
                self._has_warned = True
                self._rest()
                return
            connection.setblocking(False)
            task = self._loop.create_task(self._greet(connection))
            timer = self._loop.call_later(HANDSHAKE_TIMEOUT_S, task.cancel)
            task.add_done_callback(functools.partial(self._see_off, connection, timer))
            self._strangers[task] = self._loop.time()

    def _see_off(
        self, connection: socket.socket, timer: asyncio.TimerHandle, task: asyncio.Task[None]
    ) -> None:
        timer.cancel()
        connection.close()
        del self._strangers[task]
        self._resume()

    def _rest(self) -> None:
        self._loop.remove_reader(self._listener)
        self._pause = self._loop.call_later(PAUSE_S, self._resume)

    def _resume(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
            self._pause = None
            self._loop.add_reader(self._listener, self._accept)
