"""Views: who is in the job, and which operations count when that changes.

A change halts the view, takes a report from every survivor, and installs the next view. It rolls
forward whatever one survivor committed or all of them hold, and aborts the rest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from actorcomm.protocol.actions import Action, Retire, Send
from actorcomm.protocol.messages import (
    Farewell,
    Halt,
    Install,
    Member,
    Progress,
    View,
    Waiting,
    Welcome,
)


def settle(survivors: Iterable[Progress], leavers: Iterable[Progress] = ()) -> int:
    """How many of a view's exchanges take effect. A rank that left in order counts as a witness."""
    reports = list(survivors)
    committed = max((report.committed for report in (*reports, *leavers)), default=0)
    return max(committed, min((report.held for report in reports), default=0))


@dataclass
class _Change:
    reports: dict[Member, Progress] = field(default_factory=dict)
    gone: set[Member] = field(default_factory=set)
    leavers: dict[Member, Progress] = field(default_factory=dict)
    door: str | None = None


class Membership:
    """The members of one session, which is one `connect()` on every rank.

    The first view holds all founders from the start. One that has not connected yet has
    committed nothing, so no change waits for it.
    """

    def __init__(self, session: int, founders: Sequence[Member]) -> None:
        self.session = session
        self.view = View(1, tuple(sorted(founders)))
        self._founders = self.view.members
        self._connected: set[Member] = set()
        self._doors: dict[Member, str] = {}
        self._causes: dict[int, str] = {}
        self._change: _Change | None = None

    @property
    def remaining(self) -> list[Member]:
        gone = self._change.gone if self._change else ()
        return [member for member in self.view.members if member not in gone]

    @property
    def is_changing(self) -> bool:
        return self._change is not None

    @property
    def unreported(self) -> list[Member]:
        """The members that the running change waits for."""
        if self._change is None:
            return []
        return [member for member in self._reachable() if member not in self._change.reports]

    def join(self, member: Member) -> list[Action]:
        self._connected.add(member)
        if member not in self._founders:
            expected = tuple(sorted([*self.remaining, member]))
            return [Send(member, Welcome(self.session, expected, late=True))]
        actions: list[Action] = [
            Send(member, Welcome(self.session, self._founders, late=False)),
            Send(member, self._install(0)),
        ]
        if self._change is not None:
            actions.append(Send(member, Halt(self.view.number)))
        return actions

    def knock(self, member: Member, door: str) -> list[Action]:
        if member in self.view.members:
            return []
        self._doors[member] = door
        return self._announce_doors()

    def admit(self, view: int, door: str) -> list[Action]:
        if view != self.view.number:
            return []
        # The members wait for a new view, so they get one even if the newcomer has died since.
        change, actions = self._begin_change()
        change.door = door
        return actions

    def report(self, member: Member, view: int, progress: Progress) -> list[Action]:
        if self._change is None or view != self.view.number:
            return []
        self._change.reports[member] = progress
        return self._finish_change()

    def leave(self, member: Member, cause: str, view: int, progress: Progress) -> list[Action]:
        if member not in self.remaining:
            return [*self.remove(member, cause), Send(member, Farewell())]
        change, actions = self._begin_change()
        change.leavers[member] = progress if view == self.view.number else Progress()
        return actions + self.remove(member, cause)

    def remove(self, member: Member, cause: str) -> list[Action]:
        """Take out a member or a waiting newcomer. One that is already out changes nothing."""
        self._connected.discard(member)
        if self._doors.pop(member, None) is not None:
            return self._announce_doors()
        if member not in self.remaining:
            return []
        self._causes.pop(member.rank, None)
        self._causes[member.rank] = cause
        change, actions = self._begin_change()
        change.gone.add(member)
        return actions + self._finish_change()

    def _reachable(self) -> list[Member]:
        return [member for member in self.remaining if member in self._connected]

    def _install(self, settled: int) -> Install:
        return Install(self.view, settled, tuple(self._causes.items()))

    def _announce_doors(self) -> list[Action]:
        waiting = Waiting(tuple(sorted(set(self._doors.values()))))
        return [Send(member, waiting) for member in self._reachable()]

    def _begin_change(self) -> tuple[_Change, list[Action]]:
        if self._change is not None:
            return self._change, []
        self._change = _Change()
        return self._change, [Send(member, Halt(self.view.number)) for member in self._reachable()]

    def _finish_change(self) -> list[Action]:
        change = self._change
        if change is None or self.unreported:
            return []
        survivors = self.remaining
        settled = settle(
            (change.reports.get(member, Progress()) for member in survivors),
            change.leavers.values(),
        )
        admitted = [
            member for member, door in self._doors.items() if survivors and door == change.door
        ]
        retired = Retire(self.session, self.view.number)
        self.view = View(self.view.number + 1, tuple(sorted(survivors + admitted)))
        self._change = None
        actions: list[Action] = []
        if admitted:
            for member in admitted:
                del self._doors[member]
            actions += self._announce_doors()
        actions += [Send(member, self._install(settled)) for member in self._reachable()]
        return [*actions, *(Send(member, Farewell()) for member in change.leavers), retired]
