"""An actor's queue of messages, its limits, and the senders that wait for room in it."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from actorcomm.actors.cell import Cell

DEFAULT_LIMIT = 1_000_000
# A sender that can wait does so long before the limit, which keeps memory flat.
COMFORT_MESSAGES = 1024
COMFORT_BYTES = 64 << 20


class Answer(Protocol):
    """Where the outcome of a call goes: a future, or the way back to another node."""

    def done(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class Receipt:
    """Goes with a message that is no call, and is closed when that leaves the mailbox."""

    __slots__ = ()
    is_mail = True  # If not, it is no dead letter when it is dropped.

    def close(self) -> None:
        pass


class Signal(Receipt):
    __slots__ = ()
    is_mail = False


SIGNAL = Signal()
_CONTINUATION = Signal()

Enclosure = Answer | Receipt | None


class _Weight(Receipt):
    __slots__ = ("_mailbox", "nbytes")

    def __init__(self, mailbox: Mailbox, nbytes: int) -> None:
        self._mailbox, self.nbytes = mailbox, nbytes

    def close(self) -> None:
        self._mailbox.nbytes -= self.nbytes


class Mailbox:
    """Senders that are in a hurry append to `queue` themselves, and `wake` it if it is `idle`."""

    __slots__ = ("_comfort", "idle", "limit", "nbytes", "owner", "parked", "queue")

    def __init__(self, owner: Cell | None, limit: int | None) -> None:
        self.owner = owner  # until it ends, so that references keep no dead actor alive
        self.queue: deque[tuple[Any, Enclosure]] = deque()
        self.limit = DEFAULT_LIMIT if limit is None else limit
        self.nbytes = 0  # of the arrays and bytes that `offer` has let in
        self.idle: asyncio.Future[None] | None = None
        # By the future that each sender waits for. Only a mailbox that has been full has it.
        self.parked: dict[Answer, tuple[Any, Enclosure]] | None = None
        self._comfort = min(self.limit, COMFORT_MESSAGES)

    @property
    def is_full(self) -> bool:
        return len(self.queue) >= self.limit

    def put(self, message: Any, enclosure: Enclosure = SIGNAL) -> None:
        """Whatever the limit."""
        self.queue.append((message, enclosure))
        if self.idle is not None:
            self.wake()

    def put_first(self, message: Any) -> None:
        """Behind only those that were put first before it."""
        others = (at for at, (_, kind) in enumerate(self.queue) if kind is not _CONTINUATION)
        self.queue.insert(next(others, len(self.queue)), (message, _CONTINUATION))
        self.wake()

    def close(self) -> None:
        """With no room, a sender in a hurry needs no other check."""
        self.owner, self.limit = None, 0

    def wake(self) -> None:
        idle, self.idle = self.idle, None
        if idle is not None and not idle.done():
            idle.set_result(None)

    def offer(self, message: Any) -> asyncio.Future[None] | None:
        """None if it is in. Otherwise the future is done when it is. Cancelling withdraws it."""
        is_bytes = isinstance(message, (bytes, bytearray))
        nbytes = len(message) if is_bytes else getattr(message, "nbytes", 0)
        weight = _Weight(self, nbytes) if type(nbytes) is int and nbytes else None
        if not self.parked and self._is_comfortable():
            self._let_in(message, weight)
            return None
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        withdraw = self.park(admitted, message, weight)
        admitted.add_done_callback(lambda _: withdraw())
        return admitted

    def park(self, waiter: Answer, message: Any, enclosure: Enclosure) -> Callable[[], bool]:
        """Returns what withdraws the message, and says whether that was still possible."""
        parked = self.parked = OrderedDict() if self.parked is None else self.parked
        parked[waiter] = message, enclosure
        return lambda: parked.pop(waiter, None) is not None

    def admit(self) -> None:
        while self.parked and self._is_comfortable():
            waiter = next(iter(self.parked))
            message, enclosure = self.parked.pop(waiter)
            if not waiter.done():
                self._let_in(message, enclosure)
                if waiter is not enclosure:
                    waiter.set_result(None)

    def empty(self) -> Iterator[tuple[Any, Enclosure]]:
        """Take all messages out. A sender that waits for room fails as a caller does."""
        while self.queue:
            yield self.queue.popleft()
        parked, self.parked = self.parked or {}, None
        for waiter, (message, _) in list(parked.items()):
            yield message, waiter

    def _is_comfortable(self) -> bool:
        return len(self.queue) < self._comfort and self.nbytes < COMFORT_BYTES

    def _let_in(self, message: Any, enclosure: Enclosure) -> None:
        if isinstance(enclosure, _Weight):
            self.nbytes += enclosure.nbytes
        self.put(message, enclosure)


CLOSED = Mailbox(None, 0)
