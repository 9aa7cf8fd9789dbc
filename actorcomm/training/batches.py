"""Who computes which of a step's samples. Pure, and the same on all ranks."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Shares = Mapping[int, Sequence[range]]
"""For each rank, its pieces, as positions within the epoch's order."""


@dataclass(frozen=True, slots=True)
class Dealer:
    """Without a `micro_batch`, a rank gets one piece, of `smallest` samples or more if it can."""

    micro_batch: int | None = None
    smallest: int = 1
    speeds: Mapping[int, float] = field(default_factory=dict)  # of all ranks, or of none

    def deal(self, batch: range, ranks: Sequence[int]) -> Shares:
        if (size := self.micro_batch) is not None:
            pieces = self._pieces(batch, size)
            parts = _slices(self._apportion(len(pieces), ranks, 0))
            return {rank: pieces[part] for rank, part in zip(ranks, parts, strict=True)}
        takers = sorted(ranks, key=lambda rank: -self._speed(rank))
        takers = takers[: max(1, len(batch) // self.smallest)]
        counts = self._apportion(len(batch), takers, min(self.smallest, len(batch)))
        count_of = dict(zip(takers, counts, strict=True))
        parts = _slices([count_of.get(rank, 0) for rank in ranks])
        return {rank: [batch[p]] if batch[p] else [] for rank, p in zip(ranks, parts, strict=True)}

    def redeal(self, shares: Shares, survivors: Sequence[int]) -> Shares:
        """Add the lost ranks' pieces to the ends of the survivors' shares."""
        dealt = {rank: list(shares[rank]) for rank in survivors}
        for orphan in (piece for rank in shares if rank not in dealt for piece in shares[rank]):
            if self.micro_batch is None:
                for rank, pieces in self.deal(orphan, survivors).items():
                    dealt[rank] += pieces
            else:
                ends = {r: self.time_for(r, [*dealt[r], orphan]) for r in survivors}
                dealt[min(ends, key=ends.__getitem__)].append(orphan)
        return dealt

    def cut(self, piece: range, limit: int | None) -> list[range]:
        """Into even micro-batches of at most `limit`, as far as `smallest` allows."""
        count = 1 if limit is None else min(-(-len(piece) // limit), len(piece) // self.smallest)
        base, extra = divmod(len(piece), max(1, count))
        return [piece[part] for part in _slices([base + (n < extra) for n in range(max(1, count))])]

    def time_for(self, rank: int, pieces: Sequence[range]) -> float:
        return sum(map(len, pieces)) / self._speed(rank)

    def _pieces(self, batch: range, size: int) -> list[range]:
        """A tail that is too small takes samples from the piece before it, or joins that."""
        edges = [*range(0, len(batch), size), len(batch)]
        if len(edges) > 2 and edges[-1] - edges[-2] < self.smallest <= size:
            edges[-2] = len(batch) - self.smallest
            if edges[-2] - edges[-3] < self.smallest:
                del edges[-2]
        return [batch[start:stop] for start, stop in itertools.pairwise(edges)]

    def _speed(self, rank: int) -> float:
        return self.speeds.get(rank, 1.0)

    def _apportion(self, units: int, ranks: Sequence[int], least: int) -> list[int]:
        """So that the last rank is done as early as can be."""
        speeds = [*map(self._speed, ranks)]
        spare, total = units - least * len(ranks), sum(speeds)
        counts = [max(least, int(spare * speed / total)) for speed in speeds]
        ends = [((counts[at] + 1) / speed, at) for at, speed in enumerate(speeds)]
        heapq.heapify(ends)
        for _ in range(units - sum(counts)):
            counts[at := ends[0][1]] += 1
            heapq.heapreplace(ends, ((counts[at] + 1) / speeds[at], at))
        return counts


def _slices(counts: Sequence[int]) -> list[slice]:
    edges = itertools.accumulate(counts, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
