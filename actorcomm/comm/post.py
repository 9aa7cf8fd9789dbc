"""`send` and `recv`. Callers queue their requests, and all else happens on the rank's loop.

A send is done when its message lies in the receiver's inbox. A sync that ends a failure drops the
messages from before it, so that a step which is taken again never gets those of the first try.
"""

import asyncio
import copy
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import msgpack
import msgspec

from actorcomm.arrays import sides, values
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import Array
from actorcomm.cluster.heartbeat import FIRST_NOTICE_S, NOTICE_GROWTH, Wait
from actorcomm.comm.freight import ChannelOf, Freight, copy_for_oneself
from actorcomm.comm.inbox import Inbox, Message
from actorcomm.comm.operation import Operation, Receipt
from actorcomm.comm.procedure import Needs
from actorcomm.comm.sequencer import MAX_PENDING, Wiring
from actorcomm.comm.standing import Standing, Verdict
from actorcomm.errors import ActorcommError, CallTimeout, InvalidArgument, MembershipChanged
from actorcomm.protocol.messages import LEFT, POST, Group, Member
from actorcomm.telemetry.ring import Kind
from actorcomm.transports.courier import Courier, Letter, Mailroom, Route

# The word that a message has arrived takes another way than the news that its receiver has left.
CONFIRMATION_GRACE_S = 1.0

log = logging.getLogger("actorcomm")


class _Request(msgspec.Struct, eq=False):
    serial: int
    operation: Operation[Any]
    group: Group
    tag: int | str
    peer: int | None
    epoch: int
    began: float
    packed: values.Packed | None = None  # of a send
    marks: Sequence[Any] = ()  # where the caller's streams stood
    own_copy: Callable[[], Any] | None = None  # of a send of GPU arrays to oneself
    is_started: bool = False
    sent_to: Member | None = None
    patient: bool = True  # about a confirmation from a rank that has left
    timer: asyncio.TimerHandle | None = None
    taken: Message | None = None


