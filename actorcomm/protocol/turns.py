"""One order for the library calls of all groups, the same on any two ranks that share them.

NCCL deadlocks if ranks issue calls on two communicators in different orders. So once all members
have arrived at a call, each proposes a stamp, the highest counts, and a rank makes its calls in the
order of their stamps. This is Skeen's atomic multicast.
"""


class Turns:
    """A rank's calls, at most one for each group. Ties go by the group's name."""

    def __init__(self) -> None:
        self._clock = 0
        self._stamps: dict[str, int] = {}
        self._decided: set[str] = set()

    def propose(self, group: str) -> int:
        self._clock = self._stamps[group] = self._clock + 1
        return self._clock

    def decide(self, group: str, highest: int) -> None:
        self._clock, self._stamps[group] = max(self._clock, highest), highest
        self._decided.add(group)

    def is_next(self, group: str) -> bool:
        """A stamp that is not decided can only grow, so one that is higher may be passed."""
        _, first = min((stamp, name) for name, stamp in self._stamps.items())
        return first == group and group in self._decided

    def end(self, group: str) -> None:
        del self._stamps[group]
        self._decided.discard(group)
