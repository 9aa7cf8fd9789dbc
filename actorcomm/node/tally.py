"""What a node counts of its ranks' processes, for as long as it lives."""

from msgspec import Struct, field


class Tally(Struct):
    """By rank, from 0 at its first start."""

    failures: dict[int, int] = field(default_factory=dict)
    restarts: dict[int, int] = field(default_factory=dict)
    _used_places: set[int] = field(default_factory=set)

    def note_start(self, rank: int, local_rank: int) -> None:
        """When all ranks start again, a place on the node may get another number."""
        self.failures.setdefault(rank, 0)
        self.restarts[rank] = self.restarts.get(rank, 0) + (local_rank in self._used_places)
        self._used_places.add(local_rank)

    def note_failure(self, rank: int) -> None:
        self.failures[rank] = self.failures.get(rank, 0) + 1
