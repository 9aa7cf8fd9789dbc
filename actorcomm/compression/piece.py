"""A codec's view of one all-reduce: the piece that it works on, and the transfers it can ask for.

Its `_reduce` is a generator that runs on the compressor. It yields a transfer, and is answered
with what has arrived, on the piece's side of the bus.
"""

import contextlib
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import Array, DType

Encoded = tuple[Array, ...]
Form = tuple[tuple[DType, tuple[int, ...]], ...]  # of an encoding's arrays


class Sum(NamedTuple):
    """Answered with the sum, or the mean, of all members' flat arrays."""

    values: Array
    is_last: bool = True
    op: str = "sum"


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
    # These are known only to a codec that needs the links.
    byte_s: float = 0.0  # of a dense all-reduce, for each byte of the tensor
    round_s: float = 0.0  # of waiting for one more round, for each value that takes part


class Piece(msgspec.Struct, eq=False):
    """A tensor, or a stretch of a long one. Its arrays are flat, and of float32 or float64."""

    seat: Seat
    number: int  # within the call
    seed: int  # the same on all members, and another in each call
    shape: tuple[int, ...]
    dtype: DType  # of the tensor
    owed: Array  # this member's values, with its residual
    total: Array
    keeps_residual: bool
    start: Array | None  # the warm start, on the host; a codec may replace it
    energy: float = 0.0  # the sum of the squares of `owed`, as it was at first
    is_finite: bool = True  # whether it was
    # The same of `owed` and `total` in the end, if the codec has come by them.
    error: float | None = None
    total_energy: float | None = None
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
    """In the tensor's own type, so that it takes no more bytes than without a codec."""
    if (sent := sides.convert(piece.owed, piece.dtype)) is piece.owed:
        totals = piece.average((yield Sum(sent)))
        piece.owed.fill(0)
    else:
        totals = yield Sum(sent, op="sum" if piece.seat.divisor == 1 else "mean")
        piece.owed -= sides.convert(sent, piece.owed.dtype)
    with piece.decoding():
        sides.copy(piece.total, totals)
