"""Passes descriptors to the ranks of a host, through their node: memfds and connections.

The socket is in Linux's abstract namespace, so it leaves no file. A request is one packet, and
needs both the node's user id and a token that comes from the job's secret.
"""

import asyncio
import contextlib
import hmac
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec

from actorcomm.errors import ActorcommError
from actorcomm.transports.broker_client import (
    REQUEST_TIMEOUT_S,
    Answer,
    BrokerClient,
    Question,
    Request,
    Verb,
    broker_address,
    receive_packet,
    send_packet,
)
from actorcomm.transports.depot import LASTING, Depot, End, Key
from actorcomm.transports.memory import MemoryFile

__all__ = ["LASTING", "Broker", "BrokerClient", "Request"]

MAX_OPEN_REQUESTS = 16_384
ACCEPTS_PER_TURN = 64  # of the loop, which has control messages to handle too
OUT_OF_DESCRIPTORS = "the node is at its limit of open files; raise ulimit -n where it is started"

# Makes a connection from a key, a label, a node's number and whether to use TCP.
Dialer = Callable[[Key, str, int, bool], Awaitable[socket.socket]]


@dataclass(slots=True)
class _Call:
    """An open request. It has a key once it waits for a connection."""

    key: Key | None = None
    cancel: Callable[[], object] = lambda: None


class Broker:
    """The node's end. It keeps the first file offered under each name, until its view retires."""

    def __init__(self, job: str, token: bytes) -> None:
        self.depot = Depot()
        self.dialer: Dialer | None = None
        self._token = token
        self._loop = asyncio.get_running_loop()
        self._calls: dict[socket.socket, _Call] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(broker_address(job))
        self._listener.listen(MAX_OPEN_REQUESTS)
        self._listener.setblocking(False)
        # Given up to tell a rank that there are no more descriptors.
        self._spare: socket.socket | None = socket.socket(socket.AF_UNIX)
        self._loop.add_reader(self._listener, self._accept)

    def retire(self, session: int, view: int) -> None:
        """Drop what is kept for this view and earlier ones, and all of sessions long finished."""
        self.depot.retire(session, view)
        for connection, call in list(self._calls.items()):
            if call.key is not None and self.depot.is_retired(call.key):
                self._fail(connection, _too_late(call.key))

    def close(self) -> None:
        for connection in list(self._calls):
            self._hang_up(connection)
        self._loop.remove_reader(self._listener)
        self._listener.close()
        if self._spare is not None:
            self._spare.close()
        self.depot.close()

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                self._spare = self._spare or socket.socket(socket.AF_UNIX)
                connection = self._listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._turn_away()
            else:
                self._admit(connection)

    def _turn_away(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            send_packet(connection, Answer(error=OUT_OF_DESCRIPTORS), [])
        with contextlib.suppress(OSError):
            self._spare = socket.socket(socket.AF_UNIX)

    def _admit(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        call = self._calls[connection] = _Call()
        if len(self._calls) > MAX_OPEN_REQUESTS:
            remedy = "run fewer ranks on each node"
            self._fail(connection, f"the node has {MAX_OPEN_REQUESTS} open requests; {remedy}")
            return
        self._read(connection)  # The question is usually there already.
        if connection in self._calls:
            self._loop.add_reader(connection, self._read, connection)
            if call.key is None:
                timer = self._loop.call_later(REQUEST_TIMEOUT_S, self._hang_up, connection)
                call.cancel = timer.cancel

    def _read(self, connection: socket.socket) -> None:
        call = self._calls[connection]
        # A rank may die at any moment, and a stranger may send anything: both just get no answer.
        try:
            packet, fds = receive_packet(connection)
            offered = MemoryFile(fds[0]) if fds else None
            question = msgspec.msgpack.decode(packet, type=Question)
        except BlockingIOError:
            return
        except (OSError, ValueError, msgspec.DecodeError):
            self._hang_up(connection)
            return
        if call.key is None and hmac.compare_digest(question.token, self._token):
            call.cancel()
            self._serve(connection, question, offered)
        else:
            self._hang_up(connection)

    def _serve(
        self, connection: socket.socket, question: Question, offered: MemoryFile | None
    ) -> None:
        key, call = Key(question.session, question.view, question.name), self._calls[connection]
        match question.verb:
            case Verb.SHARE:
                if offered is not None:
                    self.depot.files.setdefault(key, offered)
                kept = self.depot.files.get(key)
                self._answer(connection, Answer(), [] if kept is None else [kept.fd])
            case Verb.DROP:
                self.depot.files.pop(key, None)
                self._answer(connection, Answer())
            case Verb.GIVE_BACK:
                self._hang_up(connection)  # First, so that there is a descriptor to spare.
                if offered is not None:
                    end = End(socket.socket(fileno=os.dup(offered.fd)), question.label)
                    self.depot.put(key, end, first=True)
            case _ if self.depot.is_retired(key):
                self._fail(connection, _too_late(key))
            case Verb.ACCEPT:

                def take(end: End) -> bool:
                    return self._answer(connection, Answer(end.label), [end.socket.fileno()])

                call.key, call.cancel = key, lambda: self.depot.withdraw(key, take)
                self.depot.wait(key, take)
            case Verb.DIAL:
                task = self._loop.create_task(self._dial(connection, key, question))
                call.key, call.cancel = key, task.cancel

    async def _dial(self, connection: socket.socket, key: Key, question: Question) -> None:
        try:
            if self.dialer is None:
                raise ActorcommError("the node makes no connections: it is starting or ending")
            with await self.dialer(key, question.label, question.node, question.tcp) as end:
                self._answer(connection, Answer(question.label), [end.fileno()])
        except ActorcommError as error:
            self._fail(connection, str(error))
        finally:
            self._hang_up(connection)

    def _fail(self, connection: socket.socket, error: str) -> None:
        self._answer(connection, Answer(error=error))

    def _answer(self, connection: socket.socket, answer: Answer, fds: Sequence[int] = ()) -> bool:
        """Return whether the answer went out."""
        try:
            send_packet(connection, answer, fds)
        except OSError:
            # If the rank is still there, too many descriptors are on their way to ranks.
            with contextlib.suppress(OSError):
                send_packet(connection, Answer(error=OUT_OF_DESCRIPTORS), [])
            return False
        finally:
            self._hang_up(connection)
        return True

    def _hang_up(self, connection: socket.socket) -> None:
        if (call := self._calls.pop(connection, None)) is not None:
            call.cancel()
            self._loop.remove_reader(connection)
            connection.close()


def _too_late(key: Key) -> str:
    what = "its session" if key.view == LASTING else f"view {key.view}"
    return f"there is no connection for {key.name!r}, because {what} has ended"
