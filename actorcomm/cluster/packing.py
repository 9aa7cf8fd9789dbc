"""Users' messages as bytes: the values of `arrays.values`, references, and registered classes.

A payload is a value's node in msgpack. If the value has arrays, a header comes before the node,
and their data after it.
"""

import struct
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from actorcomm.actors import Ref
from actorcomm.arrays import sides, values
from actorcomm.arrays.dtypes import Array
from actorcomm.arrays.values import ALIGN_BYTES, NO_DATA, PLAIN
from actorcomm.cluster import registry, wire
from actorcomm.cluster.payloads import MAX_PAYLOAD_BYTES, clip
from actorcomm.errors import InvalidArgument

_REF, _CLASS = range(values.FIRST_FREE_TAG, values.FIRST_FREE_TAG + 2)
_HEADER = struct.Struct("<BI")  # the mark, and the node's length
_HAS_ARRAYS = 0xC1  # msgpack never uses this byte.

Describe = Callable[[Ref[Any]], list[Any]]
Revive = Callable[[list[Any]], Ref[Any]]


def encode(value: object, describe: Describe, what: str = "the message") -> bytes:
    """A copy, so the sender may change its arrays at once. Raises `InvalidArgument`."""
    try:
        if type(value) in PLAIN:
            node, arrays = values.pack_node(value), None
        else:
            writer = _Writer(describe)
            node, arrays = values.pack_node(writer.node(value, what, 0)), writer.arrays
    except InvalidArgument:
        raise
    except ValueError:  # msgpack's own limit
        raise _too_large(what, "4 GiB or more") from None
    start = _data_start(len(node)) if arrays else 0
    if (nbytes := start + writer.nbytes if arrays else len(node)) > MAX_PAYLOAD_BYTES:
        raise _too_large(what, f"{nbytes:,} bytes")
    if not arrays:
        return node
    pieces: list[Any] = [_HEADER.pack(_HAS_ARRAYS, len(node)), node]
    end = _HEADER.size + len(node)
    for at, array in arrays:
        pieces += bytes(start + at - end), sides.flat_bytes(sides.convert(array, gpu=False))
        end = start + at + array.nbytes
    return b"".join(pieces)


def decode(payload: bytes | Array, revive: Revive) -> Any:
    """Raises `InvalidArgument`. An array here comes from `new_buffer`, and is not copied."""
    try:
        if payload[0] != _HAS_ARRAYS:
            node = _unpack(payload if isinstance(payload, bytes) else payload.data)
            return _Builder(NO_DATA, 0, revive).build(node, 0) if type(node) is list else node
        if isinstance(payload, bytes):
            given, payload = payload, new_buffer(len(payload))
            payload.data[:] = given
        _, length = _HEADER.unpack_from(payload.data)
        node = _unpack(payload.data[_HEADER.size : _HEADER.size + length])
        return _Builder(payload, _data_start(length), revive).build(node, 0)
    except InvalidArgument as error:
        raise InvalidArgument(clip(str(error))) from None
    except msgpack.StackError:
        raise InvalidArgument(f"it is nested more than {values.MAX_DEPTH} deep") from None
    except Exception as error:  # Bad input raises many unrelated types.
        raise InvalidArgument(f"it is malformed ({type(error).__name__})") from None


def new_buffer(nbytes: int) -> Array:
    spare = np.empty(nbytes + ALIGN_BYTES, np.uint8)
    start = -spare.ctypes.data % ALIGN_BYTES
    return spare[start : start + nbytes]


def _too_large(what: str, size: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} takes {size}, and at most {MAX_PAYLOAD_BYTES >> 20} MiB go to another node; "
        "send it in parts"
    )


def _data_start(node_length: int) -> int:
    return -(-(_HEADER.size + node_length) // ALIGN_BYTES) * ALIGN_BYTES


def _unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(
        wire.whole(data),
        unicode_errors="surrogatepass",
        max_map_len=0,
        max_ext_len=0,
        ext_hook=_refuse,
        object_hook=_refuse,
    )


def _refuse(*parts: object) -> None:
    raise ValueError("no node has a map or an extension")


class _Writer(values.Writer):
    remedy = (
        "Use plain values, arrays, lists, tuples, dicts and references, or a dataclass that is "
        "registered with @actorcomm.message."
    )

    def __init__(self, describe: Describe) -> None:
        super().__init__()
        self._describe = describe

    def node(self, value: object, path: str, depth: int) -> object:
        if depth > values.MAX_DEPTH or (entry := registry.by_class.get(type(value))) is None:
            return super().node(value, path, depth)
        node: list[object] = [_CLASS, entry.name, entry.signature]
        for field in entry.fields:
            try:
                item = getattr(value, field)
            except AttributeError:
                raise InvalidArgument(f"{path}.{field} is not set; give it a default") from None
            is_plain = type(item) in PLAIN and depth < values.MAX_DEPTH
            node.append(item if is_plain else self.node(item, f"{path}.{field}", depth + 1))
        return node

    def other(self, value: object, path: str, depth: int) -> object:
        if isinstance(value, Ref):
            return [_REF, *self._describe(value)]
        return super().other(value, path, depth)


class _Builder(values.Builder):
    def __init__(self, data: Array, start: int, revive: Revive) -> None:
        super().__init__(data, start)
        self._revive = revive

    def other(self, tag: object, rest: list[Any], depth: int) -> Any:
        if tag == _REF:
            return self._revive(rest)
        if tag != _CLASS:
            return super().other(tag, rest, depth)
        name, signature, *nodes = rest
        if (entry := registry.by_name.get(name)) is None:
            raise InvalidArgument(
                f"the class {name!r} is not registered on the receiving side; import the module "
                "with its @actorcomm.message there too"
            )
        if signature != entry.signature:
            raise InvalidArgument(
                f"the class {name!r} has the fields ({signature}) on the sending side and "
                f"({entry.signature}) on the receiving side; run the same code on both"
            )
        # As in a copy, neither __init__ nor __post_init__ runs a second time.
        built: Any = entry.cls.__new__(entry.cls)  # type: ignore[call-overload]
        for field, item in zip(entry.fields, self.build_all(nodes, depth), strict=True):
            object.__setattr__(built, field, item)
        return built
