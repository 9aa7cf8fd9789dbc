"""NCCL as a `Library`, through CuPy's binding, which takes raw pointers and checks nothing."""

import contextlib
import os
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from actorcomm.arrays.devices import INSTALL_CUPY
from actorcomm.arrays.dtypes import DType
from actorcomm.arrays.gpu import Gpu
from actorcomm.errors import Unavailable
from actorcomm.transports.library import Halted, Meeting

OLDEST_NCCL = 21801  # 2.18.1
SPIN_S = 0.002  # A wait only yields its core for this long, and then naps.
NAP_S = 0.0001
_NOT_READY = 600  # cudaErrorNotReady

_OPS = {"sum": "NCCL_SUM", "prod": "NCCL_PROD", "min": "NCCL_MIN", "max": "NCCL_MAX"}
_INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
# Not the 16-bit floats, whose partial sums NCCL rounds at every hop.
_FLOATS = ("float32", "float64")


def load_binding() -> Any:
    # The first collective would otherwise connect to peers, and block for ever if one has died.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of a missing library, which is raised below.
        from cupy.cuda import nccl

        is_available = nccl.available
    if not is_available:
        raise Unavailable(f"CuPy finds no NCCL library. Run {INSTALL_CUPY}.")
    if (version := nccl.get_version()) < OLDEST_NCCL:
        raise Unavailable(f"NCCL {version} is older than {OLDEST_NCCL}. Run {INSTALL_CUPY}.")
    return nccl


class Nccl:
    name, on_gpu = "nccl", True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._nccl = gpu, load_binding()
        self.seat = b"" if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" else _seat_of(gpu)

    def reduces(self, dtype: DType, op: str) -> bool:
        """Its min and max of floats drop a NaN."""
        return dtype.name in _INTEGERS or (dtype.name in _FLOATS and op in ("sum", "prod"))

    def open(self, meeting: Meeting) -> "_Clique":
        self._gpu.enter()
        if meeting.place == 0:  # An id serves one communicator, and its maker must be in it.
            meeting.post("id", self._nccl.get_unique_id())
        size, unique_id = len(meeting.ranks), meeting.fetch("id")
        communicator = self._nccl.NcclCommunicator(size, unique_id, meeting.place)
        return _Clique(self._gpu, self._nccl, communicator, meeting)


def _seat_of(gpu: Gpu) -> bytes:
    """What NCCL compares when it refuses two ranks on one GPU."""
    host = os.environ.get("NCCL_HOSTID")
    if not host:
        host = socket.gethostname()
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
            host += boot.read()
    return os.fsencode(f"{host} {gpu.bus_id}")


class _Clique:
    """It has a stream of its own, so that a kernel that waits for the dead blocks nothing else."""

    def __init__(self, gpu: Gpu, nccl: Any, communicator: Any, meeting: Meeting) -> None:
        self._gpu, self._nccl, self._communicator = gpu, nccl, communicator
        self._halted, self._place = meeting.halted, meeting.place
        self._stream = gpu.cupy.cuda.Stream(non_blocking=True)
        self._in_flight: object = None

    def all_reduce(self, target: Any, source: Any, op: str) -> None:
        self._reduce(self._communicator.allReduce, target, source, source.size, op)

    def reduce(self, target: Any, source: Any, op: str, root: int) -> None:
        self._reduce(self._communicator.reduce, target, source, source.size, op, root)

    def reduce_scatter(self, target: Any, source: Any, op: str) -> None:
        self._reduce(self._communicator.reduceScatter, target, source, target.size, op)

    def broadcast(self, target: Any, source: Any, root: int) -> None:
        given, byte = target if source is None else source, self._nccl.NCCL_UINT8
        with self._issuing(target, source) as stream:
            call = self._communicator.broadcast
            call(given.data.ptr, target.data.ptr, target.size, byte, root, stream)

    def all_gather(self, target: Any, source: Any) -> None:
        with self._issuing(target, source) as stream:
            call = self._communicator.allGather
            call(source.data.ptr, target.data.ptr, source.size, self._nccl.NCCL_UINT8, stream)

    def all_to_all(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        communicator, byte = self._communicator, self._nccl.NCCL_UINT8
        with self._issuing(targets, sources) as stream:
            self._nccl.groupStart()
            try:
                for peer, (target, source) in enumerate(zip(targets, sources, strict=True)):
                    if source.size:
                        communicator.send(source.data.ptr, source.size, byte, peer, stream)
                    if target.size:
                        communicator.recv(target.data.ptr, target.size, byte, peer, stream)
            finally:
                self._nccl.groupEnd()

    def abort(self) -> None:
        with self._gpu.current():
            self._communicator.abort()
            self._stream.synchronize()  # The kernels leave by themselves, but not at once.
        self._in_flight = None

    def _reduce(
        self, call: Callable[..., None], target: Any, source: Any, count: int, op: str, *root: int
    ) -> None:
        datatype = getattr(self._nccl, f"NCCL_{source.dtype.name.upper()}")
        pointer, code = 0 if target is None else target.data.ptr, getattr(self._nccl, _OPS[op])
        with self._issuing(target, source) as stream:
            call(source.data.ptr, pointer, count, datatype, code, *root, stream)

    @contextlib.contextmanager
    def _issuing(self, *arrays: object) -> Iterator[int]:
        if self._halted.is_set():
            raise Halted
        self._in_flight = arrays
        self._stream.wait_event(self._gpu.mark(self._gpu.stream))
        yield self._stream.ptr
        self._await(self._gpu.mark(self._stream))
        self._in_flight = None

    def _await(self, event: Any) -> None:
        """An abort, which ends a kernel with garbage, comes only after this has returned."""
        runtime, began = self._gpu.cupy.cuda.runtime, time.monotonic()
        # The event's `done` would hide a CUDA error, and its `synchronize` cannot be interrupted.
        while (status := runtime.eventQuery(event.ptr)) == _NOT_READY:
            if self._halted.is_set():
                raise Halted
            self._communicator.check_async_error()
            if time.monotonic() - began < SPIN_S:
                os.sched_yield()
            else:
                time.sleep(NAP_S)
        if status:
            raise runtime.CUDARuntimeError(status)
        self._communicator.check_async_error()  # A kernel also ends when a link has failed.
