"""What all members know about their saves, and what they do next. It is pure.

Every member takes the same ledger through the same reports, so all decide alike.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from actorcomm.training.checkpoints.layout import COPIES

UNSEEN = "its draft was removed, or those who wrote it do not see each other's files"


class Desk(NamedTuple):
    """How a member's work on its disk stands."""

    is_busy: bool = False
    disk: str = ""
    highest_number: int = 0  # of the checkpoints that it found there
    wrote: str = ""  # the last checkpoint that it had a part in
    has_published: bool = False
    problem: str = ""


class Report(NamedTuple):
    rank: int
    view: int
    is_new: bool  # It has no ledger yet.
    is_due: bool
    drains: bool
    halts: bool  # No step follows, for now.
    desk: Desk


class Ledger(NamedTuple):
    number: int = 0  # of the newest checkpoint
    step: int = 0  # at which the last save began
    safe_step: int | None = None  # of the last save that is whole somewhere
    damaged: tuple[str, ...] = ()
    is_surveyed: bool = False  # whether the members' desks say who shares a disk
    in_flight: str = ""
    writers: tuple[tuple[int, ...], ...] = ()  # of each of its copies
    covered: tuple[int, ...] = ()  # the ranks that were draining when it began
    released: tuple[int, ...] = ()  # those that may go
    is_owed: bool = False  # The last save is to be taken again at once.
    failures: int = 0  # in a row
    avoided: tuple[int, ...] = ()  # the ranks whose disks failed last

    def has_dealt_with(self, step: int) -> bool:
        return self.step == step and not (self.in_flight or self.is_owed)


class Failure(NamedTuple):
    step: int
    problems: dict[int, str]  # by rank
    whole_copies: int


class Action(Enum):
    SURVEY = auto()
    SAVE = auto()


def take_in(ledger: Ledger, reports: Sequence[Report]) -> tuple[Ledger, Failure | None]:
    """The save in flight ends once nobody works on it."""
    draining = {report.rank for report in reports if report.drains}
    ledger = ledger._replace(
        number=max(ledger.number, *(report.desk.highest_number for report in reports)),
        is_surveyed=ledger.is_surveyed and not any(report.is_new for report in reports),
        released=tuple(rank for rank in ledger.released if rank in draining),
    )
    if not ledger.in_flight or _is_busy(reports):
        return ledger, None
    whole, problems = _inspect(ledger, {report.rank: report.desk for report in reports})
    ended = ledger._replace(in_flight="", safe_step=ledger.step if whole else ledger.safe_step)
    if not problems:
        if whole < max(1, len(ledger.writers)):  # A death has cut it short.
            return ended._replace(is_owed=True), None
        return ended._replace(failures=0, released=ledger.covered), None
    is_first = not ledger.failures
    ended = ended._replace(
        is_surveyed=False,
        is_owed=is_first,
        failures=ledger.failures + 1,
        avoided=tuple(problems),
        released=ledger.released if is_first else ledger.covered,
    )
    return ended, Failure(ledger.step, problems, whole)


def _inspect(ledger: Ledger, desks: dict[int, Desk]) -> tuple[int, dict[int, str]]:
    """How many copies are whole, and the problems that kept others from it."""
    whole, problems = 0, dict[int, str]()
    for writers in ledger.writers:
        living = {r: desks[r] for r in writers if r in desks and desks[r].wrote == ledger.in_flight}
        if any(desk.has_published for desk in living.values()):
            whole += 1
        elif found := {rank: desk.problem for rank, desk in living.items() if desk.problem}:
            problems |= found
        elif len(living) == len(writers):
            problems[writers[0]] = UNSEEN
    if len(ledger.writers) < COPIES:  # A folder that could not be used might have taken a copy.
        problems |= {rank: desk.problem for rank, desk in desks.items() if desk.problem}
    return whole, problems


def must_wait(reports: Sequence[Report]) -> bool:
    """Whether the job stays at this boundary until its step is saved."""
    return any(report.halts for report in reports) or all(report.drains for report in reports)


def choose(ledger: Ledger, reports: Sequence[Report], step: int) -> Action | None:
    if _is_busy(reports) or ledger.has_dealt_with(step):
        return None
    is_wanted = ledger.is_owed or must_wait(reports)
    is_wanted |= any(r.is_due or (r.drains and r.rank not in ledger.released) for r in reports)
    if ledger.is_surveyed:
        return Action.SAVE if is_wanted else None
    # A disk that has failed is looked at as late as can be, since it may be mended by then.
    return Action.SURVEY if is_wanted or not ledger.failures else None


def begin(
    ledger: Ledger, reports: Sequence[Report], step: int, name: str, writers: Sequence[set[int]]
) -> Ledger:
    return ledger._replace(
        number=ledger.number + 1,
        step=step,
        in_flight=name,
        writers=tuple(tuple(sorted(each)) for each in writers),
        covered=tuple(report.rank for report in reports if report.drains),
        is_owed=False,
    )


def _is_busy(reports: Sequence[Report]) -> bool:
    return any(report.desk.is_busy for report in reports)
