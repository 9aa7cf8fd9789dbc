"""Records into numbered frames, and back. A large payload goes in raw frames of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgpack
import msgspec
from msgspec.structs import astuple

from actorcomm.cluster import payloads, wire
from actorcomm.protocol.records import AnyRecord, Bulk, Carrier, Frame, Record

if TYPE_CHECKING:
    from actorcomm.arrays.dtypes import Array

# A frame goes once it has this much, and no record has more, so it stays below the wire's limit.
FRAME_BYTES = 256 << 10
# With all of a turn's calls in one frame, the two nodes would work by turns, and never at once.
FRAME_RECORDS = 32

_BYTES = (bytes,)
_encode = msgspec.msgpack.encode
_PAIR = msgpack.Packer().pack_array_header(2)  # how a `Frame` begins


class Framer:
    def __init__(self, send: Callable[[bytes | memoryview], None]) -> None:
        self._send, self._number = send, 0
        self._packer = msgpack.Packer(unicode_errors="replace")
        self._pack = self._packer.pack
        self._packed: list[bytes] = []
        self._nbytes = 0

    def add(self, record: Record) -> None:
        if isinstance(record, Carrier) and len(record.payload) > FRAME_BYTES:
            payload, record.payload = memoryview(record.payload), b""
            self.add(Bulk(len(payload)))
            self.flush()
            for start in range(0, len(payload), FRAME_BYTES):
                self._number += 1
                self._send(payload[start : start + FRAME_BYTES])
        try:
            packed = _encode(record)
        except UnicodeError:
            packed = self._pack((record.__struct_config__.tag, *astuple(record)))
        self._packed.append(packed)
        self._nbytes += len(packed)
        if self._nbytes >= FRAME_BYTES or len(self._packed) >= FRAME_RECORDS:
            self.flush()

    def flush(self) -> None:
        if self._packed:
            listed = self._packer.pack_array_header(len(self._packed))
            frame = b"".join((_PAIR, self._pack(self._number), listed, *self._packed))
            self._packed, self._nbytes = [], 0
            self._number += 1
            self._send(frame)


class Deframer:
    """Raises ValueError at a gap, and at anything that no `Framer` makes."""

    def __init__(self) -> None:
        self._number = -1
        self._bulk: Array | None = None
        self._missing = 0

    def read(self, frame: bytes) -> list[AnyRecord]:
        self._number += 1
        if self._missing:
            assert self._bulk is not None
            if len(frame) != min(self._missing, FRAME_BYTES):
                raise ValueError("a part of a large message is missing")
            start = len(self._bulk) - self._missing
            self._bulk.data[start : start + len(frame)] = frame
            self._missing -= len(frame)
            return []
        try:
            read = msgspec.convert(msgpack.unpackb(wire.whole(frame)), Frame, builtin_types=_BYTES)
        except Exception as error:  # Bad input raises many unrelated types.
            raise ValueError(f"a frame is malformed ({type(error).__name__})") from None
        if read.number != self._number:
            raise ValueError(f"frame {self._number} is missing")
        return read.records

    def expect(self, bulk: Bulk) -> None:
        if not 0 < bulk.nbytes <= payloads.MAX_PAYLOAD_BYTES:
            limit = payloads.MAX_PAYLOAD_BYTES >> 20
            raise ValueError(f"a message of {bulk.nbytes:,} bytes is past the limit of {limit} MiB")
        if self._bulk is not None:
            raise ValueError("a large message was never used")
        self._bulk, self._missing = payloads.new_buffer(bulk.nbytes), bulk.nbytes

    def payload_of(self, record: Carrier) -> "bytes | Array":
        if record.payload:
            return record.payload
        if self._bulk is None or self._missing:
            raise ValueError("a large message is missing")
        bulk, self._bulk = self._bulk, None
        return bulk
