"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration in each call.

Both factors are kept with a row for each of `rank`. Whatever makes the result runs in our own
kernels, since a BLAS gives other bits on another machine.
"""

from dataclasses import dataclass

import numpy as np

from actorcomm.arrays import loops, sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.launch import REAL_VARIANTS, Kernel
from actorcomm.compression.codec import Builtin
from actorcomm.compression.piece import Piece, Rounds, Sum, reduce_dense
from actorcomm.errors import require_count

_OUTER = Kernel("outer", REAL_VARIANTS)


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Builtin):
    """Sends two thin factors of each tensor, taken as a matrix of `shape[0]` rows.

    A vector goes whole, as does a matrix that is no larger than its factors.
    """

    _name, _always_shown = "powersgd", ("rank",)

    rank: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(rank=require_count("rank", self.rank, 1))

    @property
    def _needs_history(self) -> bool:
        return True

    def _reduce(self, piece: Piece) -> Rounds:
        rows = piece.shape[0] if piece.shape else 1
        columns, dtype = piece.owed.size // rows, piece.owed.dtype
        if self.rank * (rows + columns) >= rows * columns:
            return (yield from reduce_dense(piece))
        matrix, start = piece.owed.reshape(rows, columns), self._start(piece, columns)
        own_left = project(sides.convert(start, dtype, piece.on_gpu), matrix, on_rows=True)
        if not piece.is_finite:
            own_left.fill(np.nan)
        lefts = yield Sum(own_left.reshape(-1), is_last=False)

        left = sides.convert(orthonormal(lefts, self.rank, dtype), gpu=piece.on_gpu)
        own_right = project(left, matrix, on_rows=False)
        # Less this rank's own part, and not the sum. That would grow, and its loss would hurt.
        piece.error = outer(piece.owed, left, own_right, -1)
        rights = yield Sum(own_right.reshape(-1))

        with piece.decoding():
            right = piece.average(rights).reshape(self.rank, columns)
            piece.total_energy = outer(piece.total, left, right, 0)
        piece.start = orthonormal(rights, self.rank, dtype)

    def _start(self, piece: Piece, columns: int) -> Array:
        """A direction that has died out, as after a gradient of zeros, is drawn again."""
        start, shape = piece.start, (self.rank, columns)
        if start is None or start.shape != shape:
            start = np.zeros(shape)
        if (is_alive := start.any(axis=1, keepdims=True)).all():
            return start
        drawn = np.random.RandomState(piece.seed & 0xFFFFFFFF).standard_normal(shape)
        return np.where(is_alive, start, drawn / np.sqrt(columns))


def orthonormal(flat: Array, count: int, dtype: DType) -> Array:
    """As rows, on the host."""
    vectors = sides.convert(flat, gpu=False).astype(np.float64).reshape(count, -1)
    loops.orthonormalise(vectors, count)
    return vectors.astype(dtype, copy=False)


def project(basis: Array, matrix: Array, *, on_rows: bool) -> Array:
    """The dot products of each vector with the matrix's rows, or with its columns."""
    other = matrix.T if on_rows else matrix
    if sides.on_gpu(matrix):
        products: Array = basis @ other
    else:
        products = np.empty((len(basis), other.shape[1]), matrix.dtype)
        loops.project(products, basis, matrix, len(basis), on_rows)
    return products


def outer(out: Array, left: Array, right: Array, sign: int) -> float | None:
    """Returns the energy of `out`, where that costs no pass of its own."""
    (rank, rows), columns = left.shape, right.shape[1]
    left, right = sides.convert(left), sides.convert(right)
    if not sides.on_gpu(out):
        return loops.outer(out, left, right, rank, sign)
    _OUTER.launch(out.dtype.name, out.size, out, left, right, rank, rows, columns, sign)
    return None
