"""The casts and calls that this node makes over one connection, and those that wait for room."""

from __future__ import annotations

import asyncio
import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Protocol

from actorcomm.actors.cycles import Chain
from actorcomm.cluster import payloads
from actorcomm.errors import (
    ActorDied,
    CallCycle,
    Disconnected,
    InvalidArgument,
    Refuse,
    RemoteError,
)
from actorcomm.protocol import records
from actorcomm.protocol.window import Window

if TYPE_CHECKING:
    from actorcomm.cluster.connection import Connection


class Errand(Protocol):
    """Whatever is to go to another node, and may have to wait for a connection."""

    def start(self, connection: Connection) -> None: ...
    def fail(self, why: str) -> None: ...


def node_down(name: str, why: str, delivered: bool) -> ActorDied:
    error = ActorDied(name, "nodedown", delivered)
    error.__cause__ = Disconnected(why)
    return error


class Request:
    """A call, or a `send` if it has no `chain`. Its sender waits for `future`."""

    __slots__ = (
        *("chain", "connection", "future", "name", "nbytes", "number", "path", "payload", "queue"),
    )

    def __init__(
        self, name: str, path: str, payload: bytes, chain: Chain | None, future: asyncio.Future[Any]
    ) -> None:
        self.name, self.path, self.chain, self.future = name, path, chain, future
        self.payload, self.nbytes = payload, len(payload)
        self.queue: dict[Any, None] | None = None  # in which it waits
        self.connection: Connection | None = None  # once it has left
        self.number = 0

    def start(self, connection: Connection) -> None:
        connection.outbound.request(self)

    def fail(self, why: str) -> None:
        if not self.future.done():
            self.future.set_exception(node_down(self.name, why, self.connection is not None))

    def withdraw(self) -> bool:
        if self.connection is not None:
            self.connection.send(records.Forget(self.number))
        elif self.queue is not None:
            self.queue.pop(self, None)
        return self.connection is None


class Outbound:
    """A cast never waits here, or the exit of its sender could overtake it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.casts, self._calls = Window(), Window()
        self.casts_sent = 0
        self._numbers = itertools.count(1)
        self._pending: dict[int, Request] = {}
        self._parked: dict[tuple[str, bool], OrderedDict[Request, None]] = {}

    def cast(self, path: str, payload: bytes, has_waited: bool = False) -> None:
        self.casts.add(path, len(payload))
        self.casts_sent += 1
        self._connection.send(records.Cast(payload, path, has_waited))

    def may_go(self, path: str, is_call: bool) -> bool:
        if self._parked and self._parked.get((path, is_call)):
            return False
        return self._calls.has_room(path) if is_call else self.casts.is_comfortable(path)

    def request(self, request: Request) -> None:
        if self.may_go(request.path, is_call := request.chain is not None):
            self._let_go(request)
        else:
            request.queue = self._parked.setdefault((request.path, is_call), OrderedDict())
            request.queue[request] = None

    def on_taken(self, taken: records.Taken) -> None:
        self._make_room(self.casts, taken.path, taken.count, taken.nbytes)

    def on_outcome(self, outcome: records.Outcome) -> None:
        connection = self._connection
        payload = connection.payload_of(outcome) if isinstance(outcome, records.Carrier) else b""
        if (request := self._pending.pop(outcome.number, None)) is None:
            raise ValueError("it answered a call that was never made")
        if not (future := request.future).done():
            try:
                value = payloads.decode(payload, connection.revive) if len(payload) else None
            except InvalidArgument as error:
                text = f"the answer of actor {request.name!r} could not be decoded: {error}"
                future.set_exception(RemoteError(type(error).__name__, text))
            else:
                if isinstance(outcome, records.Result):
                    future.set_result(value)
                else:
                    future.set_exception(_error_of(outcome, request.name, value))
        self._make_room(self._calls, request.path, 1, request.nbytes)

    def fail(self, why: str) -> None:
        pending, parked, self._pending, self._parked = self._pending, self._parked, {}, {}
        for request in itertools.chain(pending.values(), *parked.values()):
            request.fail(why)

    def _let_go(self, request: Request) -> None:
        if request.future.done():
            return
        payload, request.payload = request.payload, b""
        if request.chain is None:
            self.cast(request.path, payload, has_waited=True)
            request.future.set_result(None)
            return
        request.connection, request.number = self._connection, next(self._numbers)
        self._pending[request.number] = request
        self._calls.add(request.path, request.nbytes)
        chain = tuple(request.chain)
        self._connection.send(records.Call(payload, request.path, request.number, chain))

    def _make_room(self, window: Window, path: str, count: int, nbytes: int) -> None:
        if not self._parked:
            window.remove(path, count, nbytes)
            return
        lanes = list(self._parked) if window.is_exhausted else [(path, window is self._calls)]
        window.remove(path, count, nbytes)
        for lane in lanes:
            has_room = self._calls.has_room if lane[1] else self.casts.is_comfortable
            queue = self._parked.get(lane)
            while queue and has_room(lane[0]):
                self._let_go(queue.popitem(last=False)[0])
            if not queue:
                self._parked.pop(lane, None)


def _error_of(outcome: records.Outcome, name: str, value: object) -> Exception:
    match outcome:
        case records.Refused(detail=detail):
            return Refuse(value, detail)
        case records.Cycle(names=names):
            return CallCycle(names)
        case records.Died(cause=cause, delivered=delivered):
            error = ActorDied(name, reason := payloads.reason_of(cause), delivered)
            error.__cause__ = reason if isinstance(reason, BaseException) else None
            return error
        case records.Unfit(text=text, delivered=True):
            return RemoteError("InvalidArgument", f"actor {name!r} handled the message, but {text}")
    assert isinstance(outcome, records.Unfit)
    return InvalidArgument(f"the node of actor {name!r} cannot decode the message: {outcome.text}")
