"""A rank's own sum of gradients during one step, and the sum over all ranks."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from actorcomm.arrays import sides, sums
from actorcomm.arrays.dtypes import Array, DType, working_float
from actorcomm.training.streams import WriteOrder

FIXED_ONE = 2.0**44
FIXED_RANGE = 2.0**18  # of a whole sum. int64 has room for twice that.
LARGE_BYTES = 4 << 20  # A parameter of this size gains nothing from company in its bucket.
_INT64 = np.dtype(np.int64)


class Bucket(NamedTuple):
    """Neighbours in the flat buffers, which are reduced together."""

    names: tuple[str, ...]
    stretch: slice


def in_buckets(sizes: Mapping[str, int], most_bytes: int) -> list[list[str]]:
    """In order. A parameter that is larger has one to itself."""
    buckets, room = list[list[str]](), -1
    for name, nbytes in sizes.items():
        if (room := room - nbytes) < 0:
            buckets.append([])
            room = most_bytes - nbytes
        buckets[-1].append(name)
    return buckets


class GradientSum:
    """Flat buffers beside the parameters, in their order. On the GPU, the caller's streams write.

    `own` is never reduced in place, since a step that loses a rank needs it again. If it
    `is_exact`, it holds integers, whose sum is the same in any order.
    """

    def __init__(
        self,
        params: Mapping[str, Array],
        empty_on_host: Callable[[int, DType], Array],
        is_exact: bool,
    ) -> None:
        self.params, self.is_exact = params, is_exact
        edges = [0, *itertools.accumulate(weights.size for weights in params.values())]
        self._stretches = dict(
            zip(params, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        )
        size, real = edges[-1], working_float(*(weights.dtype for weights in params.values()))
        self.on_gpu = any(map(sides.on_gpu, params.values()))
        self._writing = WriteOrder(self.on_gpu)
        summed = _INT64 if is_exact else real
        self.own = (
            sides.empty((size,), summed, True) if self.on_gpu else empty_on_host(size, summed)
        )
        self.total = sides.empty((size,), summed, self.on_gpu)
        self._reals = sides.empty((size,), real, self.on_gpu) if is_exact else self.total
        self.own_by_name, self._totals = self._named(self.own), self._named(self._reals)
        self.total_by_name = dict(self._totals)
        self.used: set[str] = set()
        self._spilled = sides.zeros((1,), _INT64, self.on_gpu)
        self._buckets: tuple[int, list[Bucket]] = 0, []
        self.seal(())  # The buffers may be in memory that this stream has not finished with.

    def buckets(self, most_bytes: int) -> list[Bucket]:
        if self._buckets[0] != most_bytes:
            sizes = {name: own.nbytes for name, own in self.own_by_name.items()}
            alone = {name: most_bytes + 1 for name, size in sizes.items() if size >= LARGE_BYTES}
            groups, at = in_buckets(sizes | alone, most_bytes), self._stretches
            cut = [Bucket(tuple(g), slice(at[g[0]].start, at[g[-1]].stop)) for g in groups]
            self._buckets = most_bytes, cut
        return self._buckets[1]

    def reset(self) -> None:
        self.used = set()
        self.total_by_name = dict(self._totals)
        if self.is_exact:
            with self._writing():
                self._spilled.fill(0)

    def add(self, name: str, values: Array, factor: float, share: float) -> None:
        """`share` is the part of the step's samples that these values come from."""
        own, is_first = self.own_by_name[name], name not in self.used
        self.used.add(name)
        with self._writing():
            if self.is_exact:
                limit = share * FIXED_RANGE * FIXED_ONE
                sums.add_fixed(own, values, factor * FIXED_ONE, is_first, limit, self._spilled)
            else:
                sums.add_scaled(own, values, factor, is_first)

    def recycle(self, name: str, spare: Array) -> None:
        """Have a large parameter's total go there. Its part of `total` then takes up no memory."""
        is_plain = not (self.on_gpu or self.is_exact) and sides.is_dense(spare, self.total.dtype)
        if is_plain and spare.nbytes >= LARGE_BYTES:
            self.total_by_name[name] = spare

    def total_of(self, bucket: Bucket) -> Array:
        if len(bucket.names) == 1 and not self.is_exact:
            return self.total_by_name[bucket.names[0]].reshape(-1)
        return self.total[bucket.stretch]

    def seal(self, names: Iterable[str]) -> None:
        """Make these fit to be reduced, even if nothing was added."""
        with self._writing():
            for name in names:
                if name not in self.used:
                    self.own_by_name[name].fill(0)

    def has_spilled(self) -> bool:
        """Whether a value was NaN or too large for an exact sum."""
        if not self.is_exact:
            return False
        with self._writing():
            return bool(sides.convert(self._spilled, gpu=False)[0])

    def settle(self) -> None:
        """Fill `total_by_name`, once all buckets have been reduced."""
        if self.is_exact:
            with self._writing():
                sums.from_fixed(self._reals, self.total, 1 / FIXED_ONE)

    def _named(self, flat: Array) -> dict[str, Array]:
        return {n: flat[at].reshape(self.params[n].shape) for n, at in self._stretches.items()}
