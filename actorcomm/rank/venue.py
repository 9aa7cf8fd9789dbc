"""Where a rank runs: what gives it its link to the node, its transports and its courier."""

from contextvars import ContextVar
from typing import Protocol

from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.loops import IS_NATIVE
from actorcomm.arrays.pool import BufferPool
from actorcomm.cluster.addresses import choose_host
from actorcomm.cluster.dumps import offer_dumps
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.uplink import NodeUplink, Uplink
from actorcomm.rank.mpi_world import join_mpi_world
from actorcomm.transports import assembly
from actorcomm.transports.assembly import Seating
from actorcomm.transports.base import Transport
from actorcomm.transports.broker import LASTING, BrokerClient
from actorcomm.transports.courier import Courier, LinkCourier, Mailroom
from actorcomm.transports.gloo import Gloo
from actorcomm.transports.library import Library
from actorcomm.transports.nccl import Nccl


class Venue(Protocol):
    """`transport` is the option of `connect()`."""

    def take_device(self, named: str | None) -> None:
        """In the thread that calls `connect()`, which may name a device."""

    def open_library(self, transport: str) -> Library | None:
        """The one that moves payloads, or by default those of GPUs. Raises `Unavailable`."""

    def open_uplink(self) -> Uplink: ...
    def open_transport(self, session: int, transport: str, seating: Seating) -> Transport: ...
    def open_courier(
        self, session: int, transport: str, mailroom: Mailroom, pool: BufferPool
    ) -> Courier | None:
        """None where there is no other rank."""


class ProcessVenue:
    """A process of a node's, or without a ticket, a job of one."""

    def __init__(self, ticket: Ticket | None, op_timeout: float) -> None:
        self._ticket, self._op_timeout = ticket, op_timeout
        # Here, since the thread that registers first gets faulthandler's only spare stack.
        self._dump_pipe = None if ticket is None else offer_dumps()

    def take_device(self, named: str | None) -> None:
        if (ticket := self._ticket) is None:
            this_rank.assign(named, 0)
        else:
            this_rank.assign(named or ticket.device, ticket.local_rank)

    def open_library(self, transport: str) -> Library | None:
        if transport in ("auto", "nccl"):
            return Nccl(this_rank.require())
        if transport == "gloo":
            return Gloo(self._ticket.host if self._ticket else "", choose_host, self._op_timeout)
        if transport == "mpi":
            return join_mpi_world().library
        return None

    def open_uplink(self) -> Uplink:
        return Uplink() if self._ticket is None else NodeUplink(self._ticket, self._dump_pipe)

    def open_transport(self, session: int, transport: str, seating: Seating) -> Transport:
        broker = None if self._ticket is None else _broker(self._ticket, session, seating.view)
        return assembly.open_transport(seating, broker, transport if IS_NATIVE else "tcp")

    def open_courier(
        self, session: int, transport: str, mailroom: Mailroom, pool: BufferPool
    ) -> Courier | None:
        if self._ticket is None:
            return None
        broker = _broker(self._ticket, session, LASTING)
        tcp_only = transport == "tcp" or not IS_NATIVE
        return LinkCourier(self._ticket.member, broker, tcp_only, pool, mailroom)


assigned_venue: ContextVar[Venue | None] = ContextVar("assigned_venue", default=None)


def _broker(ticket: Ticket, session: int, view: int) -> BrokerClient:
    return BrokerClient(ticket.job, Keys(ticket.secret).broker_token, session, view)
