"""Who is to blame for a wait, from what the members of one view say about their own waits.

The blame goes to those that have not arrived, unless they wait for somebody else in turn. Once all
have arrived, an exchange has not stalled while data moves between any two of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from actorcomm.protocol.messages import POST, Group, Member, Stalled

NO_EXCHANGE = -1  # A member "arrives" here when its wait in a group is over.
# In op_timeouts. A rank that holds the GIL cannot say that its own wait is over.
LONGEST_EXCUSE = 2.5


@dataclass
class _Wait:
    exchange: int
    suspects: Sequence[Member] = ()  # none, until it is reported as a stall after the last move
    timeout_s: float = math.inf  # known once it is overdue
    others_moved: bool = False  # since this member's last report
    moving_s: float = 0.0  # how much of this wait others have been moving for, at most


@dataclass
class Stalls:
    view: int
    _waits: dict[Member, dict[Group, _Wait]] = field(default_factory=dict)
    _told: dict[Group, tuple[bool, int, float]] = field(default_factory=dict)

    def arrive(self, member: Member, group: Group, exchange: int) -> None:
        """A member arrives again whenever its data has moved."""
        if self._wait_in(member, group, exchange):
            for other in self._waits:
                if wait := self._wait_in(other, group, exchange):
                    wait.others_moved, wait.suspects = True, ()
        self._waits.setdefault(member, {})[group] = _Wait(exchange)
        if exchange == NO_EXCHANGE:
            del self._waits[member][group]

    def forget(self, member: Member) -> None:
        self._waits.pop(member, None)

    def blame(self, waiter: Member, stall: Stalled, named: Sequence[Member]) -> Sequence[Member]:
        """Whom to name, or if the stall is overdue to remove, of those that the waiter has named.

        Over links it names all, since it cannot tell who has not come from who is held up too.
        """
        wait = self._waits.setdefault(waiter, {}).setdefault(stall.group, _Wait(stall.exchange))
        if stall.overdue:
            wait.timeout_s = min(wait.timeout_s, stall.seconds)
        peers = {member: self._wait_in(member, stall.group, stall.exchange) for member in named}
        if missing := [member for member, theirs in peers.items() if theirs is None]:
            wait.suspects = missing
            is_patient = stall.overdue and stall.seconds < LONGEST_EXCUSE * wait.timeout_s
            if is_patient and not self._must_break_circle(waiter, stall.group):
                return [member for member in missing if not self._waits.get(member)]
            return self._trace_back(missing) if stall.overdue else missing
        silent = [member for member, theirs in peers.items() if theirs and not theirs.suspects]
        wait.suspects = silent or named
        if wait.others_moved:  # The last one to move has the right time, and reports it too.
            wait.others_moved, wait.moving_s = False, stall.seconds
            return ()
        if not stall.overdue:
            return wait.suspects
        is_early = stall.seconds - wait.moving_s < wait.timeout_s
        # If all wait alike, as on a path that drops packets, one goes. The rest get new links.
        return () if is_early else silent or named[-1:]

    def is_news(self, stall: Stalled) -> bool:
        """Every member that waits in an exchange reports the same stall."""
        told, last = (not stall.absent, stall.exchange, stall.seconds), self._told.get(stall.group)
        if last is not None and told <= last and stall.group != POST:
            return False
        self._told[stall.group] = told
        return True

    def _wait_in(self, member: Member, group: Group, exchange: int) -> _Wait | None:
        """Nobody else is in a member's send or recv, whatever its number."""
        wait = self._waits.get(member, {}).get(group)
        return wait if wait and wait.exchange == exchange and group != POST else None

    def _trace_back(self, missing: Sequence[Member]) -> Sequence[Member]:
        """One that reports an overdue wait of its own is alive, so the fault lies further on."""
        reached: set[Member] = set()
        unvisited, ends = list(missing), []
        while unvisited:
            if (member := unvisited.pop()) not in reached:
                reached.add(member)
                waits = self._waits.get(member, {}).values()
                overdue = [wait for wait in waits if wait.timeout_s < math.inf]
                unvisited += [suspect for wait in overdue for suspect in wait.suspects]
                ends += [] if overdue else [member]
        return sorted(ends) or missing

    def _must_break_circle(self, waiter: Member, group: Group) -> bool:
        """Whether all that this member waits for is overdue as well, and leads back to it."""
        reached: set[Member] = set()
        groups: set[Group] = set()
        unvisited = [waiter]
        while unvisited:
            waits = self._waits.get(unvisited.pop())
            if not waits or any(wait.timeout_s == math.inf for wait in waits.values()):
                return False
            suspects = {member for wait in waits.values() for member in wait.suspects}
            unvisited += suspects - reached
            reached |= suspects
            groups |= waits.keys()
        # A rank may well post a recv and then get stuck elsewhere, so a collective has the say.
        return waiter in reached and (group != POST or groups == {POST})
