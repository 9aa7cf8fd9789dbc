"""The compressor actor: it runs every codec call, and owns the residuals of error feedback."""

from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actorcomm.actors import Actor, Worker
from actorcomm.arrays.dtypes import Array, working_float
from actorcomm.compression.codec import Codec

Encoded = list[tuple[Array, ...]]  # one entry per tensor


@dataclass(frozen=True, eq=False)
class Feedback:
    """The key to one tensor's residual, which is kept for as long as this object is."""

    description: str


class Tensor(NamedTuple):
    values: Array
    key: Hashable | None  # Without one, what the codec leaves out is lost.


@dataclass(frozen=True, slots=True)
class Encode:
    """Answered with the encoding of `scale * values + residual`, and the residuals-to-be."""

    codec: Codec
    tensors: Sequence[Tensor]
    scale: float


@dataclass(frozen=True, slots=True)
class Decode:
    """Sent once the exchange has committed. Answered with the flat sums over `divisor`."""

    codec: Codec
    keys: Sequence[Hashable | None]
    residuals: Sequence[Array]
    contributions: Sequence[Encoded]  # in the order of the ranks, so all get the same bits
    divisor: int


class Compressor(Actor[Encode | Decode]):
    """A restart loses nothing: the committed residuals are the supervisor's.

    Only `Decode` changes them, and it sets rather than adds, so either message may come twice.
    """

    def __init__(self, residuals: MutableMapping[Hashable, Array], worker: Worker) -> None:
        self._residuals, self._worker = residuals, worker

    async def handle(self, message: Encode | Decode) -> Any:
        if isinstance(message, Encode):
            return await self._worker.run(self._encode, message)
        return await self._worker.run(self._decode, message)

    @np.errstate(over="ignore", invalid="ignore")
    def _encode(self, message: Encode) -> tuple[Encoded, list[Array]]:
        encoded, residuals = [], []
        for values, key in message.tensors:
            owed = np.array(values, working_float(values.dtype), order="C").reshape(-1)
            if message.scale:
                owed *= message.scale
            else:
                owed.fill(0)  # What has no weight may well be NaN.
            if key in self._residuals:
                owed += self._residuals[key]
            encoded.append(message.codec.take(owed))
            residuals.append(owed)
        return encoded, residuals

    @np.errstate(over="ignore", invalid="ignore")
    def _decode(self, message: Decode) -> list[Array]:
        totals = [np.zeros_like(residual) for residual in message.residuals]
        for contribution in message.contributions:
            for total, encoded in zip(totals, contribution, strict=True):
                message.codec.add(total, encoded)
        for key, total, residual in zip(message.keys, totals, message.residuals, strict=True):
            total /= message.divisor
            # After an overflow the result is thrown away, and must not haunt later ones.
            if key is not None and np.isfinite(total).all():
                self._residuals[key] = residual
        return totals
