"""What members tell each other at the start of a detour, and the route that follows from that."""

import struct
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from actorcomm.arrays.devices import INSTALL_CUPY
from actorcomm.errors import Unavailable, name_ranks

_ENTRY = struct.Struct("<Q?B8s")
NO_SEAT = bytes(8)


class Reach(IntEnum):
    """Whether a member can join the library."""

    NO = 0  # It has no GPU, or the transport has no library.
    YES = 1
    BROKEN = 2  # It has a GPU, but no NCCL.


class Entry(NamedTuple):
    stamp: int
    uses_gpu: bool  # in this exchange
    reach: int
    seat: bytes  # a digest

    def encode(self) -> bytes:
        return _ENTRY.pack(*self)

    @classmethod
    def decode(cls, note: bytes) -> "Entry":
        return cls(*_ENTRY.unpack(note))


class Way(Enum):
    HOST = "our own links, through pinned memory if need be"
    LIBRARY = "the library, among all"
    MIXED = "NCCL among some, if that is cheaper"


class Route(NamedTuple):
    way: Way
    places: tuple[int, ...] = ()  # of the members that can join the library
    notice: str = ""  # why GPU arrays leave NCCL


def choose_route(
    transport: str, ranks: Sequence[int], entries: Sequence[Entry]
) -> Route | Unavailable:
    places = tuple(place for place, entry in enumerate(entries) if entry.reach != Reach.NO)
    is_nccls = transport in ("auto", "nccl")
    if not is_nccls:
        return Route(Way.LIBRARY if places else Way.HOST, places)
    if not any(entry.uses_gpu for entry in entries):
        return Route(Way.HOST)
    without = [rank for place, rank in enumerate(ranks) if entries[place].reach == Reach.NO]
    notice = f"there is no GPU, or no CuPy, on {name_ranks(without)}"
    if len(places) < 2:
        return Route(Way.HOST, places, notice)
    if broken := [ranks[place] for place in places if entries[place].reach == Reach.BROKEN]:
        return Unavailable(
            f"GPU arrays need NCCL, which CuPy does not find on {name_ranks(broken)}. Run "
            f'{INSTALL_CUPY}. With transport="shm" or "tcp" they go through the host instead.'
        )
    seats = [entries[place].seat for place in places]
    if shared := next((seat for seat in seats if seat != NO_SEAT and seats.count(seat) > 1), None):
        who = name_ranks(ranks[place] for place in places if entries[place].seat == shared)
        notice = f"{who} share a GPU, which NCCL refuses; run one rank for each GPU"
        return Unavailable(notice) if transport == "nccl" else Route(Way.HOST, places, notice)
    return Route(Way.MIXED, places, notice) if without else Route(Way.LIBRARY, places)
