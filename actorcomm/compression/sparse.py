"""Sending only the largest magnitudes, each with its index.

Without their sign, a float's bits sort as its magnitude does, so magnitudes are integers here.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from actorcomm.arrays import kernels, loops, sides
from actorcomm.arrays.dtypes import Array, DType
from actorcomm.arrays.noise import noise
from actorcomm.compression.codec import Builtin, Sparsifier
from actorcomm.compression.encoder import Encoder
from actorcomm.compression.piece import Encoded
from actorcomm.errors import InvalidArgument, require_number

SAMPLES = 8192
SAMPLED_FROM = 4 * SAMPLES  # A shorter tensor is partitioned whole.
MARGIN = 3.0  # in standard deviations of how many samples lie above the true cut


class _Selecting(Encoder):
    def decode(self, encoded: Encoded, out: Array) -> None:
        out.fill(0)
        self._add(encoded, out, 1)

    def _add(self, encoded: Encoded, total: Array, sign: int) -> None:
        indices, values = encoded
        kernels.add_at(total, indices, values if sign > 0 else -values)

    def _take(self, values: Array, seed: int) -> Encoded:
        encoded = self.encode(values, seed)
        values[encoded[0]] = 0
        return encoded


@dataclass(frozen=True, kw_only=True)
class TopK(Sparsifier, _Selecting):
    """Sends the `k` largest magnitudes of each tensor, or a `fraction` of them (0.01)."""

    _name = "topk"

    def encode(self, values: Array, seed: int = 0) -> Encoded:
        count = self._count(values.size)
        if count == values.size:
            return _pick(values, np.arange(count, like=values))
        candidates = None if sides.on_gpu(values) else _candidates(values, count)
        if candidates is None:
            return _pick(values, _largest(values, count))
        return _pick(values, candidates[_largest(values[candidates], count)])


@dataclass(frozen=True, kw_only=True)
class Threshold(Builtin, _Selecting):
    """Sends the values whose magnitude is at least `value`."""

    _name, _always_shown = "threshold", ("value",)

    value: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(value=require_number("value", self.value, 0, above=True))
        if math.isinf(self.value):
            raise InvalidArgument("value must be finite; got inf")

    def encode(self, values: Array, seed: int = 0) -> Encoded:
        capped = min(self.value, float(np.finfo(values.dtype).max))
        low = max(1, int(_magnitudes(np.array([capped], values.dtype))[0]))
        if sides.on_gpu(values):
            return _pick(values, np.flatnonzero(_magnitudes(values) >= low))
        return _pick(values, _between(values, low, _all_bits(values.dtype), values.size))


def _pick(values: Array, indices: Array) -> Encoded:
    return indices.astype(np.uint32 if values.size <= 1 << 32 else np.uint64), values[indices]


def _all_bits(dtype: DType) -> int:
    return (1 << 8 * dtype.itemsize - 1) - 1


def _magnitudes(values: Array) -> Array:
    magnitudes: Array = values.view(f"i{values.itemsize}") & _all_bits(values.dtype)
    return magnitudes


def _largest(values: Array, count: int) -> Array:
    return np.sort(np.argpartition(_magnitudes(values), -count)[-count:])


def _between(values: Array, low: int, high: int, most: int) -> Array:
    places = np.empty(most, np.int64)  # Only the pages that get filled cost anything.
    return places[: loops.between(places, values, low, high)]


def _candidates(values: Array, count: int) -> Array | None:
    """A few more places than `count`, among which are the largest. None if that saves nothing.

    A sample says where to cut. If it has misled, the cut is lowered.
    """
    expected = count / values.size * SAMPLES
    above = math.ceil(expected + MARGIN * math.sqrt(expected) + MARGIN)
    if values.size < SAMPLED_FROM or above > SAMPLES // 2:
        return None
    sample = np.sort(_magnitudes(values[_sampled(values.size)]))
    for cut in map(int, (sample[-above], sample[-2 * above])):
        if cut == _all_bits(values.dtype):
            break
        larger = _between(values, cut + 1, _all_bits(values.dtype), values.size)
        if larger.size >= count:
            return larger
        ties = _between(values, cut, cut, count - larger.size)
        if larger.size + ties.size == count:
            return np.concatenate([larger, ties])
    return None


@lru_cache(256)
def _sampled(size: int) -> Array:
    """Not at a stride, which could be a matrix's."""
    return np.sort((noise(size, SAMPLES) * (size / 2**32)).astype(np.int64))
