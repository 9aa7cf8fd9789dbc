"""One node's copy of the job's events, and of the coordinator that they drive."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.epochs import Append, Entry, Epoch, Submit
from actorcomm.protocol.events import Event
from actorcomm.protocol.orders import Order

MAX_UNCOMMITTED = 512  # More wait with the nodes that have them.


@dataclass
class Settled:
    """All that follows from the entries that are committed. A new node gets a copy."""

    coordinator: Coordinator
    applied: int = 0
    serials: dict[int, int] = field(default_factory=dict)  # each node's last event
    # Of the nodes that this epoch has let in.
    first_orders: dict[int, list[Order]] = field(default_factory=dict)


class Journal:
    """An entry is committed once all nodes have it, so any one of them can end the epoch."""

    def __init__(self, me: int, settled: Settled) -> None:
        self._me, self.settled = me, settled
        self.tail: list[Entry] = []
        self.is_sealed = False  # Its tail stands in a proposal, so no more may commit.
        self.orders: list[Order] = []  # for this node, until they are taken
        self._own: deque[Event] = deque()  # not yet applied

    @property
    def length(self) -> int:
        return self.settled.applied + len(self.tail)

    def add_own(self, event: Event) -> None:
        self._own.append(event)

    def own_from(self, serial: int) -> Submit | None:
        """This node's events from that one on, but for those that it has seen in the log."""
        first = max(serial, self._last_serial(self._me) + 1)
        start = first - self.settled.serials.get(self._me, 0) - 1
        events = tuple(itertools.islice(self._own, start, MAX_UNCOMMITTED))
        return Submit(first, events) if events else None

    def take(self, node: int, submit: Submit) -> None:
        """On the first node. Each event counts once, in its node's order."""
        expected = self._last_serial(node) + 1
        if not self.is_sealed and submit.first_serial <= expected:
            events = submit.events[expected - submit.first_serial :]
            for serial, event in enumerate(events[: MAX_UNCOMMITTED - len(self.tail)], expected):
                self.tail.append(Entry(node, serial, event))

    def since(self, index: int, has_quorum: bool) -> Append:
        index, applied = max(index, self.settled.applied), self.settled.applied
        return Append(index, tuple(self.tail[index - applied :]), applied, has_quorum)

    def extend(self, append: Append) -> None:
        if not self.is_sealed and append.index <= self.length:
            self.tail += append.entries[self.length - append.index :]
        self.commit(append.committed)

    def commit(self, length: int) -> None:
        count = max(0, length - self.settled.applied)
        entries, self.tail = self.tail[:count], self.tail[count:]
        self._apply(entries)

    def end(self, successor: Epoch, newcomers: Sequence[int]) -> None:
        """What its author lacked had not been committed, and its nodes submit that again."""
        self.commit(successor.base)
        self.tail, self.is_sealed = [], False
        self.settled.first_orders = {node: [] for node in newcomers}
        self._apply(successor.entries[self.settled.applied - successor.base :])
        serials = self.settled.serials
        self.settled.serials = {node: serials[node] for node in successor.nodes if node in serials}

    def _last_serial(self, node: int) -> int:
        in_tail = (entry.serial for entry in reversed(self.tail) if entry.node == node)
        return next(in_tail, self.settled.serials.get(node, 0))

    def _apply(self, entries: Sequence[Entry]) -> None:
        settled = self.settled
        for node, serial, event in entries:
            settled.applied += 1
            if serial:
                settled.serials[node] = serial
                if node == self._me:
                    self._own.popleft()
            for taker, orders in settled.coordinator.apply(node, event).items():
                if taker == self._me:
                    self.orders += orders
                elif not serial and taker in settled.first_orders:
                    settled.first_orders[taker] += orders
