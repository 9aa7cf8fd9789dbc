"""What passes between a caller, the node that it starts, and that node's ranks.

It all goes through memfds that the children inherit. They have no name, so nobody else can write
to them, and none can be left behind.
"""

import enum
import io
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Member
from actorcomm.syscalls import memfd_create

# The first byte of what a rank leaves. It is written last, so that a torn file has neither.
RETURNED, RAISED = b"v", b"x"

_EXIT = struct.Struct("!IIiQ")  # rank, incarnation, code, and the size of what it left


class Charter(Struct, frozen=True):
    """The node's options. Those with the same names are `actorcomm run`'s."""

    ranks: int
    restarts: int
    min_ranks: int | None = None
    devices: tuple[str, ...] = ()
    join: tuple[Address, ...] = ()
    start_ranks: int | None = None
    join_timeout: float | None = None
    tls: bool = False
    restart_all: bool = False
    is_quiet: bool = False  # Another node shows the job's notices.


class Handoff(Struct, frozen=True):
    """The node's argument: its charter, its parent's pid, and descriptors."""

    charter: Charter
    parent: int
    task: int
    exits: int
    phase: int
    verdict: int
    gate: int | None


class Phase(enum.IntEnum):
    GATHERING = 0
    RUNNING = 1
    HEALING = 2  # It has passed state to sync, so it can take newcomers.


class Loss(Struct, frozen=True):
    member: Member
    cause: str
    is_fatal: bool
    is_survivable: bool = False  # The job is written to go on without a rank.


class Verdict(Struct, frozen=True):
    """How a node ended. `losses` are the whole job's, in the order in which they happened."""

    code: int
    last_words: tuple[str, ...]
    is_job_over: bool = False
    losses: tuple[Loss, ...] = ()
    incarnation: int = 0  # Lower ones ran before all ranks last started again.


class Crash(Struct, frozen=True):
    """A rank's uncaught exception."""

    summary: str
    traceback: str
    pickled: bytes | None
    is_aftermath: bool  # of another rank's loss


class Exit(NamedTuple):
    member: Member
    code: int
    left: bytes  # RETURNED and a pickle, or RAISED and a `Crash`, or else nothing of use


def new_file() -> io.BufferedRandom:
    return open(memfd_create("actorcomm-spawn"), "r+b")


def append_exit(exits: int, member: Member, code: int, left: int) -> None:
    size, copied = os.fstat(left).st_size, 0
    os.write(exits, _EXIT.pack(*member, code, size))
    while copied < size:
        copied += os.sendfile(exits, left, copied, size - copied)


def read_exits(exits: io.BufferedRandom) -> Iterator[Exit]:
    """A node that was killed may have written only a part of the last."""
    exits.seek(0)
    while len(header := exits.read(_EXIT.size)) == _EXIT.size:
        rank, incarnation, code, size = _EXIT.unpack(header)
        if len(left := exits.read(size)) == size:
            yield Exit(Member(rank, incarnation), code, left)
