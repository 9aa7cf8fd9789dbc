"""The ranks that have failed, and what that makes of the job's end."""

import signal
from dataclasses import dataclass

from actorcomm.protocol.membership import Membership
from actorcomm.protocol.messages import Member, Terms
from actorcomm.protocol.stalls import Stalls

UNKNOWN_CODE = 257  # of a process that is not its node's child; a shell sees 1
MAX_LISTED = 10


def name_signal(number: int) -> str:
    names = {int(known): known.name for known in signal.Signals}
    return names.get(number, f"signal {number}")


def describe_exit(code: int) -> str:
    if code == UNKNOWN_CODE:
        return "has died"
    return f"exited with code {code}" if code >= 0 else f"was killed by {name_signal(-code)}"


class Session:
    """One `connect()` on every rank."""

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.terms: Terms | None = None
        self.stateful = False
        self.last_used_view = 0  # by the ranks that have ended well
        self._stalls = Stalls(0)

    @property
    def stalls(self) -> Stalls:
        if self._stalls.view != self.membership.view.number:
            self._stalls = Stalls(self.membership.view.number)
        return self._stalls


@dataclass(eq=False)
class Failure:
    member: Member
    cause: str
    session: Session
    view: int  # the last one that it was in; 0 for a newcomer that never got in
    crashed: bool  # its own code failed, as opposed to its being killed
    replaceable: bool = True
    replaced: bool = False
    code: int | None = None  # None while the process is still on its way out
    traceback: str = ""  # kept only where a crash loop has ended

    @property
    def forgiven(self) -> bool:
        """Whether the job went on to its end in spite of this."""
        went_on = self.session.last_used_view > self.view
        return self.replaced or (went_on and not self.crashed)


def without_old_ones(failures: list[Failure]) -> list[Failure]:
    """A job that runs for months must not remember every rank that it has replaced."""
    old = [failure for failure in failures if failure.replaced][:-MAX_LISTED]
    return [failure for failure in failures if failure not in old]


def last_words(failures: list[Failure]) -> tuple[str, ...]:
    """Of a job that has failed. What it has not got over must be among those listed."""
    fatal = [failure for failure in failures if not failure.forgiven][:MAX_LISTED]
    others = [failure for failure in reversed(failures) if failure.forgiven]
    listed = [*fatal, *others][:MAX_LISTED]
    lines = ["the job failed. First cause first:"]
    for failure in filter(listed.__contains__, failures):
        fate = " (replaced)" if failure.replaced else ""
        lines.append(f"  rank {failure.member.rank} {failure.cause}{fate}")
    if len(failures) > len(listed):
        lines.append(f"  and {len(failures) - len(listed)} more")
    if looped := next((failure for failure in fatal if failure.traceback), None):
        lines.append(f"rank {looped.member.rank} has used up its restarts. Its last crash:")
        lines += [f"  {line}" for line in looped.traceback.splitlines()]
    return tuple(lines)
