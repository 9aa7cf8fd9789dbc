"""The shared memory of one group in one view: slots, cells, the area, and shared buffers."""

import mmap
import struct
import weakref

from actorcomm.arrays.loops import FLAG_BYTES, Lane
from actorcomm.schedules.shared_memory import LOCATION_BYTES, Seat
from actorcomm.transports.base import Headers, read_headers
from actorcomm.transports.broker_client import BrokerClient
from actorcomm.transports.memory import MemoryFile
from actorcomm.transports.shared_arrays import Location, SharedBuffer

MAX_MAPPED_BUFFERS = 128
NOWHERE = bytes(LOCATION_BYTES)
_LOCATION = struct.Struct("qq")  # one more than the buffer's serial, and the offset


class Segment:
    """Maps that memory. With one member there is nobody to share with, and no broker."""

    def __init__(self, seat: Seat, broker: BrokerClient | None, name: str) -> None:
        self._seat, self._broker, self._name = seat, broker if seat.size > 1 else None, name
        flags_bytes, slots_bytes = seat.size * FLAG_BYTES, seat.size * seat.slot_bytes
        nbytes = flags_bytes + 2 * (slots_bytes + seat.cells_bytes)
        self._window = self._common("window").map_sparse(nbytes)
        self._area_file = self._common("area")
        sets = (flags_bytes, flags_bytes + slots_bytes)
        self._slots = [range(start, start + slots_bytes, seat.slot_bytes) for start in sets]
        self._offered: dict[int, weakref.ref[SharedBuffer]] = {}
        self._mapped: dict[str, mmap.mmap] = {}
        self.area: mmap.mmap | bytes = b""
        self.lane = Lane(self._window, seat.index, seat.size, slots_bytes, seat.cells_bytes)

    def reserve_area(self, nbytes: int) -> None:
        if nbytes > len(self.area):
            self.area = self._area_file.map_reserved(nbytes)

    def headers(self) -> Headers:
        """Of the running exchange."""
        slots = self._slots[self.lane.finished % 2]
        return read_headers(self._window, [slot + LOCATION_BYTES for slot in slots])

    def offer(self, location: Location) -> bytes:
        """Let peers map one of this member's buffers. The result goes before its header."""
        assert self._broker is not None
        buffer, me = location.buffer, self._seat.index
        if buffer.serial not in self._offered:
            for serial in [serial for serial, alive in self._offered.items() if alive() is None]:
                self._broker.drop(f"{self._name}/{me}/{serial}")
                del self._offered[serial]
            self._broker.share(f"{self._name}/{me}/{buffer.serial}", buffer.file)
            self._offered[buffer.serial] = weakref.ref(buffer)
        return _LOCATION.pack(buffer.serial + 1, location.offset)

    def offers(self) -> dict[int, tuple[int, int]]:
        """The serial and offset of each member's input that can be read in place."""
        slots = self._slots[self.lane.finished % 2]
        posted = enumerate(_LOCATION.unpack_from(self._window, slot) for slot in slots)
        return {member: (mark - 1, offset) for member, (mark, offset) in posted if mark}

    def peer_buffer(self, member: int, serial: int) -> mmap.mmap:
        assert self._broker is not None
        name = f"{self._name}/{member}/{serial}"
        mapping = self._mapped.pop(name, None) or self._broker.share(name).map_for_reading()
        self._mapped[name] = mapping
        if len(self._mapped) > MAX_MAPPED_BUFFERS:
            del self._mapped[next(iter(self._mapped))]
        return mapping

    def release(self) -> None:
        """Only after an exchange has committed, which shows that all members have the files."""
        if self._broker is not None:
            offered = (f"{self._seat.index}/{serial}" for serial in self._offered)
            for name in ("window", "area", *offered):
                self._broker.drop(f"{self._name}/{name}")

    def _common(self, name: str) -> MemoryFile:
        if self._broker is None:
            return MemoryFile()
        return self._broker.share(f"{self._name}/{name}", MemoryFile())
