"""The compressor actor: it runs every codec call, and owns the residuals of error feedback."""

import itertools
from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actorcomm.actors import Actor, Worker
from actorcomm.arrays import kernels, sides
from actorcomm.arrays.dtypes import Array, working_float
from actorcomm.arrays.launch import working_on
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
    A tensor's residual and total are on its side of the bus, so only encodings cross.
    """

    def __init__(self, residuals: MutableMapping[Hashable, Array], worker: Worker) -> None:
        self._residuals, self._worker = residuals, worker

    async def handle(self, message: Encode | Decode) -> Any:
        if isinstance(message, Encode):
            return await self._worker.run(self._encode, message)
        return await self._worker.run(self._decode, message)

    @np.errstate(over="ignore", invalid="ignore")
    def _encode(self, message: Encode) -> tuple[Encoded, list[Array]]:
        with working_on(tensor.values for tensor in message.tensors):
            owed = [self._owed(tensor, message.scale) for tensor in message.tensors]
            return [message.codec.take(each) for each in owed], owed

    def _owed(self, tensor: Tensor, scale: float) -> Array:
        values, gpu = tensor.values, sides.on_gpu(tensor.values)
        owed = sides.empty((values.size,), working_float(values.dtype), gpu)
        if scale:
            sides.copy(owed.reshape(values.shape), values)
            owed *= scale
        else:
            owed.fill(0)  # What has no weight may well be NaN.
        if tensor.key in self._residuals:
            owed += sides.convert(self._residuals[tensor.key], gpu=gpu)
        return owed

    @np.errstate(over="ignore", invalid="ignore")
    def _decode(self, message: Decode) -> list[Array]:
        arrived = (part for each in message.contributions for parts in each for part in parts)
        with working_on(itertools.chain(message.residuals, arrived)):
            totals = [sides.zeros(r.shape, r.dtype, sides.on_gpu(r)) for r in message.residuals]
            for contribution in message.contributions:
                for total, encoded in zip(totals, contribution, strict=True):
                    here = (sides.convert(part, gpu=sides.on_gpu(total)) for part in encoded)
                    message.codec.add(total, tuple(here))
            for key, total, residual in zip(message.keys, totals, message.residuals, strict=True):
                kernels.divide(total, message.divisor)
                # After an overflow the result is thrown away, and must not haunt later ones.
                if key is not None and _is_finite(total):
                    self._residuals[key] = residual
        return totals


def _is_finite(array: Array) -> bool:
    verdict: Any = np.isfinite(array).all()
    return bool(sides.convert(verdict, gpu=False))
