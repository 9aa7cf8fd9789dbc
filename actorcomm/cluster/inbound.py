"""The casts and calls that arrive over one connection. Reading them never waits for an actor."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING, Any

from actorcomm.actors import cycles
from actorcomm.actors.cell import Cell
from actorcomm.actors.inbox import on_loop
from actorcomm.actors.local import LocalRef
from actorcomm.actors.mailbox import Receipt
from actorcomm.cluster import payloads
from actorcomm.cluster.names import MAX_PATH_LENGTH
from actorcomm.errors import ActorDied, CallCycle, InvalidArgument, Refuse, describe_reason
from actorcomm.protocol import records
from actorcomm.protocol.window import Window

if TYPE_CHECKING:
    from actorcomm.cluster.connection import Connection

SWEEP_EVERY_S = 1.0

log = logging.getLogger("actorcomm")


class Inbound:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.loop = connection, connection.loop
        self.casts_received = self._undecodable = 0
        self._casts, self._calls = Window(), Window()
        self._taken: dict[str, records.Taken] = {}
        self._open: dict[int, _Answer] = {}
        self._forgotten: dict[int, _Answer] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def on_cast(self, cast: records.Cast) -> None:
        connection, payload = self.connection, self.connection.payload_of(cast)
        _admit(self._casts, cast.path, len(payload))
        self.casts_received += 1
        receipt = _Receipt(self, cast.path, len(payload))
        if (ref := connection.names.find(cast.path)) is None or ref.root.reason is not None:
            log.info("a cast from node %r for %r found no such actor", connection.name, cast.path)
            receipt.close()
            return
        try:
            message = payloads.decode(payload, connection.revive)
        except InvalidArgument as error:
            self._undecodable += 1
            level = logging.WARNING if self._undecodable.bit_count() == 1 else logging.INFO
            text = "dropped a cast from node %r for actor %r that cannot be decoded: %s"
            log.log(level, text, connection.name, cast.path, error)
            receipt.close()
            on_loop(ref._loop, ref._bury, None, error)
        else:
            on_loop(ref._loop, ref.deliver, message, receipt, cast.has_waited)

    def on_call(self, call: records.Call) -> None:
        connection, payload = self.connection, self.connection.payload_of(call)
        _admit(self._calls, call.path, len(payload))
        if call.number in self._open or len(call.chain) > cycles.MAX_CHAIN:
            raise ValueError("a call is malformed")
        answer = self._open[call.number] = _Answer(self, call, len(payload))
        if (ref := connection.names.find(call.path)) is None or ref.root.reason is not None:
            self.settle(answer, records.Died(call.number, "noproc", False))
            return
        try:
            message = payloads.decode(payload, connection.revive)
        except InvalidArgument as error:
            self.settle(answer, records.Unfit(call.number, str(error), False))
        else:
            on_loop(ref._loop, answer.ask, ref, message)

    def on_forget(self, forget: records.Forget) -> None:
        if (answer := self._open.get(forget.number)) is not None:
            self._forgotten[forget.number] = answer
            self._sweeper = self._sweeper or self.loop.call_later(SWEEP_EVERY_S, self._sweep)

    def settle(self, answer: _Answer, outcome: records.Outcome) -> None:
        if self._open.pop(answer.number, None) is not None:
            self._forgotten.pop(answer.number, None)
            self._calls.remove(answer.path, 1, answer.nbytes)
            self.connection.send(outcome)

    def note_taken(self, path: str, nbytes: int) -> None:
        self._casts.remove(path, 1, nbytes)
        if (taken := self._taken.get(path)) is None:
            self._taken[path] = records.Taken(path, 1, nbytes)
            self.connection.flush_soon()
        else:
            taken.count += 1
            taken.nbytes += nbytes

    def confirmations(self) -> list[records.Taken]:
        taken, self._taken = self._taken, {}
        return list(taken.values())

    def close(self) -> None:
        """What is in a mailbox is still handled."""
        answers, self._open, self._forgotten = self._open, {}, {}
        for answer in answers.values():
            answer.drop_if_deferred()
        if self._sweeper is not None:
            self._sweeper.cancel()

    def _sweep(self) -> None:
        """A forgotten call takes up room for as long as it is in a mailbox, but no longer."""
        self._sweeper = None
        for answer in list(self._forgotten.values()):
            answer.drop_if_deferred()
        if self._forgotten:
            self._sweeper = self.loop.call_later(SWEEP_EVERY_S, self._sweep)


def _admit(window: Window, path: str, nbytes: int) -> None:
    if len(path) > MAX_PATH_LENGTH:
        raise ValueError("an actor's name is too long")
    if not window.has_room(path):
        raise ValueError("more messages are in flight than the limit allows")
    window.add(path, nbytes)


class _Receipt(Receipt):
    __slots__ = ("_inbound", "_nbytes", "_path")

    def __init__(self, inbound: Inbound, path: str, nbytes: int) -> None:
        self._inbound, self._path, self._nbytes = inbound, path, nbytes

    def close(self) -> None:
        on_loop(self._inbound.loop, self._inbound.note_taken, self._path, self._nbytes)


class _Answer:
    """The way back to a caller. The actor may be on another loop than the connection."""

    __slots__ = ("_cell", "_inbound", "_is_done", "chain", "nbytes", "number", "path")

    def __init__(self, inbound: Inbound, call: records.Call, nbytes: int) -> None:
        self._inbound, self.nbytes, self._is_done = inbound, nbytes, False
        self.number, self.path, self.chain = call.number, call.path, call.chain
        self._cell: Cell | None = None

    def ask(self, ref: LocalRef[Any], message: object) -> None:
        try:
            self._cell = cell = ref._require()
            if self.chain:
                cycles.check_remote(self.chain, cell)
        except (ActorDied, CallCycle) as error:
            self.set_exception(error)
        else:
            # Past its limit, or later messages would overtake it. The window bounds these.
            cell.mailbox.put(message, self)

    def done(self) -> bool:
        return self._is_done

    def set_result(self, result: Any, /) -> None:
        if (payload := self._encode(result, "its answer")) is not None:
            self._settle(records.Result(payload, self.number))

    def set_exception(self, error: BaseException, /) -> None:
        if isinstance(error, Refuse):
            if (payload := self._encode(error.reason, "the reason of its refusal")) is not None:
                detail = payloads.clip(str(error.detail))
                self._settle(records.Refused(payload, self.number, detail))
        elif isinstance(error, CallCycle):
            self._settle(records.Cycle(self.number, error.names))
        else:
            assert isinstance(error, ActorDied)
            cause = payloads.cause_of(error.reason)
            self._settle(records.Died(self.number, cause, error.delivered))

    def drop_if_deferred(self) -> None:
        if (cell := self._cell) is not None and self in cell.belongings:
            on_loop(cell.loop, cell.belongings.pop, self, None)
            self.set_result(None)

    def _encode(self, value: object, what: str) -> bytes | None:
        try:
            return payloads.encode(value, self._inbound.connection.describe, what)
        except Exception as error:  # The value's own methods may raise anything.
            is_ours = isinstance(error, InvalidArgument)
            text = str(error) if is_ours else f"{what} cannot be sent: {describe_reason(error)}"
            self._settle(records.Unfit(self.number, payloads.clip(text), True))
            return None

    def _settle(self, outcome: records.Outcome) -> None:
        self._is_done = True
        on_loop(self._inbound.loop, self._inbound.settle, self, outcome)
