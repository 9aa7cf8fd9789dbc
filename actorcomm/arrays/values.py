"""Nested dicts, lists and tuples of arrays and plain values, as bytes. Nothing is pickled.

A packed value is an 8-byte length, a msgpack outline of that length, and the arrays' bytes.
In the outline a container or an array is a list that begins with its tag.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from actorcomm.arrays.dtypes import BY_NAME, Array, DType, name_of
from actorcomm.arrays.layout import as_array, dense
from actorcomm.errors import InvalidArgument

MAX_DEPTH = 100
_LENGTH_BYTES = 8
_LIST, _TUPLE, _DICT, _ARRAY, _SCALAR, _BIG_INT, _COMPLEX = range(7)

Part = bytes | Array
Allocator = Callable[[tuple[int, ...], DType], Array]


def nbytes_of(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def pack(value: object, what: str) -> list[Part]:
    """The pieces to send, one after another. Dense arrays are not copied."""
    arrays: list[Array] = []
    outline = msgpack.packb(_outline(value, what, arrays, 0), unicode_errors="surrogatepass")
    return [len(outline).to_bytes(_LENGTH_BYTES, "little") + outline, *arrays]


def _outline(value: object, path: str, arrays: list[Array], depth: int) -> object:
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"{path[:60]}... is nested more than {MAX_DEPTH} deep, or in a cycle")
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        try:
            array = dense(as_array(value, "it"))
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None
        arrays.append(array)
        return [
            _ARRAY if isinstance(value, np.ndarray) else _SCALAR,
            name_of(array.dtype),
            array.shape,
        ]
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return [_BIG_INT, hex(value)]  # A random generator's state has these.
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, complex):
        return [_COMPLEX, value.real, value.imag]
    if isinstance(value, list | tuple):
        items = (_outline(item, f"{path}[{i}]", arrays, depth + 1) for i, item in enumerate(value))
        return [_LIST if isinstance(value, list) else _TUPLE, *items]
    if isinstance(value, dict):
        outline: list[object] = [_DICT]
        for key, item in value.items():
            outline.append(_outline(key, f"a key of {path}", arrays, depth + 1))
            outline.append(_outline(item, f"{path}[{key!r}]", arrays, depth + 1))
        return outline
    raise InvalidArgument(
        f"{path} is a {type(value).__name__}, which cannot be sent. Use dicts, lists and tuples "
        "of numpy arrays, numbers, strings, bytes and None."
    )


def unpack(data: memoryview, empty: Allocator = np.empty) -> Any:
    """Rebuild a value. Its arrays are private copies, allocated by `empty`."""
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    outline = msgpack.unpackb(data[_LENGTH_BYTES:end], unicode_errors="surrogatepass")
    return _Builder(np.frombuffer(data, np.uint8)[end:], empty).build(outline)


@dataclass
class _Builder:
    unread: Array
    empty: Allocator

    def build(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *rest = node
        if tag in (_ARRAY, _SCALAR):
            array = self.empty(tuple(rest[1]), BY_NAME[rest[0]])
            array.reshape(-1).view(np.uint8)[:] = self.unread[: array.nbytes]
            self.unread = self.unread[array.nbytes :]
            return array if tag == _ARRAY else array[()]
        if tag == _BIG_INT:
            return int(rest[0], 16)
        if tag == _COMPLEX:
            return complex(*rest)
        items = [self.build(item) for item in rest]
        if tag == _DICT:
            return dict(zip(items[::2], items[1::2], strict=True))
        return items if tag == _LIST else tuple(items)
