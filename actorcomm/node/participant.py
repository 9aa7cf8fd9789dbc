"""A node's part in one job: it finds the job, reports its ranks' events, and obeys orders."""

import asyncio
import secrets
import signal
from collections.abc import Callable
from dataclasses import dataclass

import zmq.asyncio

from actorcomm.actors import Actor, Reason
from actorcomm.cluster.addresses import LOOPBACK, is_loopback, is_wildcard, local_end
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.listeners import address_of, listen_for_payloads
from actorcomm.cluster.search import Search
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.trunk import Trunk
from actorcomm.errors import ActorcommError, Disconnected
from actorcomm.node.console import Console
from actorcomm.node.options import DEFAULT_RESTARTS, NodeOptions
from actorcomm.node.process import Starter
from actorcomm.node.ranks import Ranks
from actorcomm.node.roles import Founder, Joiner
from actorcomm.node.roster import Roster
from actorcomm.protocol.actions import Say
from actorcomm.protocol.events import Event, Exited, Interrupted, Joining
from actorcomm.protocol.job import name_signal
from actorcomm.protocol.joining import FOUNDERS_HOST, Address, Invitation, Redirect
from actorcomm.protocol.orders import FAILED, REFUSED, Directory, End, Order, Signal


@dataclass(frozen=True, slots=True)
class _Place:
    """A node's part in the job that it has found."""

    role: Founder | Joiner
    ranks: Ranks
    founders_host: str  # as this node reaches it
    own_address: Address  # likewise
    advertised: Address  # as other nodes do


class Participant(Actor[Event | Order]):
    """Stops by itself on its last order. It cannot be restarted, since ranks die with it.

    `gate` is the node's, if other nodes may join there. `on_roster` is called once it is in the
    job, and `on_end` gets the last order, or the crash.
    """

    def __init__(
        self,
        options: NodeOptions,
        keys: Keys,
        gate: Gate | None,
        console: Console,
        start: Starter,
        on_roster: Callable[[Roster], None],
        on_end: Callable[[End | Reason], None],
    ) -> None:
        self._options, self._keys, self._gate, self._console = options, keys, gate, console
        self._start, self._on_roster, self._on_end = start, on_roster, on_end
        self._context = zmq.asyncio.Context()
        self._place: _Place | None = None
        self._end: End | None = None
        self._was_interrupted = False

    async def on_start(self) -> None:
        self._post = self.myself().cast
        if self._gate is not None:
            self.spawn(self._gate.watch())
        self.spawn(self._take_part())

    async def handle(self, message: Event | Order) -> None:
        place = self._place
        match message:
            case End():
                self._end = message
                self.stop()
            case Say(text):
                self._console.say(text)
            case Interrupted(number) if place is None:
                self._post(End(128 + number, (f"this node was stopped by {name_signal(number)}",)))
            case _ if place is not None:
                self._handle_in_job(place, message)

    async def on_stop(self, reason: Reason) -> None:
        try:
            if self._gate is not None:  # A node that calls now is looking for the next job.
                self._gate.answer = self._gate.own_answer
            if self._place is not None:
                # The ranks die first, since the founder takes a hang-up to mean that they have.
                await self._place.ranks.close()
                await self._place.role.close(is_orderly=self._end is not None)
            await asyncio.sleep(0)  # A cancelled search closes its trunk.
            if self._gate is not None:
                self._gate.end_job()
                self._gate.answer = self._gate.own_answer
            self._context.destroy(linger=0)
        finally:
            self._on_end(self._end or reason)

    def _handle_in_job(self, place: _Place, message: Event | Order) -> None:
        match message:
            case Interrupted(number):
                place.ranks.obey(Signal(signal.SIGKILL if self._was_interrupted else number))
                self._was_interrupted = True
            case Exited(member, code):
                place.ranks.forget(member, code)
            case Directory(own_node, addresses):
                reachable = {
                    node: Address(place.founders_host if host == FOUNDERS_HOST else host, port)
                    for node, (host, port) in addresses
                }
                reachable[own_node] = place.own_address
                message = Directory(own_node, tuple(reachable.items()))
        if isinstance(message, Event):
            place.role.submit(message)
        else:
            place.ranks.obey(message)

    async def _take_part(self) -> None:
        options, gate = self._options, self._gate
        try:
            found = None
            if not options.is_named_as_founder:
                own_answer = None if gate is None else gate.own_answer
                search = Search(options.join, self._call, own_answer, self._console.say)
                found = await search.find(options.join_timeout)
            place = self._found_job() if found is None else self._join_job(*found)
        except ActorcommError as error:
            self._post(End(FAILED if isinstance(error, Disconnected) else REFUSED, (str(error),)))
        else:
            await place.role.serve()

    def _call(self, peer: Address) -> Trunk:
        return Trunk(self._context, self._keys, peer, self._options.terms.node_timeout)

    def _found_job(self) -> _Place:
        options, gate, job = self._options, self._gate, secrets.token_hex(12)
        interface = LOOPBACK if gate is None else gate.address.host
        place = self._take_place(
            lambda: Founder(options, gate, self._post), job, interface, FOUNDERS_HOST, interface
        )
        if gate is not None:
            gate.answer = Invitation(
                job, interface, options.ranks_to_start, options.restarts, place.advertised
            )
        return place

    def _join_job(self, trunk: Trunk, invitation: Invitation) -> _Place:
        options = self._options
        if options.min_ranks not in (None, invitation.min_ranks):
            self._console.say(f"the founder's --min-ranks counts, which is {invitation.min_ranks}")
        if options.restarts not in (DEFAULT_RESTARTS, invitation.restarts):
            self._console.say(f"the founder's --restarts counts, which is {invitation.restarts}")
        interface = host = local_end(trunk.peer)
        if is_loopback(host):  # Other hosts must reach this node just as they reach the founder.
            interface, host = invitation.interface, FOUNDERS_HOST
        place = self._take_place(
            lambda: Joiner(options, trunk, self._post),
            invitation.job,
            interface,
            host,
            trunk.peer.host,
        )
        if self._gate is not None:
            self._gate.answer = Redirect(trunk.peer, place.advertised)
        return place

    def _take_place(
        self,
        make_role: Callable[[], Founder | Joiner],
        job: str,
        interface: str,
        host: str,
        founders_host: str,
    ) -> _Place:
        options = self._options
        listener = listen_for_payloads(interface, options.advertise, options.ports)
        bound = address_of(listener)
        own_host = next((ip for ip in (bound.host, interface) if not is_wildcard(ip)), "")
        ranks = Ranks(
            options,
            job,
            self._keys,
            listener,
            own_host,
            self._start,
            self._console,
            self._post,
            self.spawn,
        )
        own_address = Address(_from_here(bound.host), bound.port)
        advertised = Address(options.advertise or host, bound.port)
        self._place = _Place(make_role(), ranks, _from_here(founders_host), own_address, advertised)
        self._on_roster(ranks.roster)
        joining = Joining(options.ranks, advertised, options.terms, options.first_rank)
        self._place.role.submit(joining)
        return self._place


def _from_here(interface: str) -> str:
    return LOOPBACK if is_wildcard(interface) else interface
