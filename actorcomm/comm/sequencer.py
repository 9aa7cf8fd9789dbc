"""Runs one group's operations in the order of their calls, through any number of views.

One thread at a time drives the transport, and holds `_driver` while it does: the caller, for a
small operation that meets its peers at once, and otherwise a worker of the communicator's.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import msgspec

from actorcomm.actors.platform import this_thread
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.pool import BufferPool
from actorcomm.cluster.heartbeat import Wait
from actorcomm.comm import exchanges, fusion
from actorcomm.comm.detour import with_detours
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import (
    Admission,
    Interruption,
    Party,
    Pending,
    Raised,
    Steps,
)
from actorcomm.comm.standing import Standing
from actorcomm.comm.survey import survey
from actorcomm.errors import ActorcommError, Disconnected
from actorcomm.protocol import messages
from actorcomm.protocol.messages import JOB, Group, Progress, View
from actorcomm.schedules.network import LinkHistory, Sample
from actorcomm.schedules.planner import Planner
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.ring import Kind
from actorcomm.transports.assembly import Seating
from actorcomm.transports.base import Exchange, Outcome, Transport
from actorcomm.transports.fabric import Fabrics

MAX_PENDING = 65_536  # Past this, a call blocks until the oldest operation is done.
FIRST_FUSION_LIMIT = 32  # It grows with success, since looking at the queue takes time too.


class Wiring(msgspec.Struct, frozen=True):
    """The ways out. Any thread may use them."""

    open_transport: Callable[[Seating], Transport]
    wake_communicator: Callable[[object], None]  # with the channel or post that has work, or None
    tell_node: Callable[[messages.ToNode], None]
    leave: Callable[[BaseException | None], None]  # at once with a cause, or when all is done
    fabrics: Fabrics
    meter: Meter


class Sequencer:
    def __init__(self, group: Group, standing: Standing, pool: BufferPool, wiring: Wiring) -> None:
        self.group, self.standing, self.pool, self.wiring = group, standing, pool, wiring
        self.ranks = standing.ranks_of(group.ranks)  # as of the last sync
        self.is_open = True
        self._queue: deque[Pending] = deque()
        self._driver = this_thread.platform.new_lock()
        self._transport: Transport | None = None
        self._party: Party | None = None
        self._is_direct = False  # whether callers may drive the transport
        self._released = 0  # exchanges in this view, on transports that have been let go
        self._history = LinkHistory()
        self._reported, self._now = False, this_thread.platform.now
        self._meter = wiring.meter
        self._closed: ActorcommError | None = None
        self._fusion_limit = FIRST_FUSION_LIMIT
        self._name = exchanges.digest(repr(group).encode()).hex()

    # In the caller's thread.

    def submit(self, pending: Pending) -> Operation[Any]:
        while len(self._queue) >= MAX_PENDING and (oldest := self._head()) is not None:
            oldest.operation._block()
        return self._adopt(pending, first=False)

    def release_after_queue(self) -> None:
        """Let the transport go once all that has been called is done."""
        self.submit(Pending(Operation("close()"), _release))._seen = True

    def link_samples(self) -> list[Sample]:
        return self._history.samples()

    def recall(self, history: LinkHistory) -> None:
        """Before its first operation, on all members or on none."""
        self._history = history

    def newest(self) -> Operation[Any] | None:
        try:
            return self._queue[-1].operation
        except IndexError:
            return None

    def forsake(self, error: ActorcommError) -> None:
        """In a forked child, where the other threads are gone and the job is the parent's."""
        self._driver, self._queue = this_thread.platform.new_lock(), deque()
        self._is_direct, self._closed = False, error

    def _adopt(self, pending: Pending, first: bool = True) -> Operation[Any]:
        pending.epoch, pending.marks = self.standing.syncs_queued, this_rank.mark_callers()
        return self.enqueue(pending, first)

    def enqueue(self, pending: Pending, first: bool = False) -> Operation[Any]:
        """From any thread, with its epoch and its marks already set."""
        standing, pending.operation._meter = self.standing, self._meter
        try:
            standing.syncs_queued += pending.is_sync  # First: Ctrl-C strikes as a call returns.
            self._queue.appendleft(pending) if first else self._queue.append(pending)
        finally:
            self.wiring.wake_communicator(self)
        if self._closed is not None:
            self._fail_all(self._closed)
        return pending.operation

    # On the rank's loop.

    def halt(self) -> None:
        if (transport := self._transport) is not None:
            transport.halt()

    @property
    def busy_since(self) -> float | None:
        return None if (head := self._head()) is None else head.began

    @property
    def is_in_sync(self) -> bool:
        return (head := self._head()) is not None and head.is_sync

    def observe_wait(self) -> Wait | None:
        head, transport, party = self._head(), self._transport, self._party
        view = self.standing.view
        if head is None or transport is not self._transport:  # All must be of one view.
            return None
        name = head.operation._name
        # A group that was made after the report has none of its own, and waits all the same.
        if view is None or self._reported or (transport is None and self.standing.halted):
            return Wait(0 if view is None else view.number, self.group, 0, name, ())
        if transport is None or party is None:
            return None
        absent = tuple(party.ranks[place] for place in transport.absent())
        if party.is_in_library:  # It does not say whom it waits for.
            absent = tuple(rank for rank in party.ranks if rank != party.ranks[party.place])
        if isinstance(request := head.request, Interruption):
            absent = request.leavers
        if not absent and not transport.in_progress:
            return None
        number = self._progress().committed
        wait = Wait(party.view.number, self.group, number, name, absent or party.ranks, not absent)
        severed = next(iter(_severed(transport, party)), None)
        return wait._replace(severed=severed, retries=head.breaks.count(severed))

    # On a worker.

    def drive(self) -> None:
        """Run the queue until it is empty, or has to wait for a new view or a sync."""
        with self._driving():
            if self.group == JOB:  # Before an operation needs it.
                self._open()
            while not self._reported and self._step():
                pass

    def report(self) -> Progress:
        """After `halt`: how far this rank has come. It comes no further until the next view."""
        with self._driving():
            if self._transport is not None and self._transport.in_progress and not self._reported:
                self._step()  # It cannot commit, but may find that it holds the result.
            self._reported, self._is_direct = True, False
        return self._progress()

    def settle(self, settled: int, view: View) -> None:
        """Finish the old view, before this one is installed."""
        with self._driving():
            if self._transport is not None and settled > self._progress().committed:
                self._resume(self._queue[0], self._transport.roll_forward())
            before = () if self.standing.view is None else self.standing.view.members
            if (head := self._head()) is not None:
                breaks = head.breaks + _severed(self._transport, self._party)
                head.breaks = breaks if view.members == before else ()
                head.steps = head.request = None
            self._transport, self._party, self._is_direct = None, None, False
            self._released, self._reported = 0, False
            if not set(view.members) <= set(before):  # A newcomer would plan by other figures.
                self._history = LinkHistory()

    def refresh(self) -> None:
        """After a sync. `_open` may run at the same time, so it must leave `ranks` alone."""
        self.ranks = self.standing.ranks_of(self.group.ranks)
        self._choose_path()

    def close(self, error: ActorcommError) -> None:
        with self._driver:
            self._closed, self._transport, self._party = error, None, None
        self._fail_all(error)

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        """A failure here is this rank's alone. It must leave, or its peers would wait for it."""
        with self._driver:
            try:
                this_rank.work_here()
                yield
            except BaseException as error:
                self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        self.standing.withdrawn = self._reported = True
        self._is_direct = False
        self.wiring.leave(error)

    def _open(self) -> None:
        standing, view, group = self.standing, self.standing.view, self.group
        if self._transport or self._closed or view is None or not standing.is_running:
            return
        node_of = view.node_by_rank
        ranks = tuple(rank for rank in group.ranks or view.ranks if rank in node_of)
        nodes, place = tuple(node_of[rank] for rank in ranks), ranks.index(standing.member.rank)
        name = f"{self._name}+{self._released}"
        planner, neighbours = Planner(nodes, self._history), [*node_of.values()].count(nodes[place])
        self._party = Party(view, ranks, place, planner, self.pool, self.wiring.fabrics.current)
        seat = view.number, name, place, ranks, nodes, neighbours
        self._transport = self.wiring.open_transport(
            Seating(*seat, planner, self.pool, self._meter)
        )
        self._party.is_local = self._transport.is_local
        self._choose_path()
        if not standing.is_running:  # The halt came while there was no transport to take it.
            self.halt()

    def _choose_path(self) -> None:
        standing, transport, group = self.standing, self._transport, self.group.ranks
        if group:
            is_plain = not standing.lost and self.ranks == group
        else:
            is_plain = not standing.lost or (standing.shrink and not standing.broken)
        is_ready = transport is not None and transport.is_local and not self._reported
        is_ready &= not standing.has_drained
        self._is_direct = is_plain and is_ready and not self.wiring.fabrics.current.carries_all

    def _step(self) -> bool:
        """Take the oldest operation one exchange further. False if there is nothing to do now."""
        if (head := self._head()) is None:
            return False
        if head.steps is None and not self._begin(head):
            return self._head() is not head
        assert self._party is not None
        assert self._transport is not None
        if isinstance(head.request, Admission):
            self.wiring.tell_node(messages.Admit(self._party.view.number, head.request.door))
        if not isinstance(head.request, Exchange):
            return False
        began, outcome = self._now(), self._transport.complete(head.request)
        if self._meter.ring is not None:
            self._meter.trace_exchange(began, self._transport.met_ns)
        if outcome is not None:
            self._resume(head, outcome)
        return outcome is not None

    def _begin(self, head: Pending) -> bool:
        """False if it has ended without an exchange, or cannot begin yet."""
        standing = self.standing
        is_under_way = self._transport is not None and self._transport.in_progress
        if not is_under_way and not standing.is_running:
            return False
        if head.procedure is _release:
            self._release()
            self._end(head, None)
            return False
        if standing.has_drained and self.group == JOB:  # The others are waiting for it to go.
            self._end(head, Raised(Disconnected("this rank has drained, and is leaving the job")))
            return False
        if not (is_under_way or head.is_sync or head.outlasts_losses):
            needs = head.needs if standing.shrink else None
            verdict = standing.judge(head.operation._name, self.group.ranks, needs, head.epoch)
            if verdict != "run":
                if verdict != "wait":
                    self._end(head, Raised(verdict))
                return False
        self._open()
        if self._party is None:
            return False
        head.bytes_sent, head.algorithm = 0, ""
        head.began = self._now() if head.began is None else head.began
        steps = head.procedure(self._party) if is_under_way else self._steps(head, self._party)
        head.steps = with_detours(steps, head, self._party, self._name, self._meter)
        head.request = next(head.steps)
        return True

    def _steps(self, head: Pending, party: Party) -> Steps:
        if party.planner.survey_due:
            yield from survey(party)
            now, began = self._now(), head.began or 0.0
            self._meter.count("survey()", "", head.bytes_sent, now - began)
            head.bytes_sent, head.algorithm, head.began = 0, "", now
        if head.summand is not None and len(self._queue) > 1:
            run = fusion.run_of(list(islice(self._queue, self._fusion_limit)))
            if len(run) > 1:
                result = yield from fusion.fuse(run, party)
                count = len(result.values) if isinstance(result, fusion.Fused) else 0
                self._fusion_limit = max(FIRST_FUSION_LIMIT, min(8 * count, fusion.MAX_FUSED))
                return result
        return (yield from head.procedure(party))

    def _resume(self, head: Pending, outcome: Outcome) -> None:
        assert head.steps is not None
        assert self._party is not None
        move = outcome.move
        head.bytes_sent += outcome.bytes_sent
        head.algorithm = outcome.algorithm
        self._party.last_seconds = outcome.own_s, outcome.slowest_s
        value = move.target if move.finish is None else move.finish(move.target)
        try:
            if isinstance(value, Raised):
                raise StopIteration(value)
            head.request = head.steps.send(value)
        except StopIteration as end:
            self._end(head, end.value)

    def _end(self, head: Pending, result: object) -> None:
        if head.procedure is not _release:  # To close a group is not to go on after a loss.
            self.standing.note_use()
        head.steps = head.request = None
        results, shares = result if isinstance(result, fusion.Fused) else ([result], [1.0])
        # First, so that the woken caller finds the queue empty.
        ended = [self._queue.popleft() for _ in results]
        if head.is_sync and self.standing.end_sync():
            self.wiring.wake_communicator(None)
        meter, now = self._meter, self._now()
        began = now if head.began is None else head.began
        if meter.ring is not None and head.began is not None:
            fused = f"{len(ended)} fused, from " * (len(ended) > 1)
            meter.span(Kind.OPERATION, fused + head.operation._name, began, now)
        for pending, value, share in zip(ended, results, shares, strict=True):
            operation = pending.operation
            if isinstance(value, Raised):
                operation._finish(error=value.error)
                continue
            operation.contributors = () if self._party is None else self._party.ranks
            operation.bytes_sent, operation.algorithm = (
                round(head.bytes_sent * share),
                head.algorithm,
            )
            if pending.procedure is not _release:
                seconds = (now - began) / len(ended)
                meter.count(operation._name, head.algorithm, operation.bytes_sent, seconds)
            operation._finish(value)

    def _release(self) -> None:
        self._history = LinkHistory()
        if self._transport is not None and self._transport.progress().committed:
            transport, self._released = self._transport, self._progress().committed
            self._transport, self._party, self._is_direct = None, None, False
            transport.release()

    def _progress(self) -> Progress:
        transport, before = self._transport, self._released
        committed, held, _ = Progress() if transport is None else transport.progress()
        return Progress(before + committed, before + held, self.group)

    def _head(self) -> Pending | None:
        try:
            return self._queue[0]
        except IndexError:
            return None

    def _fail_all(self, error: ActorcommError) -> None:
        while True:
            try:
                pending = self._queue.popleft()
            except IndexError:
                return
            pending.operation._finish(error=copy.copy(error))


def _severed(transport: Transport | None, party: Party | None) -> tuple[int, ...]:
    if transport is None or party is None:
        return ()
    return tuple(party.ranks[place] for place in transport.severed())


def _release(party: Party) -> Steps:
    """Marks the place in a queue at which its group was closed."""
    yield from ()
