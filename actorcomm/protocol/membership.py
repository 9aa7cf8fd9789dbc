"""Views: who is in the job, and which operations count when that changes.

A change halts the view, takes a report from every survivor, and installs the next view. It rolls
forward whatever one survivor committed or all of them hold, and aborts the rest.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from actorcomm.errors import name_ranks
from actorcomm.protocol.actions import Action, Retire, Say, Send
from actorcomm.protocol.chronicle import DRAINED, JOINED, Chronicle
from actorcomm.protocol.messages import (
    LEFT,
    Farewell,
    Group,
    Halt,
    Install,
    Member,
    Note,
    Progress,
    Resumed,
    View,
    Waiting,
    Welcome,
)


def settle(survivors: Iterable[Progress], leavers: Iterable[Progress] = ()) -> int:
    """How many of a view's exchanges take effect. A rank that left in order counts as a witness."""
    reports = list(survivors)
    committed = max((report.committed for report in (*reports, *leavers)), default=0)
    return max(committed, min((report.held for report in reports), default=0))


def settle_groups(
    survivors: Mapping[Member, Sequence[Progress]], leavers: Iterable[Sequence[Progress]]
) -> dict[Group, int]:
    """The same for each group in which an exchange takes effect."""
    reported: dict[Group, dict[int, Progress]] = defaultdict(dict)
    witnessed: dict[Group, list[Progress]] = defaultdict(list)
    for member, reports in survivors.items():
        for report in reports:
            reported[report.group][member.rank] = report
    for reports in leavers:
        for report in reports:
            witnessed[report.group].append(report)
    living, settled = {member.rank for member in survivors}, {}
    for group in sorted({*reported, *witnessed}):
        ranks = living.intersection(group.ranks or living)
        own = (reported[group].get(rank, Progress()) for rank in ranks)
        if count := settle(own, witnessed[group]):
            settled[group] = count
    return settled


@dataclass
class _Change:
    reports: dict[Member, Sequence[Progress]] = field(default_factory=dict)
    gone: set[Member] = field(default_factory=set)
    leavers: dict[Member, Sequence[Progress]] = field(default_factory=dict)
    door: str | None = None
    breaks: bool = False


