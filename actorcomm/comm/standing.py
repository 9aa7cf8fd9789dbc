"""Who is in the job as this rank knows it, and what that means for an operation."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from actorcomm.comm.procedure import Needs
from actorcomm.errors import MembershipChanged
from actorcomm.protocol.messages import LEFT, Break, Draining, Install, Member, ToNode, View

Verdict = Literal["run", "wait"] | MembershipChanged


class Standing:
    """Shared by all of a rank's groups and its post. Any thread may use it.

    The job is *broken* from a loss that makes operations raise until the next sync. All survivors
    learn of that in the same view change, so they never differ about it.
    """

    def __init__(
        self,
        member: Member,
        members: tuple[Member, ...],
        shrink: bool,
        tell_node: Callable[[ToNode], None],
    ) -> None:
        self.member, self.members = member, members  # `members` changes only in a sync
        self.shrink, self._tell_node = shrink, tell_node
        self.nodes: Mapping[int, int] = {}  # of those, by rank
        self.view: View | None = None
        self.halted = True  # between two views
        self.withdrawn = False  # halted for good
        self.causes: dict[int, str] = {}
        self.lost: dict[int, str] = {}  # the members that are not in the view, and why
        self.broken = False
        self.is_draining = self.is_hurried = self.has_drained = False
        self.is_short = False  # of --min-ranks
        self.step = 0  # the one that the last sync began
        self.syncs_queued = 0
        self.synced_view = 0  # in which the last sync ended
        self.mended_view = 0  # in which the last sync ended that found the job broken
        self.last_used_view = 0
        self._syncs_ended, self._sync_is_awaited = 0, False
        self._mended: tuple[int, dict[int, str]] = 0, {}  # that sync's number, and its losses
        self._asked_to_break_in = 0
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return not (self.halted or self.withdrawn)

    def install(self, install: Install) -> None:
        with self._lock:
            self.view, self.causes = install.view, dict(install.causes)
            self.is_short = install.is_short
            gone = {member.rank for member in set(self.members).difference(install.view.members)}
            self.lost = {rank: cause for rank, cause in self.causes.items() if rank in gone}
            # A rank that has left in good order matters only to the operations that need it.
            failed = not self.shrink and any(cause != LEFT for cause in self.lost.values())
            self.broken |= bool(self.lost) and (failed or install.breaks)
            self.halted = False

    def drain(self) -> None:
        """Takes no lock, since a signal handler may call it."""
        was_draining, self.is_draining = self.is_draining, True
        if not was_draining:
            self._tell_node(Draining())

    def acknowledge(self, view: View) -> None:
        """The end of a sync that committed."""
        with self._lock:
            if self.broken:
                self.mended_view, self._mended = view.number, (self._syncs_ended + 1, self.lost)
            self.members, self.synced_view = view.members, view.number
            self.nodes = view.node_by_rank
            self.lost, self.broken = {}, False

    def end_sync(self) -> bool:
        """However it ended. True if an operation has been waiting for that."""
        with self._lock:
            self._syncs_ended += 1
            is_awaited, self._sync_is_awaited = self._sync_is_awaited, False
        return is_awaited

    def epoch_of(self, era: int) -> int:
        """For an operation that no caller has started, on behalf of a message of that era."""
        with self._lock:
            return -1 if era < self.mended_view else max(self._syncs_ended, self._mended[0])

    def note_use(self) -> None:
        self.last_used_view = 0 if self.view is None else self.view.number

    def ranks_of(self, group: Collection[int]) -> tuple[int, ...]:
        """Those of a group that are members, or without a group, all."""
        ranks = [member.rank for member in self.members]
        return tuple(filter(set(ranks).__contains__, group) if group else ranks)

    def judge(self, name: str, group: Collection[int], needs: Needs, epoch: int) -> Verdict:
        with self._lock:
            if epoch < self._mended[0]:
                return MembershipChanged(name, self._mended[1])
            is_newcomer = not self.synced_view and self.view is not None and self.view.number > 1
            is_changing = is_newcomer or self.lost or len(self.ranks_of(group)) < len(group)
            if epoch > self._syncs_ended and is_changing:
                self._sync_is_awaited = True  # It was called after one that changes its members.
                return "wait"
            if self.broken:
                return MembershipChanged(name, self.lost)
            needed = (group or self.lost) if needs is None else needs
            if not any(rank in self.lost for rank in needed):
                return "run"
            assert self.view is not None
            if self._asked_to_break_in < self.view.number:
                self._asked_to_break_in = self.view.number
                self._tell_node(Break(self.view.number))
            return "wait"
