"""Which samples a step covers, and who computes them. Pure, and the same on all ranks."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array

Shares = Mapping[int, Sequence[range]]
"""For each rank, its micro-batches, as positions within the epoch's order."""


class Cursor(NamedTuple):
    """Where the next step begins."""

    step: int = 0
    epoch: int = 0
    position: int = 0


class End(NamedTuple):
    """Where a call of `steps` ends. A limit that was not given is infinite."""

    epoch: float
    step: float

    def is_reached(self, cursor: Cursor) -> bool:
        return cursor.epoch >= self.epoch or cursor.step >= self.step


@dataclass(frozen=True, slots=True)
class Sampling:
    n_samples: int
    global_batch: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def epoch_length(self) -> int:
        return self.n_samples - (self.n_samples % self.global_batch if self.drop_last else 0)

    def order(self, epoch: int) -> Array:
        if self.shuffle:
            return np.random.default_rng([self.seed, epoch]).permutation(self.n_samples)
        return np.arange(self.n_samples)

    def batch(self, cursor: Cursor) -> range:
        return range(cursor.position, min(cursor.position + self.global_batch, self.epoch_length))

    def after(self, cursor: Cursor) -> Cursor:
        end = self.batch(cursor).stop
        if end >= self.epoch_length:
            return Cursor(cursor.step + 1, cursor.epoch + 1, 0)
        return Cursor(cursor.step + 1, cursor.epoch, end)


def _even_slices(length: int, count: int) -> list[slice]:
    base, extra = divmod(length, count)
    edges = [part * base + min(part, extra) for part in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _cut(batch: range, micro_batch: int | None, ranks: int) -> list[range]:
    if micro_batch is None:
        return [batch[part] for part in _even_slices(len(batch), ranks) if batch[part]]
    return [batch[start : start + micro_batch] for start in range(0, len(batch), micro_batch)]


def deal(batch: range, micro_batch: int | None, ranks: Sequence[int]) -> Shares:
    """Share out a step. Without a `micro_batch`, each rank gets one piece."""
    pieces = _cut(batch, micro_batch, len(ranks))
    parts = _even_slices(len(pieces), len(ranks))
    return {rank: pieces[part] for rank, part in zip(ranks, parts, strict=True)}


def redeal(shares: Shares, micro_batch: int | None, survivors: Sequence[int]) -> Shares:
    """Add the lost ranks' pieces to the ends of the survivors' shares, least loaded first."""
    dealt = {rank: list(shares[rank]) for rank in survivors}
    orphans = [piece for rank, pieces in shares.items() if rank not in dealt for piece in pieces]
    for orphan in orphans:
        for piece in _cut(orphan, micro_batch, len(survivors)):
            min(dealt.values(), key=lambda pieces: sum(map(len, pieces))).append(piece)
    return dealt
