"""Top-k: send only the largest magnitudes."""

from dataclasses import dataclass

import numpy as np

from actorcomm.arrays import kernels
from actorcomm.arrays.dtypes import Array
from actorcomm.compression.codec import Codec
from actorcomm.errors import InvalidArgument, require_count, require_number

DEFAULT_FRACTION = 0.01


@dataclass(frozen=True, slots=True, kw_only=True)
class TopK(Codec):
    """Keeps `k` values of each tensor, or a `fraction` of them (0.01), and always at least one."""

    fraction: float | None = None
    k: int | None = None

    def __post_init__(self) -> None:
        if self.k is not None and self.fraction is not None:
            raise InvalidArgument("top-k takes fraction or k, not both")
        if self.k is not None:
            require_count("k", self.k, 1)
        if (
            self.fraction is not None
            and require_number("fraction", self.fraction, 0, above=True) > 1
        ):
            raise InvalidArgument(f"fraction must be at most 1; got {self.fraction!r}")

    def __str__(self) -> str:
        if self.k is not None:
            return f"topk:k={self.k}"
        return f"topk:fraction={float(self.fraction or DEFAULT_FRACTION)}"

    def take(self, values: Array) -> tuple[Array, ...]:
        count = int(self.k or max(1, round((self.fraction or DEFAULT_FRACTION) * values.size)))
        if count >= values.size:
            indices = np.arange(values.size, like=values)
        else:
            # Without the sign, a float's bits sort as its magnitude does, and a NaN's come last.
            # So it is sent, and an overflow is seen on all ranks.
            bits = values.view(f"i{values.itemsize}")
            magnitudes = bits & np.iinfo(bits.dtype).max
            indices = np.sort(np.argpartition(magnitudes, -count)[-count:])
        kept = values[indices]
        values[indices] = 0
        return indices.astype(np.uint32 if values.size <= 1 << 32 else np.uint64), kept

    def add(self, total: Array, encoded: tuple[Array, ...]) -> None:
        kernels.add_at(total, *encoded)
