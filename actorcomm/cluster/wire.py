"""Control messages as msgpack. Decoding builds only the listed types, and checks every field."""

from typing import Any

import msgpack
import msgspec
import zmq

from actorcomm.protocol.messages import Message

MAX_MESSAGE_BYTES = 1 << 20
MAX_QUEUED_MESSAGES = 100_000
HARMLESS_BYTES = 512

Context = zmq.Context[zmq.Socket[bytes]]


def encode(message: Message) -> bytes:
    data: bytes = msgpack.packb(msgspec.to_builtins(message), unicode_errors="replace")
    return data


def decode(data: bytes, expected: Any) -> Any:
    """Raises ValueError unless `data` is one of the `expected` messages."""
    try:
        return msgspec.convert(msgpack.unpackb(whole(data)), expected)
    except Exception as error:  # msgpack raises six unrelated types for bad input.
        raise ValueError(f"not a control message: {error}") from None


def whole(data: bytes | memoryview) -> bytes | memoryview:
    """Raises if it is cut short.

    msgpack makes room for each list at its declared length, so a thousand nested ones could take
    eight thousand times the size of the data. Skipping makes room for nothing.
    """
    if len(data) > HARMLESS_BYTES:
        unpacker = msgpack.Unpacker(read_size=len(data), max_buffer_size=len(data))
        unpacker.feed(data)
        unpacker.skip()
    return data


def open_socket(context: Context, kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger = 0  # Every last word is waited for, so none is left to flush.
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = socket.rcvhwm = MAX_QUEUED_MESSAGES
    return socket
