"""Choosing a codec for each piece, from errors and speeds that all ranks have pooled."""

import math
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.noise import noise
from actorcomm.compression.codec import Builtin, require_share
from actorcomm.compression.encoder import DEFAULT_BLOCK, Encoder
from actorcomm.compression.halves import BF16
from actorcomm.compression.norms import energy
from actorcomm.compression.piece import Piece, Rounds, Sum, reduce_dense
from actorcomm.compression.quantize import MAX_BITS, Quantize
from actorcomm.compression.sparse import TopK
from actorcomm.errors import InvalidArgument, require_number

DEFAULT_RATIO = 10.0
FRACTIONS = (0.001, 0.003, 0.01, 0.03, 0.1)
SMALLEST = 1024  # values; a shorter piece goes whole
SAMPLED_BLOCKS = 64
TIMED_VALUES, TIMINGS = 1 << 18, 3
EXTRA_ROUNDS = 2  # the vote, and the second of a quantizer
INDEX_BYTES = 4


class Candidate(NamedTuple):
    codec: Encoder
    nbytes: float  # on the wire for each value, where a dense all-reduce has the type's width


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
        dense_s = piece.dtype.itemsize * seat.byte_s
        if piece.owed.size < SMALLEST or dense_s <= EXTRA_ROUNDS * seat.round_s:
            return (yield from reduce_dense(piece))
        candidates = self._candidates(piece)
        codecs = [codec for codec, _ in candidates]
        has_say = 0 < piece.energy < math.inf
        own = _squared_errors(codecs, piece) if has_say else [0] * len(codecs)
        speeds = [_seconds_per_value(codec, dtype, piece.on_gpu) for codec in codecs]
        ballot = np.array([has_say, *own, *speeds], np.float32)
        tally = yield Sum(sides.convert(ballot, gpu=piece.on_gpu), is_last=False)
        voters, *figures = sides.convert(tally, gpu=False).tolist()
        paying = [
            (math.sqrt(squares / max(1, voters)), codec)
            for (codec, nbytes), squares, seconds in zip(
                candidates, figures[: len(codecs)], figures[len(codecs) :], strict=True
            )
            if nbytes * seat.byte_s + seconds / seat.size + seat.round_s < dense_s
        ]
        if self.error is not None:
            paying = [each for each in paying if each[0] <= self.error][:1]
        if paying:
            yield from min(paying, key=lambda each: each[0])[1]._reduce(piece)
        else:
            yield from reduce_dense(piece)

    def _candidates(self, piece: Piece) -> list[Candidate]:
        """From the fewest bytes to the most. A selected value goes to every other member."""
        width = piece.owed.itemsize
        rounded = [
            Candidate(Quantize(bits=bits), bits / 8 + width / DEFAULT_BLOCK)
            for bits in range(1, MAX_BITS + 1)
        ]
        rounded.append(Candidate(BF16(), 2))
        per_selected = (INDEX_BYTES + width) * piece.seat.size / 2
        if self.ratio is not None:
            budget = piece.dtype.itemsize / self.ratio
            fitting = [each for each in rounded if each.nbytes <= budget]
            return [*fitting[-1:], Candidate(TopK(fraction=budget / per_selected), budget)]
        selected = [Candidate(TopK(fraction=each), each * per_selected) for each in FRACTIONS]
        return sorted([*rounded, *selected], key=lambda each: each.nbytes)


def _squared_errors(codecs: list[Encoder], piece: Piece) -> list[float]:
    """Relative, so that they do not move with the loss scale.

    A selection's is exact. A blockwise codec is tried on a sample, and rounds twice.
    """
    sample, errors = _sample(piece), []
    for codec in codecs:
        if codec.blockwise:
            codec._take(left := sample.copy(), 0)
            errors.append(energy(left) / (energy(sample) or 1) * (2 - 1 / piece.seat.size))
        else:
            errors.append(max(0, 1 - energy(codec.encode(piece.owed, 0)[1]) / piece.energy))
    return errors


def _sample(piece: Piece) -> Array:
    """Blocks of one magnitude, on the host. Each is drawn as often as its squares weigh."""
    owed = piece.owed
    whole = owed[: owed.size // DEFAULT_BLOCK * DEFAULT_BLOCK].reshape(-1, DEFAULT_BLOCK)
    tops = sides.convert(np.abs(whole).max(axis=1), gpu=False).astype(float)
    if not tops.any():
        return sides.convert(owed[-DEFAULT_BLOCK:], np.dtype(float), False)
    weights = np.cumsum(np.square(tops / tops.max()))
    chosen = np.searchsorted(
        weights, (np.arange(SAMPLED_BLOCKS) + 0.5) / SAMPLED_BLOCKS * weights[-1]
    )
    blocks = sides.convert(whole[sides.convert(chosen, gpu=piece.on_gpu)], gpu=False)
    return sides.convert(blocks / tops[chosen, None], owed.dtype).reshape(-1)


@lru_cache(256)
def _seconds_per_value(codec: Encoder, dtype: DType, gpu: bool) -> float:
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
    return best / values.size
