"""A node's part in one job: it finds the job, reports its ranks' events, and obeys orders."""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import Callable
from dataclasses import dataclass

from actorcomm.actors import Actor, Reason
from actorcomm.cluster.addresses import (
    LOOPBACK,
    in_thread,
    is_loopback,
    is_wildcard,
    local_end,
    look_up,
    place_toward,
)
from actorcomm.cluster.etcd.arbiter import Arbiter
from actorcomm.cluster.etcd.meeting import Leader, Meeting
from actorcomm.cluster.etcd.register import Record, Register
from actorcomm.cluster.etcd.url import EtcdUrl
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.line import Line
from actorcomm.cluster.listeners import address_of, listen_for_payloads, reserve_port
from actorcomm.cluster.search import Search
from actorcomm.cluster.secret import Keys
from actorcomm.errors import ActorcommError, Disconnected
from actorcomm.node.console import Console
from actorcomm.node.delegate import Delegate
from actorcomm.node.options import DEFAULT_RESTARTS, NodeOptions
from actorcomm.node.process import Starter
from actorcomm.node.ranks import Ranks
from actorcomm.node.roster import Roster
from actorcomm.node.tally import Tally
from actorcomm.node.trace_desk import TraceDesk
from actorcomm.protocol.actions import Say
from actorcomm.protocol.events import Event, Exited, Interrupted, Joining
from actorcomm.protocol.failures import name_signal
from actorcomm.protocol.joining import FOUNDERS_HOST, Address, Invitation, Redirect
from actorcomm.protocol.messages import CutOff
from actorcomm.protocol.orders import FAILED, REFUSED, Directory, End, Order, Signal

REJOIN_TIMEOUT_S = 60.0


@dataclass(frozen=True, slots=True)
class Again:
    """This part has ended, and the node is to take another in the same job, with new ranks."""

    was_evicted: bool


@dataclass(frozen=True, slots=True)
class _Place:
    delegate: Delegate
    ranks: Ranks
    founders_host: str  # as this node reaches it
    own_address: Address  # likewise
    gate: Address  # as other nodes reach it
    joining: Joining


