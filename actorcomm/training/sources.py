"""Where a step's samples come from, and which they are."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.noise import seed_of
from actorcomm.errors import InvalidArgument


class Span(NamedTuple):
    """A step's samples, as positions within the epoch's order."""

    positions: range
    ends_epoch: bool


class Cursor(NamedTuple):
    """Where the next step begins."""

    step: int = 0
    epoch: int = 0
    position: int = 0

    def after(self, span: Span) -> "Cursor":
        if span.ends_epoch:
            return Cursor(self.step + 1, self.epoch + 1, 0)
        return Cursor(self.step + 1, self.epoch, span.positions.stop)


class MicroBatch(NamedTuple):
    epoch: int
    positions: range


@dataclass(frozen=True, slots=True)
class Sampling:
    global_batch: int
    shuffle: bool
    seed: int
    drop_last: bool

    def seed_for(self, purpose: str, micro: MicroBatch) -> int:
        """Of 32 bits, which every generator takes. It does not depend on who computes it."""
        return seed_of(purpose, self.seed, micro.epoch, micro.positions.start) & 0xFFFFFFFF


class Source(ABC):
    def __init__(self, sampling: Sampling, description: str) -> None:
        """Ranks on which the description differs get a Mismatch."""
        self.sampling, self.description = sampling, description

    @abstractmethod
    def span(self, cursor: Cursor) -> Span | None:
        """None if the epoch has no step left from there."""

    @abstractmethod
    def load(self, micro: MicroBatch) -> Any:
        """What the user's loop gets. It lies within the last span."""

    def expect(self, cursor: Cursor, own: Callable[[range], list[range]]) -> None:  # noqa: B027
        """A step begins. `own` gives this rank's micro-batches of any, if nothing changes."""

    def close(self) -> None:  # noqa: B027
        pass


class Indices(Source):
    """Gives the numbers of the samples."""

    def __init__(self, sampling: Sampling, n_samples: int) -> None:
        super().__init__(sampling, f"n_samples={n_samples}, drop_last={sampling.drop_last}")
        self._length = n_samples - (n_samples % sampling.global_batch if sampling.drop_last else 0)
        if not self._length:
            raise InvalidArgument(
                f"drop_last leaves no step: {n_samples} samples are fewer than global_batch"
            )
        self._order = functools.lru_cache(1)(functools.partial(_order, sampling, n_samples))

    def span(self, cursor: Cursor) -> Span | None:
        stop = min(cursor.position + self.sampling.global_batch, self._length)
        positions = range(cursor.position, stop)
        return Span(positions, stop == self._length) if positions else None

    def load(self, micro: MicroBatch) -> Any:
        return self.indices(micro)

    def indices(self, micro: MicroBatch) -> Array:
        return self._order(micro.epoch)[micro.positions.start : micro.positions.stop].copy()


def _order(sampling: Sampling, n_samples: int, epoch: int) -> Array:
    if sampling.shuffle:
        return np.random.default_rng([sampling.seed, epoch]).permutation(n_samples)
    return np.arange(n_samples)
