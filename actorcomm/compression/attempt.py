"""One compressed all-reduce in one view. Until its `commit` it writes only arrays of its own.

Its buckets and its commit run on the compressor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, DType, is_bfloat16, native, working_float
from actorcomm.arrays.noise import seed_of
from actorcomm.compression.bucket import Bucket
from actorcomm.compression.codec import Codec
from actorcomm.compression.keys import Memory, Slot
from actorcomm.compression.norms import energy, is_finite, owe
from actorcomm.compression.piece import Piece, Rounds, Seat, reduce_dense
from actorcomm.compression.shipments import Shipper
from actorcomm.telemetry.counts import CodecStats

PIECE_VALUES = 1 << 20
SUSPECT_SHARE = 1 / 8  # of the largest number of a type


class Tensor(NamedTuple):
    values: Array
    slot: Slot


class _Outcome(msgspec.Struct):
    """What one tensor has come to."""

    owed: Array
    total: Array
    pieces: list[Piece]
    keeps_residual: bool


class Attempt:
    """Reduces `scale * values + residual` of each tensor, in buckets of about `bucket_values`."""

    def __init__(
        self,
        codec: Codec,
        tensors: Sequence[Tensor],
        memories: Sequence[Memory],
        scale: float,
        seat: Seat,
        shipper: Shipper,
        bucket_values: int,
    ) -> None:
        self._codec, self._tensors, self._memories = codec, tensors, memories
        self._scale, self._seat, self._pool = scale, seat, shipper.pool
        self._norm = self._error = 0.0  # both squared
        self._totals_are_finite = self._residuals_are_finite = True
        self._work: list[tuple[Piece, Rounds]] = []
        self._outcomes = [*map(self._cut, tensors, memories)]
        groups: list[list[tuple[Piece, Rounds]]] = []
        room = 0
        for piece, rounds in self._work:
            if room <= 0:
                groups.append([])
                room = bucket_values
            groups[-1].append((piece, rounds))
            room -= piece.owed.size
        self.buckets = [Bucket(shipper, group) for group in groups]

    def commit(self) -> tuple[list[Array], CodecStats]:
        """Once all buckets are done. Returns the flat results, each of its tensor's type."""
        results, is_sound = [], self._totals_are_finite
        for (values, _), outcome in zip(self._tensors, self._outcomes, strict=True):
            results.append(result := sides.convert(outcome.total, native(values.dtype)))
            is_sound = is_sound and (result is outcome.total or is_finite(result))
        # After an overflow the caller throws the results away, and they must not haunt later ones.
        for (values, slot), memory, outcome in zip(
            self._tensors, self._memories, self._outcomes, strict=True
        ):
            if is_sound and slot.is_private and outcome.pieces:
                memory = memory._replace(start=outcome.pieces[0].start)
                if outcome.keeps_residual:
                    residual = outcome.owed if self._residuals_are_finite else None
                    memory = memory._replace(residual=residual)
            elif outcome.keeps_residual and memory.residual is not None:
                memory = memory._replace(residual=self._tamed(memory.residual, values.dtype))
            slot.memory = memory._replace(calls=memory.calls + 1)
        decode_s = sum(piece.decode_s for piece, _ in self._work)
        is_measured = is_sound and math.isfinite(self._norm + self._error)
        stats = CodecStats(
            1,
            sum(tensor.values.nbytes for tensor in self._tensors),
            sum(bucket.nbytes for bucket in self.buckets),
            sum(bucket.seconds for bucket in self.buckets) - decode_s,
            decode_s,
            *((self._norm, self._error) if is_measured else ()),
        )
        return results, stats

    def _tamed(self, residual: Array, dtype: DType) -> Array:
        """One that may itself have caused the overflow is halved, or it would do so for ever."""
        top = float(sides.convert(np.abs(residual).max(), gpu=False))
        limit = float(np.finfo(np.float32 if is_bfloat16(dtype) else dtype).max)
        is_suspect = top * self._seat.size / self._seat.divisor > SUSPECT_SHARE * limit
        return residual / 2 if is_suspect else residual

    def _cut(self, tensor: Tensor, memory: Memory) -> _Outcome:
        values, slot = tensor
        flat, codec = sides.convert(values).reshape(-1), self._codec
        form = flat.shape, working_float(flat.dtype)
        owed, total = (self._pool.empty_beside(flat, *form) for _ in range(2))
        outcome = _Outcome(owed, total, [], slot.is_private and codec._keeps_residual)
        residual = memory.residual if outcome.keeps_residual else None
        step = PIECE_VALUES if codec._takes_slices else max(1, flat.size)
        for at in range(0, flat.size, step):
            span, number = slice(at, at + step), len(self._work)
            piece = Piece(
                self._seat,
                number,
                seed_of(slot.name, memory.calls, number),
                values.shape if flat.size <= step else owed[span].shape,
                flat.dtype,
                owed[span],
                total[span],
                outcome.keeps_residual,
                memory.start,
            )
            rest = None if residual is None else residual[span]
            outcome.pieces.append(piece)
            self._work.append((piece, self._run(piece, flat[span], rest, memory.calls)))
        return outcome

    def _run(self, piece: Piece, values: Array, residual: Array | None, calls: int) -> Rounds:
        piece.energy = owe(piece.owed, values, self._scale, residual)
        piece.is_finite = is_finite(piece.owed, piece.energy)
        yield from reduce_dense(piece) if calls < self._codec.warmup else self._codec._reduce(piece)
        with piece.decoding():
            self._totals_are_finite &= is_finite(piece.total, piece.total_energy)
        error = energy(piece.owed) if piece.error is None else piece.error
        self._residuals_are_finite &= is_finite(piece.owed, error)
        self._norm, self._error = self._norm + piece.energy, self._error + error