class Participant(Actor[Event | Order | CutOff | Again]):
    """Stops by itself on its last order. It cannot be restarted, since ranks die with it.

    `gate` is the node's, if other nodes may join there. It keeps the other nodes' gates in
    `peers`, for the next part. `on_seated` is called once it is in the job, and `on_end` gets the
    last order, or the crash.
    """

    def __init__(
        self,
        options: NodeOptions,
        peers: list[Address],
        was_evicted: bool,
        keys: Keys,
        gate: Gate | None,
        on_line: Callable[[Line], None] | None,
        console: Console,
        start: Starter,
        traces: TraceDesk,
        tally: Tally,
        on_seated: Callable[[Roster, Delegate], None],
        on_end: Callable[[End | Again | Reason], None],
    ) -> None:
        self._options, self._keys, self._gate = options, keys, gate
        self._peers, self._was_evicted, self._on_line = peers, was_evicted, on_line
        self._console, self._start, self._traces = console, start, traces
        self._tally, self._on_seated, self._on_end = tally, on_seated, on_end
        self._stack = contextlib.AsyncExitStack()
        self._place: _Place | None = None
        self._register: Register | None = None
        self._is_seated = False
        self._end: End | Again | None = None
        self._interrupted_by: int | None = None

    async def on_start(self) -> None:
        self._post = self.myself().cast
        if self._gate is not None:  # A node that calls later is looking for the next job.
            self._stack.callback(setattr, self._gate, "answer", self._gate.own_answer)
        self.spawn(self._take_part())

    async def handle(self, message: Event | Order | CutOff | Again) -> None:
        place = self._place
        match message:
            case End() | Again():
                number = self._interrupted_by
                self._end = _stopped(number) if number and isinstance(message, Again) else message
                self.stop()
            case Say(text, is_warning):
                self._traces.note(text)
                (self._console.warn if is_warning else self._console.say)(text)
            case Interrupted(number) if not self._is_seated:
                self._post(_stopped(number))
            case CutOff() if place is not None:
                self._console.warn(message.why)
                place.ranks.cut_off(message)
                if message.is_evicted or self._interrupted_by:
                    self.spawn(self._end_after_ranks(place, Again(True)))
            case _ if place is not None and not isinstance(message, CutOff):
                self._handle_in_job(place, message)

    async def on_stop(self, reason: Reason) -> None:
        try:
            await self._stack.aclose()
        finally:
            self._on_end(self._end or reason)

    def _handle_in_job(self, place: _Place, message: Event | Order) -> None:
        match message:
            case Interrupted(number):
                place.ranks.obey(Signal(signal.SIGKILL if self._interrupted_by else number))
                self._interrupted_by = self._interrupted_by or number
                if place.delegate.is_cut_off:  # There is nobody to take its leave of.
                    self.spawn(self._end_after_ranks(place, _stopped(number)))
            case Exited(member, code):
                place.ranks.forget(member, code)
            case Directory(own_node, addresses):
                reachable = {
                    node: Address(place.founders_host if host == FOUNDERS_HOST else host, port)
                    for node, (host, port) in addresses
                }
                reachable[own_node] = place.own_address
                self._traces.look_now()
                message = Directory(own_node, tuple(reachable.items()))
        if isinstance(message, Event):
            place.delegate.submit(message)
        else:
            place.ranks.obey(message)

    async def _end_after_ranks(self, place: _Place, end: End | Again) -> None:
        await asyncio.sleep(0)  # What has been posted comes first.
        await place.ranks.until_none_is_left()
        self._post(end)

    async def _take_part(self) -> None:
        try:
            url = self._options.etcd
            if not await (self._enter() if url is None else self._enter_through_etcd(url)):
                self._post(Again(self._was_evicted))
                return
            place = self._place
            assert place is not None
            self._is_seated = True
            self._on_seated(place.ranks.roster, place.delegate)
            await place.delegate.serve()
        except ActorcommError as error:
            end = End(FAILED if isinstance(error, Disconnected) else REFUSED, (str(error),))
            if self._place is None:
                self._post(end)
            else:
                await self._end_after_ranks(self._place, end)

    async def _enter(self) -> bool:
        """False if this node must look for the job again."""
        if (found := await self._search()) is None:
            interface = LOOPBACK if self._gate is None else self._gate.address.host
            self._found_job(interface, FOUNDERS_HOST, interface)
            return True
        leader, invitation = found
        interface = host = local_end(leader)
        if is_loopback(host):  # Other hosts must reach this node just as they reach that one.
            interface = invitation.interface
            host = interface if invitation.founders_host else FOUNDERS_HOST
        return await self._join_job(leader, invitation, interface, host)

    async def _enter_through_etcd(self, url: EtcdUrl) -> bool:
        register = self._register = await in_thread(lambda: Register(url, self._keys))
        self._stack.callback(register.key.close)
        timeout = self._options.join_timeout
        meeting = Meeting(register, self._keys, self._console.say, timeout, self._was_evicted)
        if isinstance(found := await meeting.find(), Leader):
            interface, host = await self._own_place(found.listed)
            return await self._join_job(found.address, found.invitation, interface, host)
        if self._was_evicted:
            raise Disconnected(f"the job at {url} has ended without this node")
        interface, host = await self._own_place(register.key.host)
        return await meeting.claim(found, self._found_job(interface, host, host))

    async def _own_place(self, peer: str) -> tuple[str, str]:
        """The interface and the host, in a job that has no founder's address to go by."""
        if self._gate is not None and not is_wildcard(chosen := self._gate.address.host):
            return chosen, chosen
        with contextlib.suppress(OSError):
            for ip in await look_up(peer):
                with contextlib.suppress(OSError):
                    return place_toward(peer, ip)
        raise Disconnected(f"this host has lost its route to {peer}")

    async def _search(self) -> tuple[Address, Invitation] | None:
        """None if this node is to found the job."""
        options, say = self._options, self._console.say
        if self._was_evicted:  # The job is running, so this node must never found one.
            search = Search([*self._peers, *options.join], self._keys, None, say)
            return await search.find(min(options.join_timeout, REJOIN_TIMEOUT_S))
        founds = options.is_named_as_founder
        own_answer = None if self._gate is None else self._gate.own_answer
        addresses = list(dict.fromkeys([*options.join[founds:], *self._peers]))
        search = Search(addresses, self._keys, own_answer, say, founds)
        return await search.find(options.join_timeout)

    def _found_job(self, interface: str, host: str, founders: str) -> Record:
        options = self._options
        terms = Invitation(
            secrets.token_hex(12), interface, options.ranks_to_start, options.restarts
        )
        place = self._take_place(terms, interface, host, founders)
        return Record(terms.job, place.delegate.found(place.gate, place.joining))

    async def _join_job(
        self, leader: Address, invitation: Invitation, interface: str, host: str
    ) -> bool:
        options, say = self._options, self._console.say
        is_given = options.min_ranks or options.start_ranks
        if is_given and options.ranks_to_start != invitation.min_ranks:
            say(f"the founder's options count, by which {invitation.min_ranks} ranks start the job")
        if options.restarts not in (DEFAULT_RESTARTS, invitation.restarts):
            say(f"the founder's --restarts counts, which is {invitation.restarts}")
        place = self._take_place(
            invitation, interface, host, invitation.founders_host or leader.host
        )
        return await place.delegate.join(leader, place.gate, place.joining)

    def _take_place(self, terms: Invitation, interface: str, host: str, founders: str) -> _Place:
        options, keys = self._options, self._keys
        listener = listen_for_payloads(interface, options.advertise, options.ports)
        self._stack.callback(listener.close)
        gate = self._gate_at(interface)
        bound = address_of(listener)
        own_host = next((ip for ip in (bound.host, interface) if not is_wildcard(ip)), "")
        console, advertised = self._console, Address(options.advertise or host, bound.port)
        ranks = Ranks(
            options,
            terms.job,
            keys,
            listener,
            own_host,
            self._start,
            console,
            self._traces,
            self._tally,
            self._post,
            self.spawn,
        )
        founders_host = _from_here(founders)
        told = FOUNDERS_HOST if host == FOUNDERS_HOST else founders_host
        invitation = Invitation(
            terms.job, interface, terms.min_ranks, terms.restarts, advertised, told
        )
        arbiter = Arbiter(self._register, terms.job, console.warn) if self._register else None
        delegate = Delegate(
            options,
            keys,
            gate,
            invitation,
            founders_host,
            self._peers,
            self._post,
            arbiter,
            self.spawn,
        )
        self._stack.push_async_callback(ranks.until_dead_are_gone)
        self._stack.push_async_callback(self._traces.tracer.part)
        self._stack.push_async_callback(delegate.close)
        self._stack.callback(ranks.close)  # First: a closed gate says that they are dead.
        own_address = Address(_from_here(bound.host), bound.port)
        at_gate = advertised._replace(port=gate.address.port if gate else 0)
        master_port = address_of(self._stack.enter_context(reserve_port())).port
        joining = Joining(
            options.ranks,
            advertised,
            options.all_terms,
            options.first_rank,
            options.fragile,
            master_port,
        )
        self._place = _Place(delegate, ranks, founders_host, own_address, at_gate, joining)
        return self._place

    def _gate_at(self, interface: str) -> Gate | None:
        """Any node of a job may come to lead it, so each needs a gate that the others can reach."""
        options, gate = self._options, self._gate
        wildcards = ("::",) if ":" in interface else ("::", "0.0.0.0")
        if gate is not None and gate.address.host in (interface, *wildcards):
            return gate
        if gate is None and not options.join and options.etcd is None:
            return None
        listener = listen_for_payloads(interface, options.advertise, options.ports)
        own = Gate(self._keys, listener, options.line_timeout, self._console.warn)
        self._stack.callback(own.close)
        own.on_line = self._on_line  # The other hosts' `status` and traces come here.
        if gate is not None:
            gate.answer = Redirect(own.address)
        return own


def _stopped(number: int) -> End:
    return End(128 + number, (f"this node was stopped by {name_signal(number)}",))


def _from_here(interface: str) -> str:
    return LOOPBACK if is_wildcard(interface) else interface
