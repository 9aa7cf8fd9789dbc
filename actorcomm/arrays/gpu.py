"""A rank's GPU, through CuPy: the stream that its actors work on, its memory, and the bus.

All of a rank's workers share one stream. It waits for the caller's streams by events, and a worker
drains it before an operation is done, so a result is ready on whichever stream reads it.
"""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import BYTE, Array, DType
from actorcomm.telemetry.counts import Transfers

MAX_CALLER_STREAMS = 16  # A result's memory is kept from reuse until these have passed it.


class _Lease:
    """Owns a block for all arrays that view it."""


class Gpu:
    """Any thread may use it. Work goes to the calling thread's current stream."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy, self.index = cupy, index
        self.to_host = self.to_device = Transfers()
        self.bus_id: str = cupy.cuda.runtime.deviceGetPCIBusId(index)
        with self.current():
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self._callers: dict[int, Any] = {}
        self._cooling: deque[tuple[object, list[Any]]] = deque()
        self._counting = threading.Lock()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device for a while.

        A thread that had none keeps it: to go back to device 0 would take memory there.
        """
        cuda = self.cupy.cuda
        if (before := cuda.runtime.getDevice()) == self.index:
            yield
            return
        had_one = cuda.driver.ctxGetCurrent()
        cuda.Device(self.index).use()
        try:
            yield
        finally:
            if had_one:
                cuda.Device(before).use()

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Queue this thread's work there for a while.

        The end of CuPy's own `with stream` forgets a stream that `use()` had made current.
        """
        with self.current():
            before = self.cupy.cuda.get_current_stream()
            stream.use()
            try:
                yield
            finally:
                before.use()

    def enter(self) -> None:
        """Make this thread one of the rank's workers, for good."""
        self.cupy.cuda.Device(self.index).use()
        self.stream.use()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For a worker's job, whose results are complete when it ends."""
        self.enter()
        yield
        self.drain()

    def mark_callers(self) -> list[Any]:
        """Events for all that this thread has queued so far, through CuPy and through torch."""
        with self.current():
            streams = self._streams_here()
            callers = {ptr: each for ptr, each in self._callers.items() if ptr not in streams}
            self._callers = dict([*(callers | streams).items()][-MAX_CALLER_STREAMS:])
            return [self.mark(stream) for stream in streams.values()]

    def follow(self, marks: Sequence[Any]) -> None:
        """Have the workers' stream wait for these events. The thread does not."""
        self.enter()
        for event in marks:
            self.stream.wait_event(event)

    def mark(self, stream: Any) -> Any:
        return stream.record(self.cupy.cuda.Event(disable_timing=True))

    def drain(self) -> None:
        with self.current():
            self.mark(self.cupy.cuda.get_current_stream()).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array that any stream may use.

        CuPy would reuse its memory on the stream that allocated it as soon as it is dropped, while
        the caller's kernels may still be reading it.
        """
        cuda, nbytes = self.cupy.cuda, math.prod(shape) * dtype.itemsize
        self.release_cooled()
        with self.current():
            if not nbytes:
                nothing: Array = self.cupy.empty(shape, dtype)
                return nothing
            block, lease = self._allocate(nbytes), _Lease()
            weakref.finalize(lease, self.hold, block).atexit = False
            memory = cuda.UnownedMemory(block.ptr, nbytes, lease, self.index)
            array: Array = self.cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))
            return array

    def hold(self, owner: object) -> None:
        """Keep memory from being freed until all that may have been queued on it has run."""
        with self.current():
            streams = {self.stream.ptr: self.stream} | self._callers | self._streams_here()
            self._cooling.append((owner, [self.mark(stream) for stream in streams.values()]))

    def copy(self, target: Any, source: Any) -> None:
        with self.current():
            self.cupy.copyto(target, source, casting="unsafe")
            if self.cupy.cuda.get_current_stream().ptr != self.stream.ptr:
                self.hold(source)  # A caller's tensor, which torch would reuse on another stream.

    def release_cooled(self) -> None:
        # There is no lock, because the garbage collector calls `hold` at any moment.
        with contextlib.suppress(IndexError):
            oldest = self._cooling.popleft()
            while all(event.done for event in oldest[1]):
                oldest = self._cooling.popleft()
            self._cooling.appendleft(oldest)

    def release_pools(self) -> None:
        """Give back what CuPy and torch keep for reuse, since neither can take the other's."""
        self.release_cooled()
        with self.current():
            self.cupy.get_default_memory_pool().free_all_blocks()
        if (torchs := _torchs_cuda()) is not None:
            torchs.empty_cache()

    def view(self, dense: Any, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Another array in the same memory, from that byte on."""
        with self.current():
            memory = dense.data + start if math.prod(shape) else None
            array: Array = self.cupy.ndarray(shape, dtype, memory)
            return array

    def pinned(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array in the host's memory that the GPU reads and writes at the bus's full speed."""
        if not (nbytes := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        with self.current():
            memory = self.cupy.cuda.alloc_pinned_memory(nbytes)
        return np.frombuffer(memory, BYTE, nbytes).view(dtype).reshape(shape)

    def download(self, target: Array, source: Any) -> None:
        """Between dense arrays of the same size. It returns when the bytes are there."""
        kind = self.cupy.cuda.runtime.memcpyDeviceToHost
        if seconds := self._cross(target.ctypes.data, source.data.ptr, source.nbytes, kind):
            with self._counting:
                self.to_host += Transfers(1, source.nbytes, seconds)

    def upload(self, target: Any, source: Array) -> None:
        kind = self.cupy.cuda.runtime.memcpyHostToDevice
        if seconds := self._cross(target.data.ptr, source.ctypes.data, source.nbytes, kind):
            with self._counting:
                self.to_device += Transfers(1, source.nbytes, seconds)

    def _allocate(self, nbytes: int) -> Any:
        try:
            return self.cupy.cuda.alloc(nbytes)
        except MemoryError:
            for event in [event for _, events in self._cooling.copy() for event in events]:
                event.synchronize()
        self.release_pools()
        return self.cupy.cuda.alloc(nbytes)

    def _cross(self, target: int, source: int, nbytes: int, kind: int) -> float:
        if not nbytes:
            return 0.0
        with self.current():
            self.drain()  # The wait for the data to be computed is not the bus's time.
            stream, began = self.cupy.cuda.get_current_stream(), time.perf_counter()
            self.cupy.cuda.runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
            self.drain()
            return time.perf_counter() - began

    def _streams_here(self) -> dict[int, Any]:
        cuda = self.cupy.cuda
        streams = [cuda.get_current_stream()]
        if (torchs := _torchs_cuda()) is not None:
            streams.append(cuda.Stream.from_external(torchs.current_stream(self.index)))
        return {stream.ptr: stream for stream in streams}


def _torchs_cuda() -> Any:
    """`torch.cuda`, if it is in use. Another thread may be half way through importing torch."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None
