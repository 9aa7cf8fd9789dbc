"""One rank's arrays for one collective at one size, and the check of its result."""

from typing import Any

import numpy as np

from actorcomm.arrays.devices import load_cupy
from actorcomm.arrays.dtypes import Array
from actorcomm.cli.bench.collectives import Collective, Piece, Seat

PERIOD = 1021  # A prime, so that a chunk in the wrong place shows.
MAX_RANKS = 128  # With more, the sums would not be exact in float32.


class Work:
    """An input differs by rank, by position, and from one `refill` to the next."""

    def __init__(self, collective: Collective, seat: Seat, in_place: bool) -> None:
        self.name, self.seat, self.in_place = collective.name, seat, in_place
        self._pieces = collective.result(seat)
        self._pattern = np.resize(np.arange(PERIOD, dtype=np.float32), seat.elements)
        self._refills = 0
        given = seat.part(0) if collective.gives_part else seat.whole
        self._input = np.zeros(len(given), np.float32)
        self.x: Array = self._input
        taken = sum(len(piece.positions) for piece in self._pieces)
        self.out: Array = self.x if in_place else np.zeros(taken, np.float32)

    def refill(self) -> None:
        self._refills += 1
        np.add(self._pattern[: self.x.size], self._offset(self.seat.rank), out=self._input)

    def parts(self, array: Array) -> list[Array]:
        return np.split(array, self.seat.ranks)

    def is_right(self, result: Array | list[Array] | None) -> bool:
        if not self._pieces or result is None:
            return not self._pieces
        if not isinstance(result, list):
            if result.size != self.out.size:
                return False
            result = np.split(result.reshape(-1), len(self._pieces))
        return len(result) == len(self._pieces) and all(map(self._matches, result, self._pieces))

    def _matches(self, array: Array, piece: Piece) -> bool:
        givers, positions = piece
        expected = self._pattern[positions.start : positions.stop] * len(givers)
        expected += sum(map(self._offset, givers))
        return bool(np.array_equal(array, expected))

    def _offset(self, rank: int) -> int:
        return rank * PERIOD + self._refills % PERIOD


class GpuWork(Work):
    """Its arrays are on the current GPU. Inputs are made on the host, and results checked there."""

    def __init__(self, collective: Collective, seat: Seat, in_place: bool) -> None:
        super().__init__(collective, seat, in_place)
        self._cupy = load_cupy()
        self.x: Any = self._cupy.zeros(self.x.size, np.float32)
        self.out = self.x if in_place else self._cupy.zeros(self.out.size, np.float32)
        self._settle()

    def refill(self) -> None:
        super().refill()
        self.x.set(self._input)
        self._settle()

    def is_right(self, result: Any) -> bool:
        return isinstance(result, self._cupy.ndarray) and super().is_right(result.get())

    def _settle(self) -> None:
        """The libraries work on other streams, and none may be timed waiting for this one."""
        self._cupy.cuda.get_current_stream().synchronize()
