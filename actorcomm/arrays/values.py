"""Nested dicts, lists and tuples of arrays and plain values, as bytes. Nothing is pickled.

A packed value is an *outline* in msgpack, and the *data* of its arrays. The outline holds the
data's length, how many arrays there are, whether any is on the GPU, and the value, in which a
container or an array is a list that begins with its tag. If any array is on the GPU, so is the
data. A reader that has a GPU puts each array on the side that it came from.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np

from actorcomm.arrays import foreign, sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array, DType, by_name, name_of, native
from actorcomm.arrays.layout import as_array
from actorcomm.errors import InvalidArgument

MAX_DEPTH = 100
MAX_AXES = 64
ALIGN_BYTES = 64
PLAIN = frozenset((type(None), bool, int, float, str, bytes))  # each is its own node
NO_DATA: Array = np.empty(0, np.uint8)
FIRST_FREE_TAG = 10
_LIST, _TUPLE, _DICT, _BIG_INT, _COMPLEX, _ARRAY, _SCALAR, _TENSOR, _GPU_ARRAY, _GPU_TENSOR = range(
    FIRST_FREE_TAG
)
_ON_GPU = {_ARRAY: _GPU_ARRAY, _TENSOR: _GPU_TENSOR}


class Packed(NamedTuple):
    outline: bytes
    data: Array  # dense. A lone array is not copied, where several are joined in a new buffer.


NOTHING = Packed(b"", NO_DATA)


def pack(value: object, what: str) -> Packed:
    if type(value) is np.ndarray and value.flags.carray and value.dtype.isnative:
        return Packed(_array_outline(value.dtype, value.shape, what), value)
    writer = Writer()
    outline = writer.outline(value, what)
    if len(writer.arrays) <= 1:
        return Packed(outline, sides.convert(writer.arrays[0][1]) if writer.arrays else NO_DATA)
    joined = sides.zeros((writer.nbytes,), BYTE, writer.on_gpu)
    for at, array in writer.arrays:
        if sides.on_gpu(array) != writer.on_gpu:  # As bytes, since a GPU lacks some types.
            array = sides.flat_bytes(sides.convert(array))
        sides.copy(sides.view(joined, at, array.shape, native(array.dtype)), array)
    return Packed(outline, joined)


def outline_of(value: object, what: str) -> bytes:
    """Raises as `pack` does, and copies nothing."""
    if type(value) is np.ndarray:
        return _array_outline(value.dtype, value.shape, what)
    return Writer().outline(value, what)


@lru_cache(4096)
def _array_outline(dtype: DType, shape: tuple[int, ...], what: str) -> bytes:
    return Writer().outline(np.broadcast_to(np.empty((), dtype), shape), what)


def pack_node(node: object) -> bytes:
    try:
        return msgspec.msgpack.encode(node)  # The same bytes, in a tenth of the time.
    except (OverflowError, TypeError, UnicodeError, msgspec.EncodeError):
        packed: bytes = msgpack.packb(node, default=big_int, unicode_errors="surrogatepass")
        return packed


def big_int(value: int) -> list[object]:
    """msgpack asks for this beyond 64 bits, which a random generator's state has."""
    return [_BIG_INT, hex(value)]


