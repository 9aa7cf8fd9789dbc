"""Whether to restart, whom, how soon, and when to give up. Pure."""

from collections import deque
from collections.abc import Iterable
from itertools import dropwhile
from typing import Literal

from actorcomm.actors.child import Child
from actorcomm.actors.signals import Reason
from actorcomm.errors import SupervisorGaveUp

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")
AutoShutdown = Literal["never", "any_significant", "all_significant"]
AUTO_SHUTDOWNS = ("never", "any_significant", "all_significant")

JITTER = 0.2  # the most by which a backoff is cut short, so that many children spread out


def is_orderly(reason: Reason) -> bool:
    if isinstance(reason, str):
        return reason == "normal" or reason.partition(":")[0] == "shutdown"
    return isinstance(reason, SupervisorGaveUp)  # To its parent, it has shut down.


def is_due_a_restart(child: Child, reason: Reason) -> bool:
    return not is_orderly(reason) if child.restart == "transient" else child.restart == "permanent"


def restarted_together(strategy: Strategy, names: Iterable[str], ended: str) -> list[str]:
    if strategy == "one_for_one":
        return [ended]
    return list(dropwhile(ended.__ne__, names) if strategy == "rest_for_one" else names)


def next_backoff(child: Child, last_s: float, lived_s: float) -> float:
    """It starts afresh after a life as long as the longest backoff."""
    if not last_s or lived_s >= child.max_backoff:
        return child.backoff
    return min(2 * last_s, child.max_backoff)


class RestartBudget:
    """Allows `max_restarts` within any `period` seconds."""

    def __init__(self, max_restarts: int, period: float) -> None:
        self.max_restarts, self.period = max_restarts, period
        self._times: deque[float] = deque()

    def spend(self, now: float) -> bool:
        while self._times and now - self._times[0] > self.period:
            self._times.popleft()
        self._times.append(now)
        return len(self._times) <= self.max_restarts
