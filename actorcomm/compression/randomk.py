"""Sending values at places that all ranks draw alike, so that no index travels."""

from dataclasses import dataclass

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.noise import noise
from actorcomm.compression.codec import Sparsifier
from actorcomm.compression.norms import is_finite
from actorcomm.compression.piece import Piece, Rounds, Sum


@dataclass(frozen=True, kw_only=True)
class RandomK(Sparsifier):
    """Sends `k` random values of each tensor, or a `fraction` of them (0.01).

    Without error feedback they are scaled up, so that the result has no bias. With both, the
    residual would grow.
    """

    _name = "randomk"

    @property
    def _needs_history(self) -> bool:
        return True

    def _reduce(self, piece: Piece) -> Rounds:
        owed, count = piece.owed, self._count(piece.owed.size)
        places = sides.convert(draw_places(piece.seed, owed.size, count), gpu=piece.on_gpu)
        values = owed[places] * (1 if piece.keeps_residual else owed.size / count)
        owed[places] -= values
        if not piece.is_finite:
            values.fill(np.nan)
        sums = yield Sum(values)
        with piece.decoding():
            piece.total.fill(0 if is_finite(sums) else np.nan)
            piece.total[places] = piece.average(sums)


def draw_places(seed: int, size: int, count: int) -> Array:
    """One from each of `count` stretches. Those begin anywhere, so all places are as likely."""
    edges = np.arange(count + 1) * (size // count) + np.minimum(np.arange(count + 1), size % count)
    places: Array = (edges[:-1] + noise(seed, count) % np.diff(edges) + seed % size) % size
    return places
