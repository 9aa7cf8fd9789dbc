"""Gives a simulated rank its link to the node, its transports and its courier."""

import asyncio
import contextlib
import contextvars
import random
from functools import partial

from actorcomm.arrays.pool import BufferPool
from actorcomm.cluster.uplink import Uplink
from actorcomm.errors import Disconnected
from actorcomm.protocol import messages
from actorcomm.protocol.messages import News, Terms
from actorcomm.testing.courier import PostOffice, SimulatedCourier
from actorcomm.testing.fabric import Fabric, Stream
from actorcomm.testing.lane import SimulatedLane
from actorcomm.testing.node import Node
from actorcomm.testing.process import Process
from actorcomm.transports.assembly import Seating
from actorcomm.transports.base import Transport
from actorcomm.transports.courier import Courier, Mailroom
from actorcomm.transports.linked import LinkStages
from actorcomm.transports.scheduled import ScheduledTransport


class SimulatedVenue:
    """Implements `Venue`. `offices` has each session's, and is the same on all ranks."""

    def __init__(
        self,
        process: Process,
        node: Node,
        fabric: Fabric,
        offices: dict[int, PostOffice],
        rng: random.Random,
    ) -> None:
        self._process, self._node, self._fabric = process, node, fabric
        self._offices, self._rng = offices, rng

    def take_device(self, named: str | None) -> None:
        """Simulated ranks share their process's."""

    def open_library(self, transport: str) -> None:
        """Everything travels over the simulated links."""

    def open_uplink(self) -> Uplink:
        return _SimulatedUplink(self._process, self._node)

    def open_transport(self, session: int, transport: str, seating: Seating) -> Transport:
        streams, place = self._node.views[session, seating.view], seating.place

        def stream(sender: int, receiver: int) -> Stream:
            if (key := (seating.name, sender, receiver)) not in streams:
                streams[key] = Stream(self._fabric, seating.ranks[receiver])
            return streams[key]

        size, die = len(seating.ranks), partial(self._node.kill, self._process)
        lane = SimulatedLane(self._process, place, size, stream, self._rng, die)
        peers = [member for member in range(size) if member != place]
        linked = LinkStages(place, size, seating.planner, seating.pool)
        return ScheduledTransport(peers, lane, lane, linked)

    def open_courier(
        self, session: int, transport: str, mailroom: Mailroom, pool: BufferPool
    ) -> Courier | None:
        office = self._offices.setdefault(session, PostOffice(self._fabric))
        return SimulatedCourier(self._process, office, mailroom)


class _SimulatedUplink(Uplink):
    def __init__(self, process: Process, node: Node) -> None:
        super().__init__()
        self.member, self._process, self._node = process.member, process, node
        self._answers: asyncio.Queue[messages.ToRank] = asyncio.Queue(maxsize=2)
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._is_open = True

    async def join(self, terms: Terms, failure_timeout: float) -> messages.Welcome:
        self._node.hello(self._process, terms, failure_timeout, self._hear)
        answer = await self._answers.get()
        if isinstance(answer, messages.Rejected):
            raise Disconnected(f"the node refused this process: {answer.reason}")
        assert isinstance(answer, messages.Welcome)
        return answer

    def send(self, message: messages.ToNode) -> None:
        if self._is_open:
            self._node.tell(self._process, message)

    async def leave(self, leave: messages.Leave, timeout: float) -> None:
        self.send(leave)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._answers.get()

    def close(self) -> None:
        self._is_open = False

    def _hear(self, message: messages.ToRank) -> None:
        if self._is_open:
            self._loop.call_soon_threadsafe(self._take, message, context=self._context)

    def _take(self, message: messages.ToRank) -> None:
        if isinstance(message, News):
            self._deliver(message)
        else:
            self._answers.put_nowait(message)
