"""Runs a rank's operations in the order of their calls, through any number of views.

One thread at a time drives the transport, and holds `_driver` while it does: the caller, for a
small operation that meets its peers at once, and otherwise the communicator's worker. The engine
belongs to the rank's supervisor, so that a restarted communicator finds all as it was.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.pool import BufferPool
from actorcomm.cluster.heartbeat import Wait
from actorcomm.comm.operation import Operation
from actorcomm.comm.procedure import Admission, Finish, Pending, Raised, combine, mismatch
from actorcomm.errors import ActorcommError, MembershipChanged
from actorcomm.protocol import messages
from actorcomm.protocol.messages import JOB, Member, Progress, View
from actorcomm.transports.base import Outcome, Pattern, Transport

MAX_PENDING = 65_536  # Past this, a call blocks until the oldest operation is done.


@dataclass(frozen=True, slots=True)
class Wiring:
    """The engine's ways out. Any thread may use them."""

    open_transport: Callable[[View], Transport]
    wake_communicator: Callable[[], None]
    tell_node: Callable[[messages.ToNode], None]
    give_up: Callable[[BaseException], None]


class Engine:
    def __init__(
        self, member: Member, members: tuple[Member, ...], shrink: bool, wiring: Wiring
    ) -> None:
        self.member, self.members = member, members  # `members` changes only in a sync
        self.wiring = wiring
        self.pool = BufferPool()
        self.view: View | None = None
        self.waiting_doors: tuple[str, ...] = ()
        self.last_used_view = 0
        self._shrink = shrink
        self._queue: deque[Pending] = deque()
        self._driver = threading.Lock()
        self._transport: Transport | None = None
        self._ranks: tuple[int, ...] = ()
        self._causes: dict[int, str] = {}
        self._lost: dict[int, str] = {}  # members that are not in the view, and why
        self._broken = False  # An operation has raised for them, so all do until a sync.
        self._reported = False
        self._withdrawn = False
        self._closed: ActorcommError | None = None
        self._direct: Transport | None = None  # The transport, while callers may drive it.

    # In the caller's thread.

    def combine(
        self,
        pattern: Pattern,
        source: Array,
        target: Array | None,
        finish: Finish | None = None,
        strict: bool = False,
        pending: Callable[[], Pending] | None = None,
    ) -> Operation[Any]:
        """Start an operation that begins with this exchange, and finish it here if possible.

        A `strict` one needs all members. `pending` builds the operation for the queue, if it may
        take more than this one exchange.
        """
        if not self._queue:
            with self._driver:
                transport = self._direct
                if transport is not None and not self._queue and not (strict and self._lost):
                    ranks = self._ranks
                    if target is None:
                        target = self.pool.empty(pattern.result_shape(len(ranks)), pattern.dtype)
                    try:
                        if transport.attempt(pattern, source, target):
                            value = target if finish is None else finish(target)
                            sent = pattern.nbytes if len(ranks) > 1 else 0
                            return Operation(pattern.signature, value, ranks, sent)
                        if transport.in_progress:
                            return self._adopt(pattern, source, target, finish, strict, pending)
                    except BaseException:
                        # Ctrl-C, most likely. Peers have seen the call, so it has to go on.
                        if transport.in_progress and not self._queue:
                            adopted = self._adopt(pattern, source, target, finish, strict, pending)
                            adopted._seen = True
                        self.wiring.wake_communicator()
                        raise
        return self.submit(self._pending(pattern, source, target, finish, strict, pending))

    def submit(self, pending: Pending) -> Operation[Any]:
        while len(self._queue) >= MAX_PENDING and (oldest := self._head()) is not None:
            oldest.operation._block()
        try:
            self._queue.append(pending)
        finally:
            self.wiring.wake_communicator()
        if self._closed is not None:
            self._fail_all(self._closed)
        return pending.operation

    def newest(self) -> Operation[Any] | None:
        try:
            return self._queue[-1].operation
        except IndexError:
            return None

    def forsake(self, error: ActorcommError) -> None:
        """In a forked child, where the other threads are gone and the job is the parent's."""
        self._driver, self._queue = threading.Lock(), deque()
        self._direct, self._closed = None, error

    def _pending(
        self,
        pattern: Pattern,
        source: Array,
        target: Array | None,
        finish: Finish | None,
        strict: bool,
        pending: Callable[[], Pending] | None,
    ) -> Pending:
        if pending is not None:
            return pending()
        procedure = partial(combine, self.pool, pattern, source, target, finish)
        return Pending(Operation(pattern.signature), procedure, None if strict else ())

    def _adopt(self, *call: Any) -> Operation[Any]:
        pending = self._pending(*call)
        self._queue.appendleft(pending)
        self.wiring.wake_communicator()
        return pending.operation

    # On the rank's loop.

    def halt(self) -> None:
        if self._transport is not None:
            self._transport.halt()

    def withdraw(self) -> None:
        """Halt for good. Pending operations keep their buffers until `close`."""
        self._withdrawn = True
        self.halt()

    def observe_waits(self) -> list[Wait]:
        return [wait] if (wait := self._observe_wait()) else []

    def _observe_wait(self) -> Wait | None:
        head, transport, view = self._head(), self._transport, self.view
        if head is None or transport is not self._transport:  # The two must be of one view.
            return None
        name = head.operation._name
        if view is None or transport is None or self._reported:
            return Wait(0 if view is None else view.number, JOB, 0, name, ())
        absent = tuple(view.members[place].rank for place in transport.absent())
        return (
            Wait(view.number, JOB, transport.progress().committed, name, absent) if absent else None
        )

    # On the communicator's worker.

    def drive(self) -> None:
        """Run the queue until it is empty or the view is halted."""
        with self._driving():
            while not self._reported and self._step():
                pass

    def report(self) -> tuple[Progress, ...]:
        """After `halt`: how far this rank has come. It comes no further until the next view."""
        with self._driving():
            if self._transport is not None and self._transport.in_progress and not self._reported:
                self._step()  # It cannot commit, but may find that it holds the result.
            self._reported = True
            self._refresh()
        progress = Progress() if self._transport is None else self._transport.progress()
        if progress.committed:
            self._note_use()
        return (progress,)

    def install(self, install: messages.Install) -> None:
        with self._driving():
            if self._withdrawn or (self.view and self.view.number >= install.view.number):
                return
            settled = dict(install.settled).get(JOB, 0)
            if (old := self._transport) is not None and settled > old.progress().committed:
                self._resume(self._queue[0], old.roll_forward())
            if (head := self._head()) is not None:
                head.steps = head.request = None
            self._transport = old = None  # Let the old memory go before the new is taken.
            self.view, self._ranks = install.view, install.view.ranks
            self._causes = dict(install.causes)
            self._transport = self.wiring.open_transport(install.view)
            self._reported = False
            self._refresh()
            if self._withdrawn:  # It came while there was no transport to halt.
                self.halt()

    def acknowledge(self, view: View) -> None:
        """The end of a sync."""
        self.members, self._broken = view.members, False
        self._refresh()

    def close(self, error: ActorcommError) -> None:
        with self._driver:
            self._closed, self._transport, self._direct = error, None, None
        self._fail_all(error)
        self.pool.release_idle(older_than_s=0)

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        """A failure here is this rank's alone. It must leave, or its peers would wait for it."""
        with self._driver:
            try:
                yield
            except BaseException as error:
                self._withdrawn = self._reported = True
                self._refresh()
                self.wiring.give_up(error)

    def _step(self) -> bool:
        """Take the oldest operation one exchange further. False if there is nothing to do now."""
        head, view, transport = self._head(), self.view, self._transport
        if head is None or view is None or transport is None:
            return False
        if head.steps is None:
            if not self._has_meaning(head):
                self._broken = True
                self._refresh()
                self._end(head, Raised(MembershipChanged(head.operation._name, self._lost)))
                return True
            head.steps = head.procedure(view)
            head.request = next(head.steps)
        assert head.request is not None
        if isinstance(head.request, Admission):
            self.wiring.tell_node(messages.Admit(view.number, head.request.door))
            return False
        outcome = transport.complete(head.request)
        if outcome is not None:
            self._resume(head, outcome)
        return outcome is not None

    def _has_meaning(self, pending: Pending) -> bool:
        if pending.is_sync or not self._lost:
            return True
        if self._broken or not self._shrink or pending.needs is None:
            return False
        return not any(rank in self._lost for rank in pending.needs)

    def _resume(self, head: Pending, outcome: Outcome) -> None:
        assert head.steps is not None
        if len(set(outcome.signatures)) > 1:
            self._end(head, Raised(mismatch(self._ranks, outcome.signatures)))
            return
        head.bytes_sent += outcome.bytes_sent
        try:
            head.request = head.steps.send(outcome)
        except StopIteration as end:
            self._end(head, end.value)

    def _end(self, head: Pending, result: object) -> None:
        self._note_use()
        head.steps = head.request = None
        self._queue.popleft()  # First, so that the woken caller finds the queue empty.
        if isinstance(result, Raised):
            head.operation._finish(error=result.error)
        else:
            head.operation.contributors, head.operation.bytes_sent = self._ranks, head.bytes_sent
            head.operation._finish(result)

    def _note_use(self) -> None:
        self.last_used_view = 0 if self.view is None else self.view.number

    def _refresh(self) -> None:
        present = () if self.view is None else self.view.members
        gone = {member.rank for member in set(self.members).difference(present)}
        self._lost = {rank: cause for rank, cause in self._causes.items() if rank in gone}
        usable = not self._reported and not (self._lost and (self._broken or not self._shrink))
        self._direct = self._transport if usable else None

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
            pending.operation._finish(error=type(error)(*error.args))
