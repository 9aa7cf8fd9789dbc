"""A rank's trace events, in memory that its node holds too, so that they outlive the rank."""

import mmap
import os
import secrets
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from actorcomm.syscalls import memfd_create

CAPACITY = 1 << 16  # events, between two looks of the reader

# The serial comes last in memory and in writing, so a reader that finds it finds the rest.
_RECORD = struct.Struct("<ddIB99pQ")
_SERIAL = struct.Struct("<Q")
RECORD_BYTES = _RECORD.size


class Kind(IntEnum):
    STEP = 0
    COMPUTE = 1
    OPERATION = 2
    WAIT = 3  # for peers to arrive
    WIRE = 4
    ENCODE = 5
    RECOVERY = 6
    BLOCKED = 7  # the program, in an operation
    MESSAGE = 8  # a send or a recv, of which several may be open


class Event(NamedTuple):
    began: float
    ended: float
    thread: int
    kind: Kind
    name: str


class Ring:
    """One process adds events, and one takes them. When it is full, the oldest are overwritten."""

    def __init__(self, address: str | None = None) -> None:
        """Makes a new one, or opens another process's by its `address`."""
        name = f"actorcomm-trace-{secrets.token_hex(8)}"
        self._fd = _open(*address.split()) if address else memfd_create(name)
        try:
            os.ftruncate(self._fd, CAPACITY * RECORD_BYTES)
            self._memory = mmap.mmap(self._fd, CAPACITY * RECORD_BYTES)
        except BaseException:
            os.close(self._fd)
            raise
        self.address = address or f"/proc/{os.getpid()}/fd/{self._fd} {name}"
        self._added = self._taken = 0

    def __del__(self) -> None:
        if hasattr(self, "_memory"):
            os.close(self._fd)

    def add(self, kind: Kind, name: str, began: float, ended: float) -> None:
        text, thread = name.encode(errors="replace"), threading.current_thread().native_id or 0
        # No call until it is written, so neither a thread nor Ctrl-C can leave a gap.
        serial = self._added = self._added + 1
        at = serial % CAPACITY * RECORD_BYTES
        _RECORD.pack_into(self._memory, at, began, ended, thread, kind, text, serial)

    def take(self) -> tuple[bytes, int]:
        """The records that are new, and how many have been overwritten unread."""
        records, lost = bytearray(), 0
        for _ in range(CAPACITY):
            end = ((wanted := self._taken + 1) % CAPACITY + 1) * RECORD_BYTES
            if (serial := self._serial_before(end)) < wanted:
                break
            record = self._memory[end - RECORD_BYTES : end]
            if serial == wanted == self._serial_before(end):
                records += record
            else:
                lost += 1
            self._taken = wanted
        return bytes(records), lost

    def _serial_before(self, end: int) -> int:
        return int(_SERIAL.unpack_from(self._memory, end - _SERIAL.size)[0])


def _open(path: str, name: str) -> int:
    """Once the maker has closed a ring, its descriptor's number may be any other file's."""
    handle = os.open(path, os.O_PATH)
    try:
        if name not in os.readlink(own := f"/proc/self/fd/{handle}"):
            raise FileNotFoundError(path)
        return os.open(own, os.O_RDWR)
    finally:
        os.close(handle)


def read_events(records: bytes) -> Iterator[Event]:
    for began, ended, thread, kind, name, _ in _RECORD.iter_unpack(records):
        yield Event(began, ended, thread, Kind(kind), name.decode(errors="ignore"))
