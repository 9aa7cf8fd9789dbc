"""One rank's side of a communicator: checks each call, and queues its kernel."""

import contextlib
import operator
import os
import socket
import sys
import threading
from collections import Counter

import numpy as np

from cupy import _blocks, _machine, _queues
from cupy._nccl import kernels
from cupy._nccl.errors import INVALID_ARGUMENT, NcclError, misuse
from cupy._nccl.faults import faults
from cupy._nccl.mail import Mail

calls, payload_bytes = Counter(), Counter()
_latest = {}  # by device, the clique that last had work there


def refuse_event_loop(name):
    if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop() is not None:
        raise misuse(f"{name} was called on a thread that runs an asyncio loop")


class Clique:
    def __init__(self, size, unique_id, rank):
        self.size, self.rank, self.device = size, rank, _machine.current_device()
        self.ended, self.error = False, None
        self.last = _queues.NOTHING
        self.occupant = threading.RLock()
        self._numbers = Counter()
        faults._hang_if("constructor_hangs")
        self._mail = Mail(unique_id, rank, size)
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
        seats = self._mail.meet("seat", [size, host, _machine.bus_id(self.device)])
        if any(seat[0] != size for seat in seats):
            raise misuse("the ranks disagree on the communicator's size")
        may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        if len(set(map(tuple, seats))) < size and not may_share:
            raise misuse("Duplicate GPU detected: two ranks are on the same device")
        self._mail.meet("ready", None)  # A rank that joined early may have died since.

    def occupy(self, name):
        refuse_event_loop(name)
        if not self.occupant.acquire(blocking=False):
            raise misuse(f"{name} overlaps another thread's call on the same communicator")

    @contextlib.contextmanager
    def occupied(self, name):
        self.occupy(name)
        try:
            if self.ended:
                raise misuse(f"{name} was called after abort or destroy", INVALID_ARGUMENT)
            yield
        finally:
            self.occupant.release()

    def failure(self):
        if self.error is None and (status := faults._take("async_error")):
            self.error = NcclError(status)
        return self.error

    def collective(self, call, sendbuf, recvbuf):
        nbytes, is_root = self._check(call, call.root), call.root == self.rank
        sent, received = {
            "allReduce": (1, 1),
            "reduce": (1, is_root),
            "broadcast": (is_root, 1),
            "allGather": (1, self.size),
            "reduceScatter": (self.size, 1),
        }[call.name]
        source = self._span(call, sendbuf, sent * nbytes)
        target = self._span(call, recvbuf, received * nbytes)
        in_place = {"allGather": self.rank, "reduceScatter": -self.rank}.get(call.name, 0) * nbytes
        if np.may_share_memory(source, target) and sendbuf - recvbuf != in_place:
            raise misuse(f"the buffers of {call.name} overlap, and not in the in-place form")
        steps = kernels.collective(self._mail, self._next("all"), call, source, target)
        return kernels.Kernel(call, source, target, steps)

    def transfer(self, call, buffer, peer):
        memory = self._span(call, buffer, self._check(call, peer))
        number = self._next((call.name, peer))
        steps = getattr(kernels, call.name)(self._mail, number, call, memory, peer)
        if call.name == "send":
            return kernels.Kernel(call, memory, kernels.NO_BYTES, steps)
        return kernels.Kernel(call, kernels.NO_BYTES, memory, steps)

    def queue_of(self, stream):
        queue = _queues.find(operator.index(stream), self.device)
        if queue.device != self.device:
            raise misuse(f"a communicator of device {self.device} got a stream of {queue.device}")
        return queue

    def launch(self, batch, queues):
        """The kernels make progress together, after this communicator's earlier ones."""
        if any(kernel.call.name in ("send", "recv") for kernel in batch):
            faults._hang_if("group_blocks")
            _refuse_overlaps(batch)
        other = _latest.get(self.device, self)
        if other is not self and not (other.ended or other.last.done):
            raise misuse("two communicators of one device have operations in flight at once")
        _latest[self.device] = self
        for kernel in batch:
            calls[kernel.call.name] += 1
            payload_bytes[kernel.call.name] += max(kernel.source.size, kernel.target.size)
        first, *others = queues
        for work in [self.last, *(queue.mark() for queue in others)]:
            first.follow(work)
        running = list(batch)
        self.last = first.put(lambda: self._step(batch, running))
        for queue in others:
            queue.follow(self.last)

    def _step(self, batch, running):
        if not self.ended and self.failure() is None:
            try:
                running[:] = [each for each in running if next(each.steps, True) is None]
                return not running
            except NcclError as error:
                self.error = error.with_traceback(None)
        for kernel in batch:
            kernel.target.fill(_blocks.GARBAGE)
        return True

    def _check(self, call, rank):
        """Returns the bytes that its count stands for."""
        is_known = call.datatype in range(len(kernels.DTYPES)) and call.op in (
            None,
            *kernels.UFUNCS,
        )
        if not is_known or call.count < 0 or rank not in (None, *range(self.size)):
            raise misuse(f"a type, op, count or rank is invalid in {call}", INVALID_ARGUMENT)
        return call.count * kernels.dtype_of(call.datatype).itemsize

    def _span(self, call, address, nbytes):
        if not nbytes:
            return kernels.NO_BYTES
        if address % kernels.dtype_of(call.datatype).itemsize:
            raise misuse(f"a buffer of {call.name} is misaligned", INVALID_ARGUMENT)
        return _blocks.span(address, nbytes, self.device)

    def _next(self, channel):
        self._numbers[channel] += 1
        return self._numbers[channel]


def _refuse_overlaps(batch):
    for kernel in batch:
        buffers = [
            each for other in batch if other is not kernel for each in (other.source, other.target)
        ]
        if any(np.may_share_memory(kernel.target, each) for each in buffers):
            raise misuse("the buffers of a group overlap")
