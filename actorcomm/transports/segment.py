"""The shared memory of one view: slots, cells, the area, and the members' shared buffers."""

import mmap
import weakref
from typing import NamedTuple

import msgpack

from actorcomm.arrays._native import FLAG_BYTES, Lane
from actorcomm.schedules.program import Place
from actorcomm.schedules.shared_memory import HEADER_BYTES, Seat
from actorcomm.transports.broker import BrokerClient
from actorcomm.transports.memory import MemoryFile, SharedBuffer

MAX_MAPPED_BUFFERS = 128
_LENGTH_BYTES = 2


class Header(NamedTuple):
    """What a member posts at the start of an exchange."""

    signature: str
    note: str
    # The length of a published payload, or the serial and offset of an input in a shared buffer.
    extent: int | tuple[int, int] | None = None

    def encode(self) -> bytes:
        body: bytes = msgpack.packb(self)
        return (_LENGTH_BYTES + len(body)).to_bytes(_LENGTH_BYTES, "little") + body

    @classmethod
    def decode(cls, slot: memoryview) -> "Header":
        end = int.from_bytes(slot[:_LENGTH_BYTES], "little")
        return cls(*msgpack.unpackb(slot[_LENGTH_BYTES:end], use_list=False))


class Segment:
    """Maps a view's memory. With one member there is nobody to share with, and no broker."""

    def __init__(self, seat: Seat, broker: BrokerClient | None) -> None:
        self._seat, self._broker = seat, broker if seat.size > 1 else None
        self._flags_bytes = seat.size * FLAG_BYTES
        self._slots_bytes = seat.size * seat.slot_bytes
        nbytes = self._flags_bytes + 2 * (self._slots_bytes + seat.cells_bytes)
        self._window = self._common("window").map_sparse(nbytes)
        self._area_file = self._common("area")
        self._offered: dict[int, weakref.ref[SharedBuffer]] = {}
        self._mapped: dict[str, mmap.mmap] = {}
        self.area: mmap.mmap | bytes = b""
        self.lane = Lane(self._window, seat.index, seat.size, self._slots_bytes, seat.cells_bytes)

    def reserve_area(self, nbytes: int) -> None:
        if nbytes > len(self.area):
            self.area = self._area_file.map_reserved(nbytes)

    def read_slots(self, place: Place, nbytes: int) -> memoryview:
        """Part of the slots that the running exchange uses."""
        start = self._flags_bytes + self.lane.finished % 2 * self._slots_bytes + place.at
        return memoryview(self._window)[start : start + nbytes]

    def headers(self) -> list[Header]:
        slots = (self._seat.slot(member) for member in range(self._seat.size))
        return [Header.decode(self.read_slots(slot, HEADER_BYTES)) for slot in slots]

    def offer(self, buffer: SharedBuffer) -> None:
        """Let peers map one of this member's buffers."""
        if buffer.serial in self._offered or self._broker is None:
            return
        for serial in [serial for serial, alive in self._offered.items() if alive() is None]:
            self._broker.drop(f"{self._seat.index}/{serial}")
            del self._offered[serial]
        self._broker.share(f"{self._seat.index}/{buffer.serial}", buffer.file)
        self._offered[buffer.serial] = weakref.ref(buffer)

    def peer_buffer(self, member: int, serial: int) -> mmap.mmap:
        assert self._broker is not None
        name = f"{member}/{serial}"
        mapping = self._mapped.pop(name, None) or self._broker.share(name).map_for_reading()
        self._mapped[name] = mapping
        if len(self._mapped) > MAX_MAPPED_BUFFERS:
            del self._mapped[next(iter(self._mapped))]
        return mapping

    def _common(self, name: str) -> MemoryFile:
        return MemoryFile() if self._broker is None else self._broker.share(name, MemoryFile())
