"""The ranks' speeds, from the times that all have heard. Pure, and the same on all ranks."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from actorcomm.training.batches import Dealer, Shares

READINGS = 5  # Their median ignores a hiccup, and follows a real change within three steps.
WORTHWHILE = 0.97  # New shares throw away what has been prefetched.
FORGIVING = 0.99  # A rank that gets no work looks faster with each step, until it is tried again.


@dataclass
class Balancer:
    """It is plain, so that it can be handed over."""

    costs: dict[int, list[float]] = field(default_factory=dict)  # seconds for a sample, by rank
    speeds: dict[int, float] = field(default_factory=dict)  # by which the shares are dealt

    def record(self, shares: Shares, seconds: Mapping[int, float]) -> None:
        """A time of 0 is no reading. A rank that has no share is forgotten."""
        costs = {}
        for rank, pieces in shares.items():
            costs[rank] = readings = self.costs.get(rank, [])
            if pieces and seconds[rank]:
                costs[rank] = [*readings, seconds[rank] / sum(map(len, pieces))][-READINGS:]
            elif readings and not pieces:
                costs[rank] = [FORGIVING * statistics.median_high(readings)]
        self.costs = {rank: readings for rank, readings in costs.items() if readings}

    def dealer(self, even: Dealer, batch: range, ranks: Sequence[int]) -> Dealer:
        """A rank that has not been measured counts as an average one."""
        known = {r: 1 / statistics.median_high(self.costs[r]) for r in ranks if r in self.costs}
        average = statistics.fmean(known.values()) if known else 1.0
        measured = replace(even, speeds={rank: known.get(rank, average) for rank in ranks})

        def time_with(dealer: Dealer) -> float:
            return max(measured.time_for(*each) for each in dealer.deal(batch, ranks).items())

        held = replace(even, speeds=self.speeds)
        if self.speeds.keys() == set(ranks) and time_with(measured) >= WORTHWHILE * time_with(held):
            return held
        self.speeds = dict(measured.speeds)
        return measured
