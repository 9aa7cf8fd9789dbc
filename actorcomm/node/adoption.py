"""Ranks that another launcher has started, and that a node watches as if they were its own."""

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from actorcomm.cluster.embedding import GOODBYE, PARTING_S, peer_of
from actorcomm.cluster.environment import Ticket
from actorcomm.node.console import start_thread
from actorcomm.node.demise import await_kill
from actorcomm.node.process import arm
from actorcomm.protocol.failures import UNKNOWN_CODE
from actorcomm.protocol.orders import FAILED
from actorcomm.syscalls import pidfd_open, pidfd_send_signal


class Adoption:
    """Takes the calls of the processes in `pids`, which are in the order of their ranks."""

    def __init__(self, pids: Sequence[int], listener: socket.socket) -> None:
        self._processes = [AdoptedProcess(pid, self._is_over) for pid in pids]
        start_thread(self._limit_parting)
        start_thread(self._accept, listener, dict(zip(pids, self._processes, strict=True)))

    def start(
        self, ticket: Ticket, variables: object, on_exit: Callable[[int], None]
    ) -> "AdoptedProcess":
        process = self._processes[ticket.local_rank]
        process.adopt(ticket, on_exit)
        return process

    def _is_over(self) -> bool:
        return all(process.ended.is_set() for process in self._processes)

    def _limit_parting(self) -> None:
        """A node that is cut off would wait for the others, though nobody waits for it."""
        for process in self._processes:
            process.ended.wait()
        time.sleep(PARTING_S / 2)
        os._exit(FAILED)

    @staticmethod
    def _accept(listener: socket.socket, awaited: dict[int | None, "AdoptedProcess"]) -> None:
        with listener:
            listener.setblocking(True)
            while awaited:
                connection = listener.accept()[0]
                if (process := awaited.pop(peer_of(connection), None)) is None:
                    connection.close()
                else:
                    process.attach(connection)


class AdoptedProcess:
    """It has ended well once it says goodbye, though it may then still wait for its launcher.

    Only a parent learns an exit code, so any other end has `UNKNOWN_CODE`.
    """

    is_gone = True  # once it has ended, as far as this node cares: nothing starts in its place

    def __init__(self, pid: int, is_last: Callable[[], bool]) -> None:
        self.pid, self._pidfd, self._is_last = pid, pidfd_open(pid), is_last
        self._lock = threading.Lock()
        self._lifeline, self._other_end = os.pipe()
        self._connection: socket.socket | None = None
        self._ticket: Ticket | None = None
        self._on_exit: Callable[[int], None] | None = None
        self.ended = threading.Event()
        start_thread(self._await_exit)

    def attach(self, connection: socket.socket) -> None:
        with self._lock:
            self._connection = connection
            self._send_ticket()
        start_thread(self._await_goodbye, connection)

    def adopt(self, ticket: Ticket, on_exit: Callable[[int], None]) -> None:
        with self._lock:
            self._ticket, self._on_exit = ticket, on_exit
            self._send_ticket()

    def signal_group(self, number: int) -> None:
        """Only the rank itself gets it. Its group is the launcher's business."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            if not self.ended.is_set():
                pidfd_send_signal(self._pidfd, number)

    def _send_ticket(self) -> None:
        if self._connection is not None and self._ticket is not None:
            packet = msgspec.msgpack.encode(self._ticket)
            with contextlib.suppress(OSError):
                arm(self._lifeline, self.pid)
                socket.send_fds(self._connection, [packet], [self._lifeline])

    def _await_goodbye(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if connection.recv(1) == GOODBYE:
                self._end(0)
                if not self._is_last():  # The last one is let go by this node's exit.
                    connection.shutdown(socket.SHUT_RDWR)

    def _await_exit(self) -> None:
        if not await_kill(self.pid):
            poll = select.poll()
            poll.register(self._pidfd, select.POLLIN)
            poll.poll()
        self._end(UNKNOWN_CODE)

    def _end(self, code: int) -> None:
        with self._lock:
            if self._on_exit is None:  # The job cannot start without this rank.
                print(f"[node] process {self.pid} has ended before its job began", file=sys.stderr)
                os._exit(FAILED)
            if not self.ended.is_set():
                self.ended.set()
                self._on_exit(code)
