"""What a library that moves payloads for us has to do: NCCL, Gloo or MPI.

A library only moves bytes. Headers, the commit and the view change stay with our own transport, so
a library never sees calls that differ, and what it has written counts only after a closing barrier.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.errors import Unavailable

log = logging.getLogger("actorcomm")


class Halted(Exception):
    """The view has ended, and with it whatever was being waited for."""


class Meeting(Protocol):
    """How the members of a new clique find each other, over the control plane."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The job's ranks, by their places in the clique."""

    @property
    def place(self) -> int: ...

    @property
    def halted(self) -> threading.Event:
        """Set when the view ends. A wait that can be interrupted then raises `Halted`."""

    def post(self, key: str, value: bytes) -> None:
        """Tell all members, this one too. A value has at most 64 KiB."""

    def fetch(self, key: str) -> bytes:
        """Wait for what a member has posted. Raises `Halted`."""


class Clique(Protocol):
    """A library's communicator over two or more ranks, in one view.

    All members make the same calls in the same order. A process makes one call at a time, in all
    of its cliques together, and on one thread in each view. A call returns when its targets are
    complete. If a peer dies it may raise anything, or never return.

    Arrays are flat and dense, on the library's side of the bus, and may have more than 2^31
    elements. A source may be read-only, and is never written. Targets are apart from sources.
    """

    def all_reduce(self, target: Array, source: Array, op: str) -> None: ...

    def reduce(self, target: Array | None, source: Array, op: str, root: int) -> None:
        """Only the root has a target."""

    def reduce_scatter(self, target: Array, source: Array, op: str) -> None:
        """Into equal shares."""

    def broadcast(self, target: Array, source: Array | None, root: int) -> None:
        """Of bytes. Only the root has a source, and it fills its own target too."""

    def all_gather(self, target: Array, source: Array) -> None:
        """Of bytes, equally many from each member."""

    def all_to_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Of bytes. Any may be empty, as this member's own two always are."""

    def abort(self) -> None:
        """Let go of everything, whoever has died. It comes from another thread, between calls."""


class Library(Protocol):
    """Building one raises `Unavailable`, with the remedy, if it cannot run here."""

    @property
    def name(self) -> str: ...

    @property
    def on_gpu(self) -> bool: ...

    @property
    def seat(self) -> bytes:
        """Members with the same one, unless it is empty, cannot be in a clique together."""

    def reduces(self, dtype: DType, op: str) -> bool:
        """Whether its own sum, prod, min or max gives what our kernels give, apart from order.

        For the others it only moves the bytes, and our kernels combine them.
        """

    def open(self, meeting: Meeting) -> Clique:
        """All members call it at once. If one dies it may raise anything, or never return."""


class LibraryChoice:
    """What `transport=` asks for. A named library is loaded at once, and auto's when needed."""

    def __init__(self, transport: str, load: Callable[[str], Library | None]) -> None:
        self.transport, self._load = transport, load
        self._loaded: Library | Unavailable | None = (
            None if transport == "auto" else load(transport)
        )
        self._is_loaded = transport != "auto"
        # Whether arrays on the host go through it too.
        self.carries_all = self._loaded is not None and transport != "nccl"
        self._said: set[str] = set()

    def say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.warning("%s", notice)

    def get(self) -> Library | Unavailable | None:
        if not self._is_loaded:
            try:
                self._loaded = self._load(self.transport)
            except Unavailable as error:
                self._loaded = error
            self._is_loaded = True
        return self._loaded
