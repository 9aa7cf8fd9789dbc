"""The one ordered connection between two nodes, from the end of its handshake to its loss."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from actorcomm.actors import Ref
from actorcomm.cluster.addresses import is_loopback
from actorcomm.cluster.framing import Deframer, Framer
from actorcomm.cluster.inbound import Inbound
from actorcomm.cluster.line import Line
from actorcomm.cluster.outbound import Outbound
from actorcomm.cluster.tethers import Tethers
from actorcomm.errors import Disconnected
from actorcomm.protocol import records
from actorcomm.protocol.joining import Address

if TYPE_CHECKING:
    from actorcomm.cluster.mesh import Mesh
    from actorcomm.cluster.peer import Peer

log = logging.getLogger("actorcomm")


class Connection:
    """What is sent in one turn of the loop shares frames."""

    def __init__(self, mesh: Mesh, line: Line, hello: records.Hello) -> None:
        self.name, self.incarnation, self.address = hello.name, hello.incarnation, hello.address
        self.loop, self.names, self.describe = mesh.loop, mesh.names, mesh.describe
        self.peers: list[Peer] = []  # that lead here: by its name, and by addresses
        self.is_open, self.ended = True, asyncio.Event()
        self._mesh, self._line = mesh, line
        self._framer, self._deframer = Framer(line.send), Deframer()
        self.payload_of = self._deframer.payload_of
        self._is_due = self._has_said_bye = False
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[records.There]] = {}
        self.outbound, self._inbound, self.tethers = Outbound(self), Inbound(self), Tethers(self)
        outcomes = records.Result, records.Refused, records.Died, records.Cycle, records.Unfit
        self._handlers: dict[type, Callable[[Any], None]] = {
            **dict.fromkeys(outcomes, self.outbound.on_outcome),
            records.Taken: self.outbound.on_taken,
            records.Cast: self._inbound.on_cast,
            records.Call: self._inbound.on_call,
            records.Forget: self._inbound.on_forget,
            records.Tie: self.tethers.on_tie,
            records.Loosened: self.tethers.on_loosened,
            records.Bulk: self._deframer.expect,
            records.Kill: self._on_kill,
            records.Where: lambda where: self.send(mesh.locate(where, self)),
            records.There: self._on_there,
            records.CallUp: lambda call: mesh.peer(str(self.from_here(call.address))).connect(),
            records.Bye: self._on_bye,
        }

    def begin_reading(self) -> None:
        self._line.hand_to(self._on_frame, self.drop)

    def send(self, record: records.Record) -> None:
        if not self._has_said_bye:
            self._framer.add(record)
            if not self._is_due:
                self.flush_soon()

    def flush_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon(self._flush)

    async def ask_where(self, node: str) -> records.There:
        if not self.is_open:
            raise Disconnected(f"node {self.name!r} is down")
        number = next(self._numbers)
        answer: asyncio.Future[records.There] = self.loop.create_future()
        self._questions[number] = answer
        self.send(records.Where(number, node))
        try:
            return await answer
        finally:
            del self._questions[number]

    def revive(self, described: list[Any]) -> Ref[Any]:
        node, path, *address = described
        return self._mesh.revive(node, path, self.from_here(Address(*address)) if address else None)

    def from_here(self, address: Address) -> Address:
        """What the other node reaches through loopback is on its host."""
        if self.address is None or is_loopback(self.address.host) or not is_loopback(address.host):
            return address
        return address._replace(host=self.address.host)

    def say_bye(self, reason: str) -> None:
        """The other node answers with its own, once it has read all before this."""
        self.send(records.Bye(reason, self._inbound.casts_received))
        self._has_said_bye = True
        self._framer.flush()

    def drop(self, why: str, casts_lost: int | None = None) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self.say_bye(why)
        self._line.close()
        self._mesh.forget(self)
        if count := self.outbound.casts.count if casts_lost is None else casts_lost:
            text = "node %r is down (%s), and %d casts to it may have been lost"
            log.warning(text, self.name, why, count)
        self.outbound.fail(why)
        self._inbound.close()
        self.tethers.fail(why)
        for question in self._questions.values():
            if not question.done():
                question.set_exception(Disconnected(f"node {self.name!r} went down"))
        while self.peers:
            self.peers.pop().detach(why, has_warned=bool(count))
        self.ended.set()

    def _flush(self) -> None:
        for taken in self._inbound.confirmations():
            self.send(taken)
        self._is_due = False
        self._framer.flush()
        self._mesh.vigil.extend()

    def _on_frame(self, frame: bytes) -> None:
        try:
            for record in self._deframer.read(frame) if self.is_open else ():
                if self.is_open:
                    self._handlers[type(record)](record)
        except ValueError as error:
            self._mesh.warn(f"hung up on node {self.name!r}: {error}")
            self.drop(f"the protocol was broken: {error}")
        except BaseException:
            self.drop("a message could not be handled")  # The rest of its frame is lost.
            raise

    def _on_kill(self, kill: records.Kill) -> None:
        if (ref := self.names.find(kill.path)) is not None:
            ref.kill()

    def _on_there(self, there: records.There) -> None:
        if (question := self._questions.get(there.number)) is not None and not question.done():
            question.set_result(there)

    def _on_bye(self, bye: records.Bye) -> None:
        self.drop(bye.reason[:1000], max(0, self.outbound.casts_sent - bye.casts))
