"""The throughput of sleeping ranks that are killed or slow, as a share of the ideal."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from actorcomm.cli.bench.crew import Crew, Line
from actorcomm.cli.bench.train.ranks import start_ranks
from actorcomm.cli.bench.train.sleeper import RANKS
from actorcomm.errors import ActorcommError

KILLS_TARGET, BALANCE_TARGET = 0.9, 0.85
SLOWDOWN = 3
ROUNDING = 1e-4  # of a weight, relative


class Outcome(NamedTuple):
    """From the job's first commit to its last."""

    steps: int
    seconds: float
    shares: list[int]  # of the last step
    audit: dict[str, float]  # the worst of any rank

    def share_of_ideal(self, step_s: float, rank_seconds: float) -> float:
        """The ideal rank does nothing but sleep, and never too long."""
        return self.steps * RANKS * step_s / rank_seconds


def run_with_kills(step_s: float, kills: int, period: float) -> dict[str, Any]:
    """Each kill comes in the middle of its period, and the ranks take turns."""
    absences = []
    with _running(step_s, restarts=kills) as job:
        for number in range(kills):
            job.sleep_until((number + 0.5) * period)
            absences.append(job.kill_and_await_replacement(number % RANKS))
        job.sleep_until(kills * period)
        outcome = job.finish()
    whole = RANKS * outcome.seconds
    return {
        "step_s": step_s,
        "kills": kills,
        "seconds": outcome.seconds,
        "steps": outcome.steps,
        "absences_s": absences,
        "share_of_living_ranks": outcome.share_of_ideal(step_s, whole - sum(absences)),
        "share_of_all_ranks": outcome.share_of_ideal(step_s, whole),
        "target": KILLS_TARGET,
        **outcome.audit,
    }


def run_with_a_slow_rank(step_s: float, seconds: float) -> dict[str, Any]:
    figures: dict[str, Any] = {"step_s": step_s, "slowdown": SLOWDOWN, "target": BALANCE_TARGET}
    for name, balance in (("balanced", True), ("unbalanced", False)):
        with _running(step_s, slowdown=SLOWDOWN, balance=balance) as job:
            job.sleep_until(seconds)
            outcome = job.finish()
        share = outcome.share_of_ideal(step_s, (RANKS - 1 + 1 / SLOWDOWN) * outcome.seconds)
        figures[name] = {"share_of_ideal": share, "shares": outcome.shares, **outcome.audit}
    return figures


def check_audit(audit: dict[str, float]) -> None:
    lost, repeated, error = audit["samples_lost"], audit["samples_repeated"], audit["weight_error"]
    if lost or repeated or not error <= ROUNDING:
        raise ActorcommError(
            f"training went wrong: {lost} samples were lost and {repeated} repeated, and the "
            f"weights are off by {error:.2g}, where rounding explains {ROUNDING:g}"
        )


class _Member(NamedTuple):
    line: Line
    pid: int
    connected_at: float


class _Job:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._members = dict(self._accept() for _ in range(RANKS))
        self._start = min(map(crew.hear, crew.lines), key=lambda commit: commit["at"])

    def sleep_until(self, seconds: float) -> None:
        time.sleep(max(0, self._start["at"] + seconds - time.monotonic()))

    def kill_and_await_replacement(self, rank: int) -> float:
        """Returns the seconds until that had connected, which is before it has any state."""
        victim = self._members[rank]
        os.kill(victim.pid, signal.SIGKILL)
        killed_at = time.monotonic()
        self._crew.lines.remove(victim.line)
        victim.line.close()
        _, replacement = self._accept()
        self._members[rank] = replacement
        self._crew.hear(replacement.line)  # its first commit
        return replacement.connected_at - killed_at

    def finish(self) -> Outcome:
        ends = self._crew.ask_all()
        for end in ends:
            check_audit(end["audit"])
        last = max(ends, key=lambda end: end["at"])
        steps = last["steps"] - self._start["steps"]
        worst = {name: max(end["audit"][name] for end in ends) for name in last["audit"]}
        return Outcome(steps, last["at"] - self._start["at"], last["shares"], worst)

    def _accept(self) -> tuple[int, _Member]:
        hello = self._crew.hear(line := self._crew.accept())
        return hello["rank"], _Member(line, hello["pid"], hello["at"])


@contextlib.contextmanager
def _running(
    step_s: float, restarts: int = 0, slowdown: float = 1, balance: bool = False
) -> Iterator[_Job]:
    settings = step_s, slowdown, balance
    with start_ranks("actorcomm", RANKS, "sleeper_rank", *settings, restarts=restarts) as crew:
        yield _Job(crew)
