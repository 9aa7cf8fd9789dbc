"""Sending 16-bit floats."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from actorcomm.arrays import loops, sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.launch import REAL_VARIANTS, Kernel
from actorcomm.compression.codec import Builtin
from actorcomm.compression.encoder import Encoder
from actorcomm.compression.piece import Encoded

_NARROW, _WIDEN = Kernel("narrow", REAL_VARIANTS), Kernel("widen", REAL_VARIANTS)


class _Half(Builtin, Encoder):
    blockwise = True
    _is_brain: ClassVar[int]

    def encode(self, values: Array, seed: int = 0) -> Encoded:
        halves = sides.empty(values.shape, np.dtype(np.uint16), sides.on_gpu(values))
        if sides.on_gpu(values):
            size = values.size
            _NARROW.launch(values.dtype.name, size, halves, values, size, self._is_brain)
        else:
            loops.narrow(halves, values, bool(self._is_brain))
        return (halves,)

    def decode(self, encoded: Encoded, out: Array) -> None:
        self._add(encoded, out, 0)

    def _add(self, encoded: Encoded, total: Array, sign: int) -> None:
        if sides.on_gpu(total):
            size = total.size
            _WIDEN.launch(total.dtype.name, size, total, *encoded, size, self._is_brain, sign)
        else:
            loops.widen(total, encoded[0], bool(self._is_brain), sign)


@dataclass(frozen=True, kw_only=True)
class FP16(_Half):
    """Sends float16. A magnitude beyond 65,504 is an overflow."""

    _name, _is_brain = "fp16", 0


@dataclass(frozen=True, kw_only=True)
class BF16(_Half):
    """Sends bfloat16, which has the range of float32 and 8 bits of precision."""

    _name, _is_brain = "bf16", 1
