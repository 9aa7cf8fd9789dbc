"""A rank's end of the broker, and the packets that the two exchange."""

import array
import contextlib
import enum
import os
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from actorcomm.errors import ActorcommError, InvalidArgument, require_count
from actorcomm.transports.memory import MemoryFile

MAX_NAME_BYTES = 128
MAX_PACKET_BYTES = 4096
REQUEST_TIMEOUT_S = 60.0

_RAISE_THE_LIMIT = "is at its limit of open files; raise ulimit -n"


class Verb(enum.IntEnum):
    SHARE = 0
    DROP = 1
    DIAL = 2
    ACCEPT = 3
    GIVE_BACK = 4


class Question(msgspec.Struct, array_like=True, frozen=True):
    token: bytes
    verb: Verb
    session: int
    view: int
    name: str
    label: str = ""
    node: int = 0
    tcp: bool = False


class Answer(msgspec.Struct, array_like=True, frozen=True):
    label: str = ""
    error: str | None = None


def broker_address(job: str) -> str:
    return f"\0actorcomm-{job}"


def send_packet(connection: socket.socket, packet: Question | Answer, fds: Sequence[int]) -> None:
    socket.send_fds(connection, [msgspec.msgpack.encode(packet)], fds)


def receive_packet(connection: socket.socket) -> tuple[bytes, list[int]]:
    """One packet, and its descriptor if it has one and this process has room for it."""
    fds = array.array("i")
    # socket.recv_fds ignores its flags, and setting close-on-exec afterwards races with a fork.
    packet, extras, _, _ = connection.recvmsg(
        MAX_PACKET_BYTES, socket.CMSG_LEN(fds.itemsize), socket.MSG_CMSG_CLOEXEC
    )
    for level, kind, data in extras:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(data)
    return packet, list(fds)


class Request:
    """A connection that the node has been asked for. Close it, also after `result`."""

    def __init__(self, job: str, question: Question, fds: Sequence[int] = ()) -> None:
        self._job, self._question, self._owner = job, question, os.getpid()
        try:
            with contextlib.ExitStack() as on_error:
                connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._connection = on_error.enter_context(connection)
                # This waits only while the node's backlog is full; without blocking it would fail.
                limit = struct.pack("ll", int(REQUEST_TIMEOUT_S), 0)
                connection.setblocking(True)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
                connection.connect(broker_address(job))
                connection.setblocking(False)
                with contextlib.suppress(ConnectionError):  # The answer says why it hung up.
                    send_packet(connection, question, fds)
                on_error.pop_all()
        except OSError as error:
            raise ActorcommError(
                f"cannot ask the node for a connection ({error}); it has ended, or this rank "
                + _RAISE_THE_LIMIT
            ) from error

    def fileno(self) -> int:
        """Readable once the answer is there."""
        return self._connection.fileno()

    def result(self) -> tuple[socket.socket, str]:
        """Take the socket and its label, once. Too early a call raises BlockingIOError."""
        try:
            packet, fds = receive_packet(self._connection)
        except ConnectionResetError:  # The node left our question unread. Its answer comes next.
            packet, fds = receive_packet(self._connection)
        if not packet:
            raise ActorcommError(
                f"the node gave no connection for {self._question.name!r}: it is ending, or this "
                "rank has another secret. The node's output has the cause."
            )
        answer = msgspec.msgpack.decode(packet, type=Answer)
        if answer.error is not None:
            raise ActorcommError(answer.error)
        if not fds:
            raise ActorcommError(f"a connection was lost, because this rank {_RAISE_THE_LIMIT}")
        end = socket.socket(fileno=fds[0])
        end.setblocking(False)
        return end, answer.label

    def close(self) -> None:
        """Stop a dial. An accepted end that was not taken goes back to the head of its queue."""
        with self._connection, contextlib.suppress(OSError, ActorcommError):
            if os.getpid() == self._owner:  # A forked child only drops its copy.
                # From here on the node cannot answer, so either it has the end or we do.
                self._connection.shutdown(socket.SHUT_RDWR)
                if self._question.verb is Verb.ACCEPT:
                    self._give_back(*self.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _give_back(self, end: socket.socket, label: str) -> None:
        question = msgspec.structs.replace(self._question, verb=Verb.GIVE_BACK, label=label)
        with end:
            Request(self._job, question, [end.fileno()]).close()


@dataclass(frozen=True, slots=True)
class BrokerClient:
    """A rank's end, for one view or for `LASTING`. Only `share` and `drop` wait for the node."""

    job: str
    token: bytes
    session: int
    view: int

    def share(self, name: str, offer: MemoryFile | None = None) -> MemoryFile:
        """Return the file that was first offered under this name, which may be `offer`."""
        fds = self._ask(Verb.SHARE, name, [] if offer is None else [offer.fd])
        if not fds:
            raise ActorcommError(
                f"the shared memory {name!r} did not arrive from the node; one of the two "
                "processes may be at its limit of open files (ulimit -n)"
            )
        return MemoryFile(fds[0])

    def drop(self, name: str) -> None:
        self._ask(Verb.DROP, name, [])

    def dial(self, name: str, label: str, node: int, tcp: bool) -> Request:
        """Connect to a node, which queues the other end under `name`, with `label`.

        Without `tcp` it must be this rank's own node, and the ends are a Unix socket pair.
        """
        _require_short("name", name)
        _require_short("label", label)
        node = require_count("a node's number", node, 0)
        place = (self.session, self.view, name)
        return Request(self.job, Question(self.token, Verb.DIAL, *place, label, node, bool(tcp)))

    def accept(self, name: str) -> Request:
        """Ask for the next end under this name, whenever it comes."""
        _require_short("name", name)
        return Request(self.job, Question(self.token, Verb.ACCEPT, self.session, self.view, name))

    def _ask(self, verb: Verb, name: str, fds: list[int]) -> list[int]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(REQUEST_TIMEOUT_S)
            connection.connect(broker_address(self.job))
            send_packet(connection, Question(self.token, verb, self.session, self.view, name), fds)
            return receive_packet(connection)[1]


def _require_short(what: str, text: str) -> None:
    if len(text.encode()) > MAX_NAME_BYTES:
        raise InvalidArgument(
            f"a connection's {what} has at most {MAX_NAME_BYTES} bytes; shorten {text!r}"
        )
