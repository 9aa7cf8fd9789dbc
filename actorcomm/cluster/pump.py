"""A plain ZeroMQ socket on the running loop. `zmq.asyncio` takes several times as long."""

import asyncio
import functools
import itertools
from collections.abc import Callable
from typing import Any

import zmq
import zmq.backend
from zmq.utils.monitor import parse_monitor_message

FRAMES_PER_TURN = 16  # A busy peer must not starve the loop.

# ZeroMQ's enums are slow to combine.
NOW, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE | zmq.DONTWAIT)
_EVENTS, _RCVMORE, _POLLIN = zmq.EVENTS, zmq.RCVMORE, int(zmq.POLLIN)

_numbers = itertools.count()


class Pump:
    """Calls `read` for each message. That may raise `zmq.Again`."""

    def __init__(self, socket: zmq.Socket[bytes], read: Callable[[], None]) -> None:
        self._socket, self._read, self._loop = socket, read, asyncio.get_running_loop()
        # pyzmq's sockets are slow to give any attribute, and wrap `send` in Python.
        self._send: Callable[[bytes | memoryview, int], object]
        self._send = functools.partial(zmq.backend.Socket.send, socket)
        self.receive: Callable[[int], bytes] = socket.recv
        self._get: Callable[[int], Any] = socket.get
        self._monitor: Pump | None = None
        self.is_open, self._is_due = True, False
        self._loop.add_reader(socket.fileno(), self._turn)
        self._come_back()

    def watch(self, events: int, on_event: Callable[[int, int], None]) -> None:
        """Report these events of the socket's connections, each with its value."""
        monitor = self._socket.get_monitor_socket(events, f"inproc://monitor-{next(_numbers)}")
        monitor.linger = 0

        def read() -> None:
            event = parse_monitor_message(monitor.recv_multipart(NOW))
            on_event(event["event"], event["value"])

        self._monitor = Pump(monitor, read)

    def send(self, frame: bytes | memoryview) -> None:
        """It never blocks, and raises `zmq.Again` instead."""
        try:
            self._send(frame, NOW)
        finally:
            self._look_again()

    def send_to(self, caller: bytes, frame: bytes | memoryview) -> bool:
        """From a ROUTER that is `router_mandatory`. False if the caller has gone, or is full."""
        if not self.is_open:
            return False
        try:
            self._send(caller, _MORE)
            self._send(frame, NOW)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        finally:
            self._look_again()
        return True

    def receive_from(self) -> tuple[bytes, bytes]:
        """On a ROUTER: the caller, and the first frame of its message."""
        caller, frame = self.receive(NOW), self.receive(NOW)
        while self._get(_RCVMORE):
            self.receive(NOW)
        return caller, frame

    def drain(self) -> None:
        """Read all that has arrived. Senders run out of room, since nothing is confirmed here."""
        while self._has_message():
            self._read()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket.fileno())
            if self._monitor is not None:
                # ZeroMQ's thread would block on an event that no monitor is left to take.
                self._socket.monitor(None, 0)
                self._monitor.close()
            self._socket.close()

    def _has_message(self) -> bool:
        return self.is_open and bool(self._get(_EVENTS) & _POLLIN)

    def _look_again(self) -> None:
        """The descriptor signals only a change, and a send can swallow that."""
        if not self._is_due and self._has_message():
            self._come_back()

    def _come_back(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._resume)

    def _resume(self) -> None:
        self._is_due = False
        self._turn()

    def _turn(self) -> None:
        is_empty = not self.is_open
        try:
            for _ in range(0 if is_empty else FRAMES_PER_TURN):
                self._read()  # Asking first would cost as much again.
                if is_empty := not self._has_message():
                    return
        except zmq.Again:
            is_empty = True
        finally:
            if not is_empty:
                self._come_back()
