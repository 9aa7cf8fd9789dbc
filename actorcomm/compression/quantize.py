"""Sending 1 to 8 bits for each value, and a scale for each block of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from actorcomm.arrays import loops, sides
from actorcomm.arrays.dtypes import BYTE, Array
from actorcomm.arrays.launch import REAL_VARIANTS, Kernel
from actorcomm.compression.codec import Builtin, require_flag
from actorcomm.compression.encoder import DEFAULT_BLOCK, Encoder
from actorcomm.compression.piece import Encoded
from actorcomm.errors import InvalidArgument, require_count

MAX_BITS = 8
MAX_BLOCK = 1 << 20
NEAREST = -1  # in place of a seed

_QUANTIZE, _DEQUANTIZE = Kernel("quantize", REAL_VARIANTS), Kernel("dequantize", REAL_VARIANTS)


class _Levels(Builtin, Encoder):
    blockwise = True
    bits: int
    block: int | Literal["layer"]
    stochastic: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block != "layer":
            index = getattr(self.block, "__index__", lambda: 0)()
            if not 0 < index <= MAX_BLOCK or index % 8:
                raise InvalidArgument(
                    f"block must be 'layer', or a multiple of 8 up to {MAX_BLOCK}; "
                    f"got {self.block!r}"
                )
            self._settle(block=int(index))

    def encode(self, values: Array, seed: int = 0) -> Encoded:
        size, block, gpu = values.size, self._block_in(values), sides.on_gpu(values)
        codes = sides.empty((-(-size * self.bits // 8),), BYTE, gpu)
        settings = block, self.bits, seed & 0xFFFFFFFF if self.stochastic else NEAREST
        if gpu:
            scales = self._scales_on_gpu(values, block)
            groups = -(-size // 8)
            _QUANTIZE.launch(values.dtype.name, groups, codes, scales, values, size, *settings)
        else:
            scales = np.empty(-(-size // block), values.dtype)
            loops.quantize(codes, scales, values, *settings)
        return codes, scales

    def decode(self, encoded: Encoded, out: Array) -> None:
        self._add(encoded, out, 0)

    def _add(self, encoded: Encoded, total: Array, sign: int) -> None:
        (codes, scales), size = encoded, total.size
        settings = self._block_in(total), self.bits, sign
        if sides.on_gpu(total):
            _DEQUANTIZE.launch(total.dtype.name, size, total, codes, scales, size, *settings)
        else:
            loops.dequantize(total, codes, scales, *settings)

    @property
    def _keeps_residual(self) -> bool:
        # With so few levels the error can match the largest value, and a residual would grow.
        return self.feedback and not (self.stochastic and self.bits <= 2)

    @property
    def _block(self) -> int:
        return DEFAULT_BLOCK if self.block == "layer" else self.block

    def _block_in(self, values: Array) -> int:
        return values.size // 8 * 8 + 8 if self.block == "layer" else self.block

    def _scales_on_gpu(self, values: Array, block: int) -> Array:
        magnitudes, whole = np.abs(values), values.size // block * block
        blocks = magnitudes[:whole].reshape(whole // block, block), magnitudes[whole:][None]
        if self.bits == 1 and not self.stochastic:
            means = [np.mean(each, axis=1, dtype=np.float64) for each in blocks if each.size]
            return np.concatenate([values[:0], *means]).astype(values.dtype)
        tops = np.concatenate([values[:0], *(each.max(axis=1) for each in blocks if each.size)])
        scales = np.maximum(tops / max(1, 2 ** (self.bits - 1) - 1), np.finfo(values.dtype).tiny)
        return np.where(tops == 0, tops, scales)


@dataclass(frozen=True, kw_only=True)
class Quantize(_Levels):
    """Rounds each value to one of 2^bits - 1 even levels, which span its block's largest.

    `stochastic` rounds up or down at random, without bias. One bit is as `OneBit`, or if it is
    stochastic a random sign times the block's largest magnitude.
    """

    _name, _always_shown = "quantize", ("bits",)

    bits: int = MAX_BITS
    block: int | Literal["layer"] = DEFAULT_BLOCK
    stochastic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("stochastic", self.stochastic)
        self._settle(bits=require_count("bits", self.bits, 1))
        if self.bits > MAX_BITS:
            raise InvalidArgument(f"bits must be at most {MAX_BITS}; got {self.bits}")


@dataclass(frozen=True, kw_only=True)
class OneBit(_Levels):
    """Sends each value's sign, and each block's mean magnitude. A block of zeros stays zero."""

    _name, bits, stochastic = "onebit", 1, False

    block: int | Literal["layer"] = DEFAULT_BLOCK