class Membership:
    """The members of one session, which is one `connect()` on every rank.

    The first view holds all founders from the start. One that has not connected yet has
    committed nothing, so no change waits for it.
    """

    def __init__(
        self, session: int, founders: Sequence[Member], nodes: Sequence[int] = (), floor: int = 0
    ) -> None:
        """`nodes` has each rank's, and may grow. Without it, all are on node 0.

        With fewer members than `floor`, a sync that could admit more waits until it can.
        """
        self.session, self._nodes, self._floor = session, nodes, floor
        self.awaited_door: str | None = None  # at which the members wait for more ranks
        self.departures: set[str] = set()  # LEFT and DRAINED, once any member has gone so
        self._draining: set[Member] = set()
        self._expected: set[Member] = set()  # newcomers, from their start until they are in
        self._chronicle = Chronicle()
        self.view = self._make_view(1, founders)
        self._founders = self.view.members
        self._connected: set[Member] = set()
        self._doors: dict[Member, str] = {}
        self._causes: dict[int, str] = {}
        self._change: _Change | None = None
        self._has_broken = False  # No sync can have mended it for a founder that is still to come.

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

    def is_draining(self, member: Member) -> bool:
        return member in self._draining

    def join(self, member: Member) -> list[Action]:
        self._connected.add(member)
        if member not in self._founders:
            expected = tuple(sorted([*self.remaining, member]))
            return [Send(member, Welcome(self.session, expected, late=True))]
        actions: list[Action] = [
            Send(member, Welcome(self.session, self._founders, late=False)),
            Send(member, self._install(member, {}, self._has_broken, None)),
        ]
        if self._doors or self._expected:  # A late node's rank can be quicker than a founder.
            actions.append(Send(member, self._waiting()))
        if self._change is not None:
            actions.append(Send(member, Halt(self.view.number)))
        return actions

    def expect(self, newcomers: Sequence[Member]) -> list[Action]:
        is_news = newcomers and not self._expected
        self._expected.update(newcomers)
        return self._announce_doors() if is_news else []

    def knock(self, member: Member, door: str) -> list[Action]:
        if member in self.view.members:
            return []
        self._doors[member] = door
        return self._announce_doors() + self._stop_waiting()

    def drain(self, member: Member) -> list[Action]:
        self._draining.add(member)
        actions = self._stop_waiting()
        if self._expected and self._draining.issuperset(self.remaining):
            who = name_ranks(sorted(each.rank for each in self._expected))
            actions.append(Say(f"the last ranks drain once they have handed the state to {who}"))
        return actions

    def resume(self, resumed: Resumed) -> list[Action]:
        line = self._chronicle.tell(resumed)
        return [] if line is None else [Say(line)]

    def admit(self, view: int, door: str) -> list[Action]:
        if view != self.view.number:
            return []
        ready = len(self.view.members) + sum(each == door for each in self._doors.values())
        is_urgent = self._change is not None or not self._draining.isdisjoint(self.view.members)
        if ready < self._floor and not is_urgent:
            is_news, self.awaited_door = self.awaited_door is None, door
            count = f"{len(self.view.members)} of {self._floor} ranks (--min-ranks)"
            notice = Say(f"waiting for more ranks: the job has {count}", is_warning=True)
            return [notice] if is_news else []
        # The members wait for a new view, so they get one even if the newcomer has died since.
        change, actions = self._begin_change()
        change.door = door
        return actions

    def renew(self, view: int) -> list[Action]:
        """The same members get fresh links."""
        return self._begin_change()[1] if view == self.view.number else []

    def break_off(self, view: int) -> list[Action]:
        if view != self.view.number:
            return []
        change, actions = self._begin_change()
        change.breaks = self._has_broken = True
        return actions

    def pass_on(self, note: Note) -> list[Action]:
        if note.view != self.view.number or self._change is not None:
            return []
        return [Send(member, note) for member in self._reachable() if member.rank in note.ranks]

    def report(self, member: Member, view: int, progress: Sequence[Progress]) -> list[Action]:
        if self._change is None or view != self.view.number:
            return []
        self._change.reports[member] = progress
        return self._finish_change()

    def leave(
        self, member: Member, cause: str, view: int, progress: Sequence[Progress]
    ) -> list[Action]:
        if member not in self.remaining:
            return [*self.remove(member, cause), Send(member, Farewell())]
        change, actions = self._begin_change()
        change.leavers[member] = progress if view == self.view.number else ()
        return actions + self.remove(member, cause)

    def remove(self, member: Member, cause: str) -> list[Action]:
        """Take out a member or a waiting newcomer. One that is already out changes nothing."""
        self._connected.discard(member)
        has_drained = cause == LEFT and member in self._draining
        self._draining.discard(member)
        if member in self._doors or member in self._expected:
            before = self._waiting()
            self._stop_expecting(member)
            return [] if self._waiting() == before else self._announce_doors()
        if member not in self.remaining:
            return []
        if cause == LEFT:
            self.departures.add(DRAINED if has_drained else LEFT)
        self._causes.pop(member.rank, None)
        self._causes[member.rank] = cause
        self._chronicle.note(self.view.number + 1, member.rank, DRAINED if has_drained else cause)
        change, actions = self._begin_change()
        change.gone.add(member)
        return actions + self._finish_change()

    def _make_view(self, number: int, members: Sequence[Member]) -> View:
        ordered = tuple(sorted(members))
        nodes = tuple(self._nodes[member.rank] for member in ordered if self._nodes)
        return View(number, ordered, nodes if any(nodes) else ())

    def _reachable(self) -> list[Member]:
        return [member for member in self.remaining if member in self._connected]

    def _stop_expecting(self, newcomer: Member) -> None:
        self._doors.pop(newcomer, None)
        self._expected.discard(newcomer)

    def _stop_waiting(self) -> list[Action]:
        return [] if self.awaited_door is None else self.admit(self.view.number, self.awaited_door)

    def _install(
        self, member: Member, settled: Mapping[Group, int], breaks: bool, timekeeper: int | None
    ) -> Install:
        own = [
            item for item in settled.items() if not item[0].ranks or member.rank in item[0].ranks
        ]
        causes, is_short = tuple(self._causes.items()), len(self.view.members) < self._floor
        return Install(self.view, tuple(own), causes, breaks, is_short, timekeeper)

    def _waiting(self) -> Waiting:
        return Waiting(tuple(sorted(set(self._doors.values()))), bool(self._expected))

    def _announce_doors(self) -> list[Action]:
        waiting = self._waiting()
        return [Send(member, waiting) for member in self._reachable()]

    def _begin_change(self) -> tuple[_Change, list[Action]]:
        if self._change is not None:
            return self._change, []
        self._change, self.awaited_door = _Change(), None
        return self._change, [Send(member, Halt(self.view.number)) for member in self._reachable()]

    def _finish_change(self) -> list[Action]:
        change = self._change
        if change is None or self.unreported:
            return []
        survivors = self.remaining
        reports = {member: change.reports.get(member, ()) for member in survivors}
        settled = settle_groups(reports, change.leavers.values())
        admitted = [
            member for member, door in self._doors.items() if survivors and door == change.door
        ]
        timekeeper = next((member.rank for member in self._reachable()), None)
        retired = Retire(self.session, self.view.number)
        self.view = self._make_view(self.view.number + 1, survivors + admitted)
        self._change = None
        actions: list[Action] = []
        if admitted:
            for member in admitted:
                self._stop_expecting(member)
                self._chronicle.note(self.view.number, member.rank, JOINED)
            actions += self._announce_doors()
        for member in self._reachable():
            actions.append(Send(member, self._install(member, settled, change.breaks, timekeeper)))
        return [*actions, *(Send(member, Farewell()) for member in change.leavers), retired]
