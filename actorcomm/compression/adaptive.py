"""Choosing a codec for each piece, from errors and speeds that all ranks have pooled."""

import math
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.compression.codec import Builtin, require_share
from actorcomm.compression.encoder import DEFAULT_BLOCK, Encoder
from actorcomm.compression.halves import BF16
from actorcomm.compression.noise import noise
from actorcomm.compression.norms import energy
from actorcomm.compression.piece import Piece, Rounds, Seat, Sum, reduce_dense
from actorcomm.compression.quantize import MAX_BITS, Quantize
from actorcomm.compression.sparse import TopK
from actorcomm.errors import InvalidArgument, require_number

DEFAULT_RATIO = 10.0
FRACTIONS = (0.001, 0.003, 0.01, 0.03, 0.1)
SMALLEST = 1024  # values; a shorter piece goes whole
SAMPLED_BLOCKS = 128
TIMED_VALUES, TIMINGS = 1 << 18, 3
EXTRA_ROUNDS = 2  # the vote, and the second of a quantizer
INDEX_BYTES = 4


class Candidate(NamedTuple):
    codec: Encoder
    share: float  # of the bytes that a dense all-reduce sends


@dataclass(frozen=True, kw_only=True)
class Adaptive(Builtin):
    """Picks the most exact codec that sends `ratio` times less (10), or else the smallest whose
    relative error is within `error`. It sends everything where that is faster."""

    _name = "adaptive"

    ratio: float | None = None
    error: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio is not None and self.error is not None:
            raise InvalidArgument("adaptive takes ratio or error, not both")
        if self.error is not None:
            self._settle(error=require_share("error", self.error))
        else:
            ratio = DEFAULT_RATIO if self.ratio is None else self.ratio
            self._settle(ratio=require_number("ratio", ratio, 1))
            if math.isinf(ratio):
                raise InvalidArgument("ratio must be finite; got inf")

    @property
    def _takes_slices(self) -> bool:
        return True

    @property
    def _needs_links(self) -> bool:
        return True

    def _reduce(self, piece: Piece) -> Rounds:
        seat, dtype = piece.seat, piece.owed.dtype
        if piece.owed.size < SMALLEST or seat.dense_s <= EXTRA_ROUNDS * seat.round_s:
            return (yield from reduce_dense(piece))
        candidates = self._candidates(seat.size, dtype)
        sample = _sample(piece)
        has_say = piece.is_finite and 0 < energy(sample) < math.inf
        ballot = np.array(
            [
                has_say,
                *(has_say and _squared_error(codec, sample, seat.size) for codec, _ in candidates),
                *(_seconds_per_byte(codec, dtype, piece.on_gpu) for codec, _ in candidates),
            ],
            np.float32,
        )
        tally = yield Sum(sides.convert(ballot, gpu=piece.on_gpu), is_last=False)
        voters, *figures = sides.convert(tally, gpu=False).tolist()
        errors = [math.sqrt(each / max(1, voters)) for each in figures[: len(candidates)]]
        seconds = [each / seat.size for each in figures[len(candidates) :]]
        chosen = self._choose(candidates, errors, seconds, seat)
        yield from reduce_dense(piece) if chosen is None else chosen._reduce(piece)

    def _candidates(self, members: int, dtype: DType) -> list[Candidate]:
        """From the fewest bytes to the most. A gathered value goes to every other member."""
        width = dtype.itemsize
        rounded = [
            Candidate(Quantize(bits=bits), bits / 8 / width + 1 / DEFAULT_BLOCK)
            for bits in range(1, MAX_BITS + 1)
        ]
        rounded.append(Candidate(BF16(), 2 / width))
        per_fraction = (INDEX_BYTES + width) / width * members / 2
        if self.ratio is not None:
            fitting = [each for each in rounded if each.share <= 1 / self.ratio]
            sparse = TopK(fraction=1 / self.ratio / per_fraction)
            return [*fitting[-1:], Candidate(sparse, 1 / self.ratio)]
        selected = [Candidate(TopK(fraction=each), each * per_fraction) for each in FRACTIONS]
        return sorted([*rounded, *selected], key=lambda each: each.share)

    def _choose(
        self, candidates: list[Candidate], errors: list[float], seconds: list[float], seat: Seat
    ) -> Encoder | None:
        paying = [
            (error, codec)
            for (codec, share), error, own_s in zip(candidates, errors, seconds, strict=True)
            if share * seat.dense_s + own_s + seat.round_s < seat.dense_s
        ]
        if self.error is not None:
            return next((codec for error, codec in paying if error <= self.error), None)
        return min(paying, key=lambda each: each[0])[1] if paying else None


def _sample(piece: Piece) -> Array:
    """Whole blocks from all over it, on the host."""
    blocks = piece.owed.size // DEFAULT_BLOCK
    if blocks <= SAMPLED_BLOCKS:
        return sides.convert(piece.owed, gpu=False)
    chosen = (np.arange(SAMPLED_BLOCKS) * blocks // SAMPLED_BLOCKS + piece.seed % blocks) % blocks
    rows = piece.owed[: blocks * DEFAULT_BLOCK].reshape(blocks, DEFAULT_BLOCK)
    return sides.convert(rows[sides.convert(chosen, gpu=piece.on_gpu)], gpu=False).reshape(-1)


def _squared_error(codec: Encoder, sample: Array, members: int) -> float:
    """Relative, so that it does not move with the loss scale. A blockwise codec rounds twice."""
    codec._take(left := sample.copy(), 0)
    return energy(left) / energy(sample) * (2 - 1 / members if codec.blockwise else 1)


@lru_cache(256)
def _seconds_per_byte(codec: Encoder, dtype: DType, gpu: bool) -> float:
    """Of the passes that a call makes over a piece, on this machine."""
    values = sides.convert(noise(0, TIMED_VALUES), dtype, gpu)
    best = math.inf
    for _ in range(TIMINGS):
        began = time.perf_counter()
        encoded = codec._take(owed := values.copy(), 0)
        codec._add(encoded, owed, 1)
        codec.decode(encoded, owed)
        energy(owed)  # On a GPU this waits for the rest.
        best = min(best, time.perf_counter() - began)
    return best / values.nbytes
