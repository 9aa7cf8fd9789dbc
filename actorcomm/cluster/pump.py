"""A plain ZeroMQ socket on the running loop. `zmq.asyncio` takes several times as long."""

import asyncio
import itertools
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from actorcomm.cluster import trunk

FRAMES_PER_TURN = 16  # A busy peer must not starve the loop.

# ZeroMQ's enums are slow to combine.
NOW, MORE, POLLIN = int(zmq.DONTWAIT), int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.POLLIN)

_numbers = itertools.count()


class Pump:
    """Calls `read` while the socket has a message, and `on_event` with its monitor's `events`."""

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        read: Callable[[], None],
        events: int,
        on_event: Callable[[int, int], None],
    ) -> None:
        self._socket, self._read, self._on_event = socket, read, on_event
        self._loop = asyncio.get_running_loop()
        self._monitor = socket.get_monitor_socket(events, f"inproc://monitor-{next(_numbers)}")
        self._is_open, self._is_due = True, False
        self._loop.add_reader(socket.fileno(), self._turn)
        self._loop.add_reader(self._monitor.fileno(), self._hear_events)
        self._loop.call_soon(self._hear_events)
        self._come_back()

    def after_send(self) -> None:
        """The descriptor signals only a change, and a send can swallow that."""
        if not self._is_due and self._has_message():
            self._come_back()

    def drain(self) -> None:
        """Read all that has arrived. Senders run out of room, since nothing is confirmed here."""
        while self._has_message():
            self._read()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            trunk.close_end(self._socket, self._monitor)

    def _has_message(self) -> bool:
        return self._is_open and bool(self._socket.get(zmq.EVENTS) & POLLIN)  # type: ignore[operator]

    def _come_back(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._resume)

    def _resume(self) -> None:
        self._is_due = False
        self._turn()

    def _turn(self) -> None:
        is_empty = False
        try:
            for _ in range(FRAMES_PER_TURN):
                if is_empty := not self._has_message():
                    return
                self._read()
        finally:
            if not is_empty:
                self._come_back()

    def _hear_events(self) -> None:
        while self._is_open:
            try:
                event = parse_monitor_message(self._monitor.recv_multipart(NOW))
            except zmq.Again:
                return
            self._on_event(event["event"], event["value"])
