"""Finds the fastest of several algorithms on real calls, for one kind of exchange and one size.

In a *heat* each takes one call. Only times from the same heat are compared, since a machine's
speed drifts. Between heats, the leader takes all calls.
"""

import math
import statistics
from collections import deque

import msgspec

from actorcomm.schedules.algorithms import Choice
from actorcomm.schedules.costs import Cost

FIRST_HEATS = 3  # one after another
KEPT_HEATS = 31
WASTED_SHARE = 0.02  # of the time, that later heats may lose to the slower algorithms
LONGEST_REST = 64  # calls between two heats, unless they would lose more than that
SLOWDOWN_FACTOR, SLOWDOWN_MARGIN_S = 2.0, 2e-3


def _recent() -> deque[float]:
    return deque(maxlen=KEPT_HEATS)


class Candidate(msgspec.Struct):
    choice: Choice
    cost: Cost
    factor: float = 1.0  # its usual time over the predicted one
    factors: deque[float] = msgspec.field(default_factory=_recent)
    scores: deque[float] = msgspec.field(default_factory=_recent)  # its time over each heat's mean

    def predicted(self, nbytes: int) -> float:
        return self.cost.seconds(nbytes, self.choice.piece_bytes)


class Contest:
    def __init__(self, candidates: list[Candidate], knows_rates: bool) -> None:
        """The most promising comes first."""
        self._candidates, self._knows_rates = candidates, knows_rates
        self._heat: list[float] = []
        self._heats = self._rest = 0
        self.next = self.leader = candidates[0]

    def record(self, nbytes: int, seconds: float) -> bool:
        """Take the time of `next`, and say whether that was much slower than is usual for it."""
        if self._rest > 1 and seconds < SLOWDOWN_MARGIN_S:  # All of the below, in less time.
            self._rest -= 1
            return False
        ran, predicted = self.next, self.next.predicted(nbytes)
        limit_s = SLOWDOWN_FACTOR * ran.factor * predicted + SLOWDOWN_MARGIN_S
        is_slow = self._heats >= FIRST_HEATS and seconds > limit_s
        if self._rest:
            self._rest -= 1
        else:
            # A shaped link lets one call's bytes pass in a burst, but not those of call after call.
            seconds = max(seconds, nbytes * ran.cost.s_per_byte * self._knows_rates)
            ran.factors.append(seconds / predicted)
            self._heat.append(seconds / self._candidates[0].predicted(nbytes))  # Sizes differ.
            if len(self._heat) == len(self._candidates):
                self._end_heat()
        # Each heat starts elsewhere, since a call can be slowed by the one before it.
        self.next = self.leader if self._rest else self._runner(len(self._heat))
        return is_slow

    def _runner(self, turn: int) -> Candidate:
        return self._candidates[(self._heats + turn) % len(self._candidates)]

    def _end_heat(self) -> None:
        mean = math.fsum(self._heat) / len(self._heat)
        for turn, time in enumerate(self._heat):
            runner = self._runner(turn)
            runner.scores.append(time / mean)
            runner.factor = statistics.median_low(runner.factors)
        self._heat, self._heats = [], self._heats + 1
        scores = [statistics.median(each.scores) for each in self._candidates]
        self.leader = self._candidates[scores.index(best := min(scores))]
        if self._heats >= FIRST_HEATS:
            wasted_calls = math.fsum(score / best - 1 for score in scores)
            self._rest = max(math.ceil(wasted_calls / WASTED_SHARE), min(self._heats, LONGEST_REST))