class Writer:
    """Makes the node of a value. A subclass adds kinds in `other`, from `FIRST_FREE_TAG` on."""

    remedy = "Use dicts, lists and tuples of arrays, tensors, numbers, strings, bytes and None."

    def __init__(self) -> None:
        self.arrays: list[tuple[int, Array]] = []
        self.nbytes, self.on_gpu = 0, False
        self._in_key = False  # An array there could not be hashed when it arrives.

    def outline(self, value: object, what: str) -> bytes:
        node = self.node(value, what, 0)
        top = [self.nbytes, len(self.arrays), self.on_gpu, node]
        try:
            return pack_node(top)
        except ValueError as error:
            raise InvalidArgument(f"{what}: {error}; send 4 GiB or more as an array") from None

    def node(self, value: object, path: str, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise InvalidArgument(
                f"{path[:60]}... is nested more than {MAX_DEPTH} deep, or in a cycle"
            )
        if type(value) in PLAIN:
            return value
        if isinstance(value, list | tuple):
            tag = _LIST if isinstance(value, list) else _TUPLE
            if depth < MAX_DEPTH and PLAIN.issuperset(map(type, value)):
                return [tag, *value]
            return [tag, *(self.node(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value))]
        if isinstance(value, dict):
            node: list[object] = [_DICT]
            for key, item in value.items():
                if depth < MAX_DEPTH and type(key) in PLAIN and type(item) in PLAIN:
                    node += key, item
                    continue
                self._in_key = True
                node.append(self.node(key, f"a key of {path}", depth + 1))
                self._in_key = False
                node.append(self.node(item, f"{path}[{key!r}]", depth + 1))
            return node
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            return self._array(value, _ARRAY if isinstance(value, np.ndarray) else _SCALAR, path)
        if isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, complex):
            return [_COMPLEX, value.real, value.imag]
        return self.other(value, path, depth)

    def other(self, value: object, path: str, depth: int) -> object:
        if not self._in_key and (array := foreign.view(value, path)) is not None:
            return self._array(array, _TENSOR if foreign.is_tensor(value) else _ARRAY, path)
        raise InvalidArgument(
            f"{path} is a {type(value).__name__}, which cannot be sent. {self.remedy}"
        )

    def _array(self, value: object, tag: int, path: str) -> list[object]:
        try:
            array = as_array(value, "it")
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None
        at = -(-self.nbytes // ALIGN_BYTES) * ALIGN_BYTES
        self.arrays.append((at, array))
        self.nbytes = at + array.nbytes
        if sides.on_gpu(array):
            self.on_gpu, tag = True, _ON_GPU[tag]
        return [tag, name_of(array.dtype), array.shape, at]


class Reader(NamedTuple):
    """What an outline says."""

    nbytes: int
    is_joined: bool  # The sender's data is a buffer of its own, and not the caller's array.
    array: tuple[DType, tuple[int, ...]] | None  # if the value is one array and nothing else
    read: Callable[[Array, int], Any]  # makes the value, of views into that buffer from there on
    on_gpu: bool = False

    @property
    def goes_to_gpu(self) -> bool:
        return self.on_gpu and this_rank.available() is not None


def reader(outline: bytes) -> Reader:
    nbytes, count, on_gpu, node = msgpack.unpackb(outline, unicode_errors="surrogatepass")
    if not isinstance(node, list) or node[0] < _ARRAY or node[0] == _SCALAR:
        return Reader(nbytes, count > 1, None, partial(_build, node), on_gpu)
    dtype, shape = by_name(node[1]), tuple(node[2])
    read = partial(_build_array, node[0], dtype, shape)
    return Reader(nbytes, False, (dtype, shape), read, on_gpu)


def _build_array(tag: int, dtype: DType, shape: tuple[int, ...], data: Array, start: int) -> Any:
    if tag < _GPU_ARRAY and type(data) is np.ndarray:
        array: Array = np.ndarray(shape, dtype, data, start)
    else:
        to_gpu = tag >= _GPU_ARRAY and this_rank.available() is not None
        block = sides.view(data, start, (math.prod(shape) * dtype.itemsize,), BYTE)
        array = sides.view(sides.convert(block, gpu=to_gpu), 0, shape, dtype)
    if tag in (_TENSOR, _GPU_TENSOR):
        return foreign.as_tensor(array)
    return array[()] if tag == _SCALAR else array


def _build(node: Any, data: Array, start: int) -> Any:
    return Builder(data, start).build(node, 0)


class Builder:
    """Makes the value of a node. One that no `Writer` wrote raises, and reads only the data."""

    def __init__(self, data: Array, start: int) -> None:
        self._data, self._start, self._used = data, start, 0

    def build(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            return node
        tag, *rest = node
        if tag in (_LIST, _TUPLE, _DICT):
            items = self.build_all(rest, depth)
            if tag == _DICT:
                return dict(zip(items[::2], items[1::2], strict=True))
            return items if tag == _LIST else tuple(items)
        if tag in range(_ARRAY, FIRST_FREE_TAG):
            return self._array(tag, by_name(rest[0]), tuple(rest[1]), rest[2])
        if tag == _BIG_INT:
            return int(rest[0], 16)
        return complex(*rest) if tag == _COMPLEX else self.other(tag, rest, depth)

    def build_all(self, nodes: list[Any], depth: int) -> list[Any]:
        """The parts of what is at that depth."""
        if nodes and depth >= MAX_DEPTH:
            raise InvalidArgument(f"it is nested more than {MAX_DEPTH} deep")
        return [self.build(node, depth + 1) if type(node) is list else node for node in nodes]

    def other(self, tag: object, rest: list[Any], depth: int) -> Any:
        """A subclass builds what its `Writer` has added."""
        raise ValueError("a value has an unknown tag")

    def _array(self, tag: int, dtype: DType, shape: tuple[int, ...], at: int) -> Any:
        # numpy takes a negative offset, and reads before the buffer.
        is_shape = len(shape) <= MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
        if not is_shape or at < self._used or at % ALIGN_BYTES:
            raise ValueError("an array is out of place")
        self._used = at + math.prod(shape) * dtype.itemsize
        if self._start + self._used > self._data.nbytes:
            raise ValueError("an array is larger than its data")
        return _build_array(tag, dtype, shape, self._data, self._start + at)
