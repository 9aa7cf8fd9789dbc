"""All that ranks tell each other about a step besides its gradients, as one array to be summed.

Each piece has a row that only its rank fills, so no total depends on who computed what.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from actorcomm.arrays.dtypes import Array
from actorcomm.training.batches import Shares

_STALE, _SPILLED, _TIMED, _STEP_SECONDS, _SQUARES, _HEAD = range(6)
LOSS, WEIGHT, SECONDS, COLUMNS = range(4)


class Tally:
    def __init__(self, shares: Shares, params: Sequence[str], buffers: Sequence[str]) -> None:
        self._shares, self._params, self._buffers = shares, params, buffers
        starts = sorted(piece.start for pieces in shares.values() for piece in pieces)
        self._row_of = {start: row for row, start in enumerate(starts)}
        sizes = (_HEAD, len(params), len(buffers), len(starts) * COLUMNS)
        edges = [*itertools.accumulate(sizes, initial=0)]
        self.array: Array = np.zeros(edges[-1])
        parts = (self.array[start:stop] for start, stop in itertools.pairwise(edges))
        self._head, self._used, self._moved, rows = parts
        self._rows = rows.reshape(-1, COLUMNS)

    # What a rank gives.

    def enter_piece(self, piece: range, row: Sequence[float]) -> None:
        self._rows[self._row_of[piece.start]] = row

    def enter_names(self, used: Collection[str], moved: Collection[str]) -> None:
        self._used[:] = [name in used for name in self._params]
        self._moved[:] = [name in moved for name in self._buffers]

    def enter_flags(
        self, is_stale: bool, has_spilled: bool, last_step_s: float | None, squares: float = 0.0
    ) -> None:
        self._head[:] = is_stale, has_spilled, last_step_s is not None, last_step_s or 0.0, squares

    # What the sum says.

    @property
    def is_stale(self) -> bool:
        return bool(self._head[_STALE])

    @property
    def has_spilled(self) -> bool:
        return bool(self._head[_SPILLED])

    @property
    def last_step_s(self) -> float | None:
        """The mean over the ranks that took the step before this one."""
        timed = self._head[_TIMED]
        return float(self._head[_STEP_SECONDS] / timed) if timed else None

    @property
    def sum_of_squares(self) -> float:
        """Of a gradient of which each rank has a part."""
        return float(self._head[_SQUARES])

    @property
    def used(self) -> list[str]:
        """The parameters that got a gradient on any rank."""
        return [*itertools.compress(self._params, self._used.tolist())]

    @property
    def moved(self) -> list[str]:
        """The buffers that changed on any rank."""
        return [*itertools.compress(self._buffers, self._moved.tolist())]

    @property
    def weight(self) -> float:
        return math.fsum(self._rows[:, WEIGHT].tolist())

    @property
    def loss(self) -> float:
        weight = self.weight
        return float(sum(self._rows[:, LOSS].tolist()) / weight) if weight else math.nan

    def seconds_by_rank(self) -> dict[int, float]:
        seconds = self._rows[:, SECONDS].tolist()
        return {
            rank: sum(seconds[self._row_of[piece.start]] for piece in pieces)
            for rank, pieces in self._shares.items()
        }
