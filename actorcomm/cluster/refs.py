"""References to actors on other nodes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from actorcomm.actors import cycles
from actorcomm.actors.cell import Cell, is_undead, undead
from actorcomm.actors.crossing import Withdraw
from actorcomm.actors.inbox import on_loop
from actorcomm.actors.local import LocalRef
from actorcomm.actors.ref import Message, Ref
from actorcomm.actors.ties import End
from actorcomm.cluster import payloads
from actorcomm.cluster.outbound import Request, node_down
from actorcomm.cluster.peer import Peer
from actorcomm.cluster.tethers import Tether
from actorcomm.errors import ActorDied
from actorcomm.protocol import records

if TYPE_CHECKING:
    from actorcomm.cluster.connection import Connection

MAX_CALLER_LENGTH = 256  # of a name in a chain of calls

log = logging.getLogger("actorcomm")


class RemoteRef(Ref[Message]):
    __slots__ = ("_mesh", "path", "peer")

    def __init__(self, peer: Peer, path: str) -> None:
        super().__init__(f"{path}@{peer.label}", peer.mesh.loop)
        self.peer, self.path, self._mesh = peer, path, peer.mesh

    def __hash__(self) -> int:
        return hash(self.path)  # The node of an address gets its name later.

    def cast(self, message: Message) -> None:
        if undead and is_undead():  # Nothing may follow its `Down`.
            log.info("a cast for actor %r was dropped: its sender had been killed", self.name)
            return
        self.peer.cast(self.name, self.path, payloads.encode(message, self._mesh.describe))

    @property
    def _identity(self) -> Hashable:
        return self.peer.name, self.path

    def _offer(self, message: Message) -> asyncio.Future[None] | None:
        return self._offer_payload(payloads.encode(message, self._mesh.describe))

    def _prepare_offer(self, message: Message) -> Callable[[], asyncio.Future[None] | None]:
        payload = payloads.encode(message, self._mesh.describe)
        return lambda: self._offer_payload(payload)

    def _offer_payload(self, payload: bytes) -> asyncio.Future[None] | None:
        connection = self.peer.connection
        if connection is not None and connection.outbound.may_go(self.path, is_call=False):
            connection.outbound.cast(self.path, payload, has_waited=True)
            return None
        request = Request(self.name, self.path, payload, None, self._loop.create_future())
        request.future.add_done_callback(lambda _: request.withdraw())
        self.peer.submit(request)
        return request.future

    def _request(
        self, message: Message, answer: asyncio.Future[Any], caller: Cell | None
    ) -> Withdraw:
        payload = payloads.encode(message, self._mesh.describe)
        return self._submit(payload, () if caller is None else self._wait_as(caller), answer)

    def _prepare_request(
        self, message: Message, caller: Cell | None
    ) -> Callable[[asyncio.Future[Any]], Withdraw]:
        payload = payloads.encode(message, self._mesh.describe)
        return partial(self._submit, payload, () if caller is None else self._wait_as(caller))

    def _submit(self, payload: bytes, chain: cycles.Chain, answer: asyncio.Future[Any]) -> Withdraw:
        self.peer.submit(request := Request(self.name, self.path, payload, chain, answer))
        return request.withdraw

    def _wait_as(self, caller: Cell) -> cycles.Chain:
        cycles.Waiting(caller, None)
        callers = cycles.chain_of(caller, self._mesh.name)
        return [(name[-MAX_CALLER_LENGTH:], token) for name, token in callers]

    def _kill(self) -> None:
        self.peer.submit(_Kill(self.path))

    def _tie(self, near: End, linked: Ref[Any] | None) -> End:
        own_path = self._mesh.names.path_of(linked) if isinstance(linked, LocalRef) else None
        tether = Tether(self._loop, near, self.path, own_path)
        if self._mesh.is_closed:
            tether.fail(self._mesh.why_closed)
        else:
            on_loop(self._loop, self.peer.submit, tether)
        return tether

    def _require_loop(self) -> None:
        if self._mesh.is_closed:
            raise node_down(self.name, self._mesh.why_closed, delivered=False)
        super()._require_loop()


class _Kill:
    def __init__(self, path: str) -> None:
        self._path = path

    def start(self, connection: Connection) -> None:
        connection.send(records.Kill(self._path))

    def fail(self, why: str) -> None:
        pass


class GoneRef(Ref[Message]):
    """It has come back to its own node, where nothing is left of its actor."""

    __slots__ = ()

    def cast(self, message: Message) -> None:
        log.info("a cast for actor %r was never handled (noproc)", self.name)

    @property
    def _identity(self) -> Hashable:
        return self.name

    def _offer(self, message: Message) -> None:
        raise ActorDied(self.name, "noproc", delivered=False)

    def _request(self, message: Message, answer: asyncio.Future[Any], caller: Cell | None) -> None:
        self._offer(message)

    def _kill(self) -> None:
        pass

    def _tie(self, near: End, linked: Ref[Any] | None) -> End:
        near.exited("noproc")
        return Tether(self._loop, None, self.name, None)
