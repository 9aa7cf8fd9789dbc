"""MPI as a `Library`, through mpi4py. A job's ranks are those of `COMM_WORLD`."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.errors import Unavailable, install_command
from actorcomm.transports.library import Halted, Meeting

MAX_COUNT = 1 << 30  # Before version 4, MPI counts in a C int.

_OPS = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX"}
# MPI leaves overflow and NaN to each implementation, so this is only what all of them agree on.
_ORDERED = ("int32", "int64")
_SUMMED = (*_ORDERED, "uint32", "uint64", "float32", "float64")

# Collectives cannot be cancelled, so MPI may use these requests' arrays at any later time.
_unfinished: list[object] = []
_openings = itertools.count()


def load_mpi() -> Any:
    """This also starts MPI, which waits for all ranks."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if isinstance(error, ImportError) and error.name == "mpi4py":
            remedy = f"it is not installed. Run {install_command('mpi')}."
        else:
            remedy = (
                f"it finds no MPI library that it can use ({str(error).splitlines()[0]}). "
                "Load your cluster's MPI, or run `pip install mpich`."
            )
        raise Unavailable(f'transport="mpi" needs mpi4py, and {remedy}') from None
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise Unavailable("MPI is not running; call connect() between its Init and its Finalize")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise Unavailable(
            'transport="mpi" needs MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level at '
            '"multiple", and use an MPI library that was built with threads.'
        )
    return MPI


class Mpi:
    """`world` is a duplicate of `COMM_WORLD` that nothing else sends on."""

    name, on_gpu, seat = "mpi", False, b""

    def __init__(self, world: Any) -> None:
        self._mpi, self._world = load_mpi(), world

    def reduces(self, dtype: DType, op: str) -> bool:
        return dtype.name in (_SUMMED if op in ("sum", "prod") else _ORDERED)

    def open(self, meeting: Meeting) -> "_Clique":
        tag = self._call_roll(meeting) if meeting.place == 0 else self._answer_roll(meeting)
        everyone = self._world.Get_group()
        members = everyone.Incl(list(meeting.ranks))
        communicator = self._world.Create_group(members, tag)
        members.Free()
        everyone.Free()
        return _Clique(self._mpi, communicator, meeting)

    def _call_roll(self, meeting: Meeting) -> int:
        """`Create_group` cannot be interrupted, so either all members enter it or none does."""
        tags = self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB)
        tag, others, all_came = next(_openings) % tags, meeting.ranks[1:], False
        try:
            meeting.post("tag", str(tag).encode())
            for rank in others:
                while not self._world.Iprobe(rank, tag):
                    _pause(meeting)
                self._world.Recv(bytearray(), rank, tag)
            all_came = True
        finally:
            for rank in others:
                self._world.Send(bytes([all_came]), rank, tag)
        return int(tag)

    def _answer_roll(self, meeting: Meeting) -> int:
        """The first member has posted, so its verdict is sure to come."""
        tag, first, all_came = int(meeting.fetch("tag")), meeting.ranks[0], bytearray(1)
        self._world.Send(b"", first, tag)
        while not self._world.Iprobe(first, tag):
            os.sched_yield()
        self._world.Recv(all_came, first, tag)
        if not all_came[0]:
            raise Halted
        return tag


class _Clique:
    """Its calls are the nonblocking ones, so that a wait can end with the view."""

    def __init__(self, mpi: Any, communicator: Any, meeting: Meeting) -> None:
        self._mpi, self._communicator, self._meeting = mpi, communicator, meeting
        self._place, self._size = meeting.place, len(meeting.ranks)

    def all_reduce(self, target: Array, source: Array, op: str) -> None:
        call = self._communicator.Iallreduce
        self._run(call(source[at], target[at], self._op(op)) for at in _pieces(source))

    def reduce(self, target: Array | None, source: Array, op: str, root: int) -> None:
        call = self._communicator.Ireduce
        self._run(
            call(source[at], None if target is None else target[at], self._op(op), root)
            for at in _pieces(source)
        )

    def reduce_scatter(self, target: Array, source: Array, op: str) -> None:
        if source.size <= MAX_COUNT:
            self._run([self._communicator.Ireduce_scatter_block(source, target, self._op(op))])
            return
        for root, share in enumerate(np.split(source, self._size)):
            self.reduce(target if root == self._place else None, share, op, root)

    def broadcast(self, target: Array, source: Array | None, root: int) -> None:
        if source is not None:
            np.copyto(target, source)
        self._run(self._communicator.Ibcast(target[at], root) for at in _pieces(target))

    def all_gather(self, target: Array, source: Array) -> None:
        if target.size <= MAX_COUNT:
            self._run([self._communicator.Iallgather(source, target)])
            return
        for root, share in enumerate(np.split(target, self._size)):
            self.broadcast(share, source if root == self._place else None, root)

    def all_to_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        sides = ((self._communicator.Irecv, targets), (self._communicator.Isend, sources))
        self._run(
            call(array[at], peer, 0)
            for call, arrays in sides
            for peer, array in enumerate(arrays)
            for at in _pieces(array)
        )

    def abort(self) -> None:
        """The communicator is not freed, since a peer may have begun a call that we never will.

        Its messages would be taken for those of the next communicator to get this one's id.
        """

    def _op(self, op: str) -> Any:
        return getattr(self._mpi, _OPS[op])

    def _run(self, calls: Iterable[Any]) -> None:
        requests: list[Any] = []  # Each keeps its arrays alive.
        try:
            requests.extend(calls)
            while not self._mpi.Request.Testall(requests):
                _pause(self._meeting)
        except BaseException:
            _unfinished.append(requests)
            raise


def _pieces(array: Array) -> Iterator[slice]:
    return (slice(start, start + MAX_COUNT) for start in range(0, array.size, MAX_COUNT))


def _pause(meeting: Meeting) -> None:
    """It never sleeps, since MPI moves data only while it is polled."""
    if meeting.halted.is_set():
        raise Halted
    os.sched_yield()
