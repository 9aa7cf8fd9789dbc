"""Speaks for this node in its job: it gives the replica its clock and its connections."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from actorcomm.cluster.etcd.arbiter import Arbiter
from actorcomm.cluster.gate import NO_JOB, Gate
from actorcomm.cluster.search import calling, inquire
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.trunks import Trunks
from actorcomm.errors import Disconnected, InvalidArgument
from actorcomm.node.fuse import Spawn, fused
from actorcomm.node.options import NodeOptions
from actorcomm.protocol.actions import Say
from actorcomm.protocol.arbitration import Offer
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.epochs import Application, Envelope, Epoch, Handover
from actorcomm.protocol.events import Event, GaveUp, Joining
from actorcomm.protocol.joining import FOUNDERS_HOST, Address, Invitation, Redirect
from actorcomm.protocol.messages import CutOff
from actorcomm.protocol.orders import Order
from actorcomm.protocol.replica import Fate, Post, Replica

TICK_S = 0.05
LONGEST_TICK_S = 0.2  # Beyond that, this node was not running, and its peers' silence says nothing.
APPLICATION_PAUSE_S = 0.25
APPLICATION_TIMEOUT_S = 30.0
CALL_BACK_S = 2.0  # An applicant that has heard nothing by then says so.
MAX_KNOWN = 8  # peers that the node asks first when it looks for the job again
_SPONSOR = "sponsor"


class Delegate:
    """`invitation` is what this node's gate says while it leads. Without a gate, it is alone."""

    def __init__(
        self,
        options: NodeOptions,
        keys: Keys,
        gate: Gate | None,
        invitation: Invitation,
        founders_host: str,
        peers: list[Address],
        obey: Callable[[Order | CutOff], None],
        arbiter: Arbiter | None,
        spawn: Spawn,
    ) -> None:
        self._options, self._gate, self._invitation = options, gate, invitation
        self._founders_host, self._peers, self._obey = founders_host, peers, obey
        self._keys, self._epoch, self._calls_back = keys, -1, 0
        self._token, self._loop = secrets.token_hex(12), asyncio.get_running_loop()
        self._replica: Replica | None = None
        self._fate: Fate = "member"
        self._stirred, self._refusal = asyncio.Event(), ""
        self._trunks: Trunks | None = None
        if gate is not None:
            hear, refused = fused(self._hear, spawn), fused(self._refused, spawn)
            self._trunks = Trunks(keys, gate, options.line_timeout, hear, refused)
        self._arbiter = arbiter

    @property
    def is_cut_off(self) -> bool:
        return self._fate in ("no quorum", "evicted")

    @property
    def coordinator(self) -> Coordinator | None:
        """This node's copy, once it is in the job."""
        return None if self._replica is None else self._replica.coordinator

    @property
    def job(self) -> str:
        return self._invitation.job

    @property
    def node(self) -> int:
        assert self._replica is not None
        return self._replica.seat.node

    def other_gates(self) -> dict[int, Address]:
        """Of the job's nodes, by number, as this one reaches them."""
        seats = () if self._replica is None else self._replica.epoch.seats
        return {seat.node: self._reach(seat.address) for seat in seats if seat.node != self.node}

    def found(self, address: Address, joining: Joining) -> Epoch:
        options = self._options
        coordinator = Coordinator(
            joining.terms, options.ranks_to_start, options.restarts, options.min_ranks or 0
        )
        self._replica = Replica.found(self._token, address, joining, coordinator)
        return self._replica.epoch

    async def join(self, sponsor: Address, address: Address, joining: Joining) -> bool:
        """False if that node no longer leads, or is gone. Raises if it refuses this one, or cannot
        reach it."""
        assert self._trunks is not None
        unreached = (
            f"the node at {sponsor} cannot reach this node at {self._reach(address)}; open that "
            "port in the firewall (--ports fixes it), or name another host with --advertise"
        )
        job, patience = self._invitation.job, min(APPLICATION_TIMEOUT_S, self._options.join_timeout)
        began, calls_answered, has_warned = self._loop.time(), 0, False
        while self._replica is None and not self._refusal:
            waited = self._loop.time() - began
            if waited >= (APPLICATION_TIMEOUT_S if self._calls_back else patience):
                if not self._calls_back and await self._still_leads(sponsor):
                    raise Disconnected(unreached)
                break
            if waited >= CALL_BACK_S and not (self._calls_back or has_warned):
                has_warned = True
                self._obey(Say(f"so far, {unreached}", is_warning=True))
            was_called_back, calls_answered = self._calls_back > calls_answered, self._calls_back
            application = Application(job, self._token, address, joining, was_called_back)
            self._trunks.send(_SPONSOR, sponsor, application)
            await self._rest(APPLICATION_PAUSE_S)
        if self._replica is None and self._refusal not in ("", NO_JOB.reason):
            raise InvalidArgument(f"the node at {sponsor} refused this one: {self._refusal}")
        return self._replica is not None

    async def _still_leads(self, sponsor: Address) -> bool:
        with contextlib.suppress(Disconnected, TimeoutError), calling(self._keys, sponsor) as line:
            return isinstance(await inquire(line), Invitation)
        return False

    def submit(self, event: Event) -> None:
        if self._replica is not None:
            self._replica.submit(event)
            self._stirred.set()

    async def serve(self) -> None:
        replica, join_timeout = self._replica, self._options.join_timeout
        assert replica is not None
        began = ticked = had_quorum = self._loop.time()
        is_gathering = False
        while replica.fate not in ("evicted", "ended"):
            now = self._loop.time()
            if now - ticked >= TICK_S / 2:
                replica.tick(min(now - ticked, LONGEST_TICK_S))
                ticked = now
            began = began if is_gathering else now
            self._act(replica)
            is_gathering = replica.leads and replica.coordinator.is_gathering
            is_in_vain = self._gate is None and replica.coordinator.needs_nodes
            if is_gathering and (is_in_vain or now - began >= join_timeout):
                self.submit(GaveUp(0 if is_in_vain else join_timeout))
                began = now
            had_quorum = now if replica.fate == "member" else had_quorum
            if replica.fate == "no quorum" and (
                replica.is_hopeless or now - had_quorum > join_timeout
            ):
                raise Disconnected(self._why_no_quorum(replica))
            is_timed = is_gathering or len(replica.epoch.seats) > 1 or self._arbiter
            await self._rest(TICK_S if is_timed else None)
        self._act(replica)

    async def close(self) -> None:
        if self._trunks is not None:
            await self._trunks.close()
        if self._arbiter is not None:
            replica = self._replica
            await self._arbiter.close(
                bool(replica and replica.leads and not replica.coordinator.nodes)
            )

    async def _rest(self, seconds: float | None) -> None:
        timer = None if seconds is None else self._loop.call_later(seconds, self._stirred.set)
        await self._stirred.wait()
        self._stirred.clear()
        if timer is not None:
            timer.cancel()

    def _act(self, replica: Replica) -> None:
        if self._trunks is not None:
            self._trunks.limit_silence(replica.coordinator.node_timeout)
        for effect in replica.take_effects():
            if isinstance(effect, Post):
                assert self._trunks is not None
                self._trunks.send(effect.to.token, self._reach(effect.to.address), effect.envelope)
            elif isinstance(effect, Offer):
                assert self._arbiter is not None
                self._arbiter.offer(effect, self._arbitrated)
            else:
                self._obey(effect)
        if self._gate is not None and self._epoch != replica.epoch.number and replica.epoch.seats:
            self._epoch, seats = replica.epoch.number, replica.epoch.seats
            others = [seat for seat in seats if seat != replica.seat]
            self._peers[:] = [self._reach(seat.address) for seat in others[:MAX_KNOWN]]
            redirect = Redirect(self._reach(seats[0].address), self._invitation.payloads)
            self._gate.answer = self._invitation if replica.leads else redirect
        before, self._fate = self._fate, replica.fate
        if replica.fate == "no quorum" != before:
            self._obey(CutOff(False, self._why_no_quorum(replica)))
        elif replica.fate == "evicted" != before:
            why = f"the job has gone on without node {replica.seat.node}, which it could not reach"
            self._obey(CutOff(True, why))
        elif replica.fate == "member" != before:
            self._obey(Say("this node has a quorum again"))

    def _why_no_quorum(self, replica: Replica) -> str:
        count, first = len(replica.epoch.seats), replica.epoch.seats[0].node
        if self._arbiter is not None:
            why = self._arbiter.trouble or "etcd has not answered"
            return (
                f"node {replica.seat.node} cannot reach all of the job's {count} nodes, and {why}"
            )
        return (
            f"node {replica.seat.node} cannot reach a quorum of the job's {count} nodes, which is "
            f"more than half, or half with node {first}. A node with -n 0 adds a vote."
        )

    def _reach(self, address: Address) -> Address:
        host, port = address
        return Address(self._founders_host if host == FOUNDERS_HOST else host, port)

    def _hear(self, message: Envelope | Application) -> str | None:
        self._stirred.set()
        replica = self._replica
        if isinstance(message, Application):
            if replica is None or not replica.leads or message.job != self._invitation.job:
                return NO_JOB.reason
            if objection := replica.admit(message):
                self._obey(Say(f"turned away a node: {objection}", is_warning=True))
            return objection
        if message.to != self._token:  # It is for an earlier life of this node.
            return NO_JOB.reason
        if replica is not None:
            replica.hear(message)
        elif isinstance(message.word, Handover):
            self._replica = Replica.join(self._token, message.word)
        else:
            self._calls_back += 1
        return None

    def _arbitrated(self, offer: Offer, standing: Epoch | None) -> None:
        assert self._replica is not None
        self._replica.arbitrated(offer, standing)
        self._stirred.set()

    def _refused(self, key: str, reason: str | None) -> None:
        self._stirred.set()
        if key == _SPONSOR:
            self._refusal = reason or NO_JOB.reason
        elif self._replica is not None:
            self._replica.refused(key)
