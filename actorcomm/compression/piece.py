"""A codec's view of one all-reduce: the piece that it works on, and the transfers it can ask for.

Its `_reduce` is a generator that runs on the compressor. It yields a transfer, and is answered
with what has arrived, on the piece's side of the bus.
"""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import Array, DType

Encoded = tuple[Array, ...]
Form = tuple[tuple[DType, tuple[int, ...]], ...]  # of an encoding's arrays


class Sum(NamedTuple):
    """Answered with the sum of all members' flat arrays."""

    values: Array
    is_last: bool = True


class Gather(NamedTuple):
    """Answered with each member's encoding, whatever its form. None stands for an overflow."""

    encoded: Encoded | None
    is_last: bool = True


class Deal(NamedTuple):
    """Gives each other member its part, which has its form. Answered with the parts from them."""

    parts: Sequence[Encoded]
    forms: Sequence[Form]
    is_last: bool = False


class Spread(NamedTuple):
    """Answered with each member's encoding, which has its form."""

    encoded: Encoded
    forms: Sequence[Form]
    is_last: bool = True


Transfer = Sum | Gather | Deal | Spread
Rounds = Generator[Transfer, Any, None]


class Seat(NamedTuple):
    """This member in one call. But for `place`, all members have the same."""

    place: int
    size: int
    divisor: int
    # What each byte of a tensor costs in a dense all-reduce, and in waiting for one more round.
    # They are known only to a codec that needs the links.
    dense_s: float = 0.0
    round_s: float = 0.0


@dataclass(slots=True, eq=False)
class Piece:
    """A tensor, or a stretch of a long one. Its arrays are flat, and of float32 or float64."""

    seat: Seat
    number: int  # within the call
    seed: int  # the same on all members, and another in each call
    shape: tuple[int, ...]
    owed: Array  # this member's values, with its residual
    total: Array
    keeps_residual: bool
    start: Array | None  # the warm start, on the host; a codec may replace it
    is_finite: bool = True  # whether `owed` was
    decode_s: float = 0.0

    @property
    def on_gpu(self) -> bool:
        return sides.on_gpu(self.owed)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.decode_s += time.perf_counter() - began

    def average(self, sums: Array) -> Array:
        if self.seat.divisor != 1:
            kernels.divide(sums, self.seat.divisor)
        return sums


def reduce_dense(piece: Piece) -> Rounds:
    sums = yield Sum(piece.owed)
    with piece.decoding():
        sides.copy(piece.total, piece.average(sums))
    piece.owed.fill(0)