class Post:
    """Implements `Mailroom`."""

    def __init__(
        self,
        standing: Standing,
        wiring: Wiring,
        open_courier: Callable[[Mailroom], Courier | None],
        freight_channel: ChannelOf,
        op_timeout: float,
    ) -> None:
        self._standing, self._wiring, self._op_timeout = standing, wiring, op_timeout
        self._loop, self._inbox = asyncio.get_running_loop(), Inbox()
        self.meter = wiring.meter
        self._serials = itertools.count()
        self._errands: deque[Callable[[], None]] = deque()
        self._requests: dict[int, _Request] = {}  # all that are not done, oldest first
        self._receipts: dict[object, list[_Request]] = {}  # those that wait, by address
        self._present: dict[int, tuple[Member, int]] = {}  # each rank's process and node
        self._gone: set[Member] = set()
        self._known = (0, 0)  # the view, and the view of the last sync
        self._is_held_up, self._noticed_at = False, -math.inf
        self._moved: dict[int, int] = {}  # by peer, when last observed
        self._closed: ActorcommError | None = None
        self._freight = Freight(standing, freight_channel, partial(wiring.wake_communicator, self))
        self._courier = open_courier(self)

    # In the caller's thread.

    def send(self, group: Group, packed: values.Packed, to: int, tag: int | str) -> Operation[None]:
        is_own = to == self._standing.member.rank and sides.on_gpu(packed.data)
        own_copy = copy_for_oneself(packed) if is_own else None
        operation: Operation[None] = Operation(f"send(to={to}, tag={tag!r})")
        self._submit(operation, group, tag, to, packed, own_copy)
        return operation

    def recv(self, group: Group, source: int | None, tag: int | str) -> Receipt[Any]:
        receipt: Receipt[Any] = Receipt(f"recv(source={source}, tag={tag!r})")
        request = self._submit(receipt, group, tag, source, None)
        receipt._withdraw = partial(self._run_on_loop, partial(self._withdraw, request))
        return receipt

    def newest(self) -> Operation[Any] | None:
        """Of the sends. Nobody is owed a `recv`."""
        requests = reversed(list(self._requests.values()))
        return next((each.operation for each in requests if each.packed is not None), None)

    def forsake(self, error: ActorcommError) -> None:
        self._closed, self._requests = error, {}

    def _submit(
        self,
        operation: Operation[Any],
        group: Group,
        tag: int | str,
        peer: int | None,
        packed: values.Packed | None,
        own_copy: Callable[[], Any] | None = None,
    ) -> _Request:
        if len(self._requests) >= MAX_PENDING:
            operation._seen = True
            raise InvalidArgument(f"{MAX_PENDING} sends and receives are pending; wait for some")
        serial, epoch = next(self._serials), self._standing.syncs_queued
        operation._meter, began, marks = self.meter, self.meter.now(), this_rank.mark_callers()
        request = self._requests[serial] = _Request(
            serial, operation, group, tag, peer, epoch, began, packed, marks, own_copy
        )
        self._run_on_loop(partial(self._start, request))
        if self._closed is not None:
            self._end(request, error=copy.copy(self._closed))
        return request

    def _run_on_loop(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        self._wiring.wake_communicator(self)

    # On the rank's loop.

    def advance(self) -> None:
        """A failure here is this rank's alone. It must leave, or its peers would wait for it."""
        try:
            self._advance()
        except Exception as error:
            self.fail(error)

    def has_room(self, sender: Member) -> bool:
        """Nothing is read from a sender while its freight is on the way, so none overtakes that."""
        return self._inbox.has_room(sender.rank) and not self._freight.is_due_from(sender)

    def deliver(self, sender: Member, letter: Letter) -> None:
        era, group, tag, outline, serial = msgpack.unpackb(letter.envelope, use_list=False)
        accept = partial(self._accept, sender, era, (group, tag))
        if serial is not None:
            self._freight.expect(sender, era, serial, outline, accept)
        else:
            accept(len(outline) + letter.data.nbytes, partial(_read, outline, letter.data))

    def _accept(
        self, sender: Member, era: int, address: Hashable, nbytes: int, read: Callable[[], Any]
    ) -> None:
        if era >= self._standing.mended_view and sender not in self._gone:
            self._inbox.add(sender, era, address, nbytes, read)
            self._hand_out(address)

    def fail(self, error: BaseException) -> None:
        self._wiring.leave(error)

    def observe_wait(self) -> Wait | None:
        """Of the oldest request whose peer is silent, or failing that, of the oldest."""
        view, courier, requests = self._standing.view, self._courier, list(self._requests.values())
        if not requests or view is None or courier is None:
            return None
        if not self._standing.is_running:
            return Wait(view.number, POST, 0, requests[0].operation._name, ())
        oldest = {each.peer: each for each in reversed(requests) if each.peer is not None}
        oldest.pop(self._standing.member.rank, None)
        before, self._moved = self._moved, {peer: courier.moved(peer) for peer in oldest}
        moving = {peer for peer in oldest if self._moved[peer] != before.get(peer)}
        peer = min(oldest, key=lambda peer: (peer in moving, oldest[peer].serial), default=None)
        if peer is None:
            return None
        serial, name = oldest[peer].serial, oldest[peer].operation._name
        return Wait(view.number, POST, serial, name, (peer,), peer in moving)

    def close(self, error: ActorcommError) -> None:
        self._closed = error
        if self._courier is not None:
            self._courier.close()
        for request in list(self._requests.values()):
            self._end(request, error=copy.copy(error))
        self._inbox = Inbox()

    def _advance(self) -> None:
        standing = self._standing
        if not standing.is_running or standing.view is None:
            self._is_held_up = True
            return
        # First, since its sender may have left by now.
        if self._closed is None and self._freight.advance() and self._courier is not None:
            self._courier.resume()
        if not self._is_current:
            self._known, self._is_held_up = (standing.view.number, standing.synced_view), True
            self._catch_up()
        if self._is_held_up:
            self._is_held_up, self._receipts = False, {}
            for request in list(self._requests.values()):
                if request.is_started and request.serial in self._requests:
                    self._try(request)
        while self._errands:
            self._errands.popleft()()

    @property
    def _is_current(self) -> bool:
        """Views and syncs end on another thread, which then has `advance` called."""
        standing, view = self._standing, self._standing.view
        known = view is not None and self._known == (view.number, standing.synced_view)
        return known and standing.is_running

    def _is_wanted(self, message: Message) -> bool:
        standing, sender = self._standing, message.sender
        is_dropped = sender in self._gone and sender not in standing.members
        return message.era >= standing.mended_view and not is_dropped

    def _catch_up(self) -> None:
        standing, view = self._standing, self._standing.view
        assert view is not None
        node_of = view.node_by_rank
        before = {member for member, _ in self._present.values()}
        self._present = {member.rank: (member, node_of[member.rank]) for member in view.members}
        for member in before.difference(view.members):
            self._gone.add(member)
            if self._courier is not None:
                in_order = standing.causes.get(member.rank) == LEFT
                delay_s = CONFIRMATION_GRACE_S if in_order else 0
                self._loop.call_later(delay_s, self._courier.forget, member)
        self._inbox.keep_only(self._is_wanted)
        if self._courier is not None:
            self._courier.resume()

    def _start(self, request: _Request) -> None:
        request.is_started = True
        if request.serial in self._requests:
            self._try(request)

    def _try(self, request: _Request) -> None:
        verdict = self._judge(request, needs=())
        if not self._is_current:  # The inbox may hold what a sync has just dropped.
            verdict = "wait"
        if verdict == "run":
            verdict = (
                self._try_receipt(request) if request.packed is None else self._try_send(request)
            )
        if isinstance(verdict, MembershipChanged):
            self._standing.note_use()
            self._end(request, error=verdict)
        elif verdict == "wait":
            self._is_held_up = True

    def _try_send(self, request: _Request) -> Verdict:
        assert request.peer is not None
        to, node = self._present.get(request.peer, (None, 0))
        if to is None or request.sent_to not in (None, to):  # A replacement has not got it.
            if request.sent_to and request.patient and self._standing.causes[request.peer] == LEFT:
                if request.timer is None:
                    request.timer = self._loop.call_later(
                        CONFIRMATION_GRACE_S, self._insist, request
                    )
                return "run"
            return self._without([request.peer], request)
        if request.sent_to is None:
            request.sent_to = to
            self._dispatch(request, to, node)
        return "run"

    def _dispatch(self, request: _Request, to: Member, node: int) -> None:
        assert request.packed is not None
        me, era, (outline, data) = self._standing.member, self._standing.synced_view, request.packed
        if to == me or self._courier is None:
            read = request.own_copy or partial(_read, outline, sides.flat_bytes(data).copy())
            self._accept(me, era, (request.group, request.tag), len(outline) + data.nbytes, read)
            self._sent(request, 0)
            return
        carries_all = self._wiring.fabrics.current.carries_all
        is_freight = sides.on_gpu(data) or (carries_all and data.nbytes > 0)
        serial = request.serial if is_freight else None
        envelope = msgpack.packb([era, request.group, request.tag, outline, serial])
        route = Route(self._present[me.rank][1], node)
        if is_freight:
            self._courier.send(to, route, Letter(envelope, values.NO_DATA), lambda: None)
            shipped = partial(self._shipped, request)
            self._freight.ship(to.rank, era, request.serial, data, request.marks, shipped)
        else:
            arrived = partial(self._sent, request, data.nbytes)
            self._courier.send(to, route, Letter(envelope, data), arrived)

    def _shipped(self, request: _Request, shipment: Operation[None]) -> None:
        if isinstance(error := shipment._error, Exception):
            self._end(request, error=error)
        else:
            request.operation.algorithm = shipment.algorithm
            self._sent(request, shipment.bytes_sent)

    def _try_receipt(self, request: _Request) -> Verdict:
        address = (request.group, request.tag)
        if self._take(request):
            return "run"
        me, members = self._standing.member.rank, self._standing.ranks_of
        if request.peer is None:
            sources = [rank for rank in members(request.group.ranks) if rank != me]
        else:
            sources = [request.peer]
        if sources and not any(rank in self._present for rank in sources):
            return self._without(sources, request)
        if request.peer in (None, me) and request.timer is None:  # There is nobody to blame.
            self._time_recv(request, 0.0)
        self._receipts.setdefault(address, []).append(request)
        return "run"

    def _without(self, ranks: list[int], request: _Request) -> Verdict:
        verdict = self._judge(request, ranks)
        if verdict == "run":  # A sync has dropped them since the call.
            causes = {rank: self._standing.causes[rank] for rank in ranks}
            return MembershipChanged(request.operation._name, causes)
        return verdict

    def _judge(self, request: _Request, needs: Needs) -> Verdict:
        return self._standing.judge(request.operation._name, (), needs, request.epoch)

    def _hand_out(self, address: object) -> None:
        # Between views nothing is taken, since a send may be about to raise and lose its buffer.
        if not self._is_current:
            self._is_held_up = True
            return
        for request in self._receipts.get(address, ()):
            if self._take(request):
                return

    def _take(self, request: _Request) -> bool:
        address, operation = (request.group, request.tag), request.operation
        was_full = self._inbox.is_full_for_anyone
        if (message := self._inbox.take(address, request.peer)) is None:
            return False
        assert isinstance(operation, Receipt)
        operation.source, operation.contributors = message.sender.rank, (message.sender.rank,)
        request.taken = message
        self._end(request, message.read())
        if was_full and self._courier is not None:
            self._courier.resume()
        return True

    def _sent(self, request: _Request, nbytes: int) -> None:
        if request.serial in self._requests:
            request.operation.contributors = (self._standing.member.rank,)
            request.operation.bytes_sent = nbytes
            self._end(request)

    def _insist(self, request: _Request) -> None:
        request.patient, self._is_held_up = False, True
        self.advance()

    def _time_recv(self, request: _Request, waited_s: float) -> None:
        """For one that the node does not hear of, since it waits for no peer in particular."""
        name, now = request.operation._name, self.meter.now()
        if waited_s >= self._op_timeout:
            why = f"{name} got no message in {self._op_timeout:g} s (op_timeout)"
            self._end(request, error=CallTimeout(why))
            return
        if waited_s and now >= self._noticed_at + FIRST_NOTICE_S:  # Thousands may be pending.
            self._noticed_at = now
            whom = "any rank" if request.peer is None else "this rank itself"
            log.warning("%s has waited %g s for %s", name, waited_s, whom)
        next_s = min(NOTICE_GROWTH * waited_s or FIRST_NOTICE_S, self._op_timeout)
        request.timer = self._loop.call_later(next_s - waited_s, self._time_recv, request, next_s)

    def _withdraw(self, request: _Request) -> None:
        error = InvalidArgument(f"{request.operation._name} was withdrawn; call recv() again")
        self._end(request, error=error)
        if (message := request.taken) is not None:
            request.operation._value, request.operation._error = None, error
            if self._is_wanted(message):
                self._inbox.put_back(message)
                self._hand_out(message.address)

    def _end(self, request: _Request, value: object = None, error: Exception | None = None) -> None:
        if self._requests.pop(request.serial, None) is None:
            return
        if request.timer is not None:
            request.timer.cancel()
        address = (request.group, request.tag)
        if request in (waiting := self._receipts.get(address, [])):
            waiting.remove(request)
            if not waiting:
                del self._receipts[address]
        request.packed, operation, meter = None, request.operation, self.meter
        if error is None:
            nbytes = operation.bytes_sent if request.taken is None else request.taken.nbytes
            meter.count(operation._name, "", nbytes, meter.now() - request.began)
        meter.span(Kind.MESSAGE, operation._name, request.began)
        operation._finish(value, error)


def _read(outline: bytes, data: Array) -> Any:
    return values.reader(outline).read(data, 0)
