"""Another node's clock, as calls to it show it. It is pure."""

import bisect
from collections import deque

MAX_CALLS = 100  # that count; older ones would hide a drift
FEWEST_CALLS, AMPLE_CALLS = 8, 50
CLOSE_ENOUGH_S = 0.001
MAX_KNOTS = 1000


class Clock:
    """Each call bounds from both sides how far that clock is ahead.

    A correction is spread over the time since the last one. So no moment is ever given two times,
    and spans stay within their parents.
    """

    def __init__(self) -> None:
        self._bounds: deque[tuple[float, float]] = deque(maxlen=MAX_CALLS)
        self._knots: list[tuple[float, float]] = []  # its time, and its lead then
        self._heard_until = self._settled_until = 0.0

    def compare(self, asked: float, began: float, ended: float, answered: float) -> None:
        """The middle two are on that clock."""
        self._bounds.append((ended - answered, began - asked))
        self._heard_until = ended

    @property
    def is_known(self) -> bool:
        if self._knots or len(self._bounds) >= AMPLE_CALLS:
            return True
        if len(self._bounds) < FEWEST_CALLS:
            return False
        low, high = self._range()
        return high - low < CLOSE_ENOUGH_S

    def settle(self) -> None:
        """For good, up to the last call. There must have been one."""
        (low, high), since, until = self._range(), self._settled_until, self._heard_until
        if not self._knots:
            self._knots = [(until, (low + high) / 2)]
        elif not low <= (lead := self._knots[-1][1]) <= high and until > since:
            most = (until - since) / 2
            change = max(-most, min((low + high) / 2 - lead, most))
            self._knots = [*self._knots[2 - MAX_KNOTS :], (since, lead), (until, lead + change)]
        self._settled_until = until

    def to_own(self, moment: float) -> float:
        knots = self._knots
        after = bisect.bisect_right(knots, moment, key=lambda knot: knot[0])
        if after in (0, len(knots)):
            return moment - knots[max(0, after - 1)][1]
        (start, old), (end, new) = knots[after - 1 : after + 1]
        return moment - old - (new - old) * (moment - start) / (end - start)

    def _range(self) -> tuple[float, float]:
        """After a drift the bounds may have crossed."""
        low, high = max(each[0] for each in self._bounds), min(each[1] for each in self._bounds)
        return min(low, high), max(low, high)
