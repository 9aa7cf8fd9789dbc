"""Whether to restart, whom, and when to give up. Pure."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from actorcomm.actors.cell import Reason
from actorcomm.actors.child import Child
from actorcomm.errors import SupervisorGaveUp

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")


def is_due_a_restart(child: Child, reason: Reason) -> bool:
    if child.restart == "transient":
        # To its parent, a supervisor that gave up has shut down.
        return reason not in ("normal", "shutdown") and not isinstance(reason, SupervisorGaveUp)
    return child.restart == "permanent"


def restarted_together(strategy: Strategy, children: Sequence[Child], ended: Child) -> list[Child]:
    if strategy == "one_for_one":
        return [ended]
    names = [child.name for child in children]
    return list(children[names.index(ended.name) if strategy == "rest_for_one" else 0 :])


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
