"""A rank's end of the control link. It belongs to the rank's supervisor, and outlives any actor."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable

import zmq

from actorcomm.cluster import liveness, wire
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.pump import NOW, Pump
from actorcomm.cluster.secret import Keys
from actorcomm.errors import Disconnected
from actorcomm.protocol import messages
from actorcomm.protocol.messages import Member, News, Terms, View

JOIN_TIMEOUT_S = 60.0


class Uplink:
    """The link of a job of one, which has no node. Everything here runs on the rank's loop."""

    def __init__(self) -> None:
        self.member = Member(0, 0)
        # News stays here until it has been acted on. The node sends a few items per view.
        self.news: deque[News] = deque()
        self.news_arrived = asyncio.Event()
        self.on_probe: Callable[[messages.Probe], None] | None = None
        self.on_tracing: Callable[[messages.Tracing], None] = lambda _: None

    async def join(self, terms: Terms, failure_timeout: float) -> messages.Welcome:
        self._deliver(messages.Install(View(1, (self.member,)), (), ()))
        return messages.Welcome(0, (self.member,), late=False)

    def send(self, message: messages.ToNode) -> None:
        pass

    async def leave(self, leave: messages.Leave, timeout: float) -> None:
        pass

    def close(self) -> None:
        pass

    def _deliver(self, news: News) -> None:
        self.news.append(news)
        self.news_arrived.set()


class NodeUplink(Uplink):
    def __init__(self, ticket: Ticket, dump_pipe: int | None = None) -> None:
        super().__init__()
        self._dumps = None if dump_pipe is None else (threading.get_native_id(), dump_pipe)
        self.member, self._ticket = ticket.member, ticket
        self._answers: asyncio.Queue[messages.ToRank] = asyncio.Queue(maxsize=2)
        keys = Keys(ticket.secret)
        self._context: wire.Context = zmq.Context()
        self._responder, self._liveness_port = liveness.open_responder(self._context, keys)
        socket = wire.open_socket(self._context, zmq.DEALER)
        keys.secure_as_rank(socket)
        socket.connect(ticket.node)
        self._pump = Pump(socket, self._read)

    async def join(self, terms: Terms, failure_timeout: float) -> messages.Welcome:
        version, job, port = messages.PROTOCOL_VERSION, self._ticket.job, self._liveness_port
        self.send(
            messages.Hello(version, job, self.member, terms, failure_timeout, port, self._dumps)
        )
        match await self._answer(JOIN_TIMEOUT_S):
            case messages.Welcome() as welcome:
                return welcome
            case messages.Rejected(reason):
                raise Disconnected(f"the node refused this process: {reason}")
        raise Disconnected(
            f"the node at {self._ticket.node} did not answer in {JOIN_TIMEOUT_S:g} s. It has "
            "ended, or ACTORCOMM_SECRET is not the one that it set."
        )

    def send(self, message: messages.ToNode) -> None:
        if self._pump.is_open:
            self._pump.send(wire.encode(message))

    async def leave(self, leave: messages.Leave, timeout: float) -> None:
        self.send(leave)
        await self._answer(timeout)

    def close(self) -> None:
        self._pump.close()
        self._context.destroy(linger=0)

    async def _answer(self, timeout: float) -> messages.ToRank | None:
        try:
            async with asyncio.timeout(timeout):
                return await self._answers.get()
        except TimeoutError:
            return None

    def _read(self) -> None:
        message = wire.decode(self._pump.receive(NOW), messages.ToRank)
        if isinstance(message, News):
            self._deliver(message)
        elif isinstance(message, messages.Tracing):
            self.on_tracing(message)
        elif not isinstance(message, messages.Probe):
            self._answers.put_nowait(message)
        elif self.on_probe is not None:
            self.on_probe(message)
        else:
            self.send(messages.Finding(message.call, refusal="its tree is still starting"))
