"""Times what a change of views costs. The one member that the node has chosen tells it."""

from collections.abc import Callable

from actorcomm.actors.platform import this_thread
from actorcomm.comm.standing import Standing
from actorcomm.protocol.messages import LEFT, Install, Resumed, ToNode, View
from actorcomm.telemetry.meter import Meter


class Downtime:
    """From the start of the oldest call that is held up, until calls can run again.

    A change that a sync is part of lasts until that sync's end, handover and all.
    """

    def __init__(self, standing: Standing, tell_node: Callable[[ToNode], None], meter: Meter):
        self._standing, self._tell_node, self._meter = standing, tell_node, meter
        self._lost: dict[int, str] = {}
        self._joined: dict[int, bool] = {}  # and whether each is a replacement
        self._now = this_thread.platform.now
        self._since: float | None = None
        self._seconds, self._is_timekeeper = 0.0, False

    def begin(self, calls_began: list[float]) -> None:
        if self._since is None:
            self._since = min([self._now(), *calls_began])

    def install(self, install: Install, is_in_sync: bool) -> None:
        if (before := self._standing.view) is not None:
            old, new, causes = set(before.members), set(install.view.members), dict(install.causes)
            lost = {r: causes[r] for r, _ in sorted(old - new) if causes.get(r, LEFT) != LEFT}
            self._lost |= lost
            self._meter.failures += len(lost)  # At once, since a handover passes the count on.
            self._joined |= {rank: rank in causes for rank, _ in sorted(new - old)}
        self._is_timekeeper = install.timekeeper == self._standing.member.rank
        if not is_in_sync:
            self._report(install.view, has_synced=False)

    def end_sync(self, view: View) -> None:
        """Of the first one in that view."""
        self._report(view, has_synced=True)

    def _report(self, view: View, has_synced: bool) -> None:
        if self._since is not None:
            self._seconds, self._since = self._now() - self._since, None
            if self._lost or self._joined:
                self._meter.note_recovery(view.number, self._lost, self._joined, self._seconds)
                self._lost, self._joined = {}, {}
        if self._is_timekeeper:
            size, step = len(view.members), self._standing.step
            self._tell_node(Resumed(view.number, size, step, self._seconds, has_synced))
