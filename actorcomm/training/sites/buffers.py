"""The buffers that sites have agreed on, such as BatchNorm's, which are kept on the host."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.layout import as_array

_LOWEST = np.iinfo(np.int64).min


class Offer(NamedTuple):
    """One site's part, or that of all together."""

    changes: Array  # of the floats, weighted, to be summed
    counters: Array  # the integers, of which the greatest is taken


class CommonBuffers:
    """Floats move by the mean of their changes, so that a constant keeps its bits, even at inf."""

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        self.values = {name: _on_host(each, name) for name, each in buffers.items()}
        self._counters = [name for name, each in self.values.items() if each.dtype.kind in "biu"]
        self._floats = [name for name, each in self.values.items() if each.dtype.kind not in "biu"]

    def no_offer(self) -> Offer:
        floats = sum(_wide(self.values[name]).size for name in self._floats)
        counters = sum(self.values[name].size for name in self._counters)
        return Offer(np.zeros(floats), np.full(counters, _LOWEST, np.int64))

    @np.errstate(invalid="ignore")
    def offer(self, own: Mapping[str, Any], weight: float) -> Offer:
        start = _joined((_wide(self.values[name]) for name in self._floats), np.float64)
        now = _joined((_wide(_on_host(own[name], name)) for name in self._floats), np.float64)
        counters = _joined((_on_host(own[name], name) for name in self._counters), np.int64)
        return Offer(np.where(now == start, 0, weight * (now - start)), counters)

    def commit(self, total: Offer, weight: float) -> None:
        wide = {name: _wide(self.values[name]) for name in self._floats}
        for name, change in _cut(total.changes, wide):
            start = self.values[name]
            new = (wide[name] + change / weight).view(_wide_type(start))
            self.values[name] = new.reshape(start.shape).astype(start.dtype)
        counters = {name: self.values[name] for name in self._counters}
        for name, greatest in _cut(total.counters, counters):
            self.values[name] = greatest.reshape(counters[name].shape).astype(counters[name].dtype)


def _on_host(buffer: Any, name: str) -> Array:
    return sides.convert(as_array(buffer, name), gpu=False).copy()


def _wide_type(array: Array) -> type[np.generic]:
    return np.complex128 if array.dtype.kind == "c" else np.float64


def _wide(array: Array) -> Array:
    """Flat, with two numbers for a complex one."""
    return array.astype(_wide_type(array)).reshape(-1).view(np.float64)


def _joined(arrays: Iterable[Array], dtype: type[np.generic]) -> Array:
    return np.concatenate([np.zeros(0, dtype), *(a.reshape(-1).astype(dtype) for a in arrays)])


def _cut(flat: Array, like: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    start = 0
    for name, each in like.items():
        yield name, flat[start : (start := start + each.size)]
