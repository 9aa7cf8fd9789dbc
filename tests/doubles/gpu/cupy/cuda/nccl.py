"""CuPy's binding of NCCL. A misuse raises, and is recorded for `environment.misuses`.

A mismatch between ranks shows only when the kernel runs, so `check_async_error` raises it.

For tests: `faults` has switches, and `calls` and `payload_bytes` count by the method's name. The
bytes of an operation are those of its larger buffer.
"""

import operator

from cupy import _machine
from cupy._nccl import errors as _errors
from cupy._nccl import groups as _groups
from cupy._nccl import mail as _mail
from cupy._nccl.clique import Clique as _Clique
from cupy._nccl.clique import calls, payload_bytes
from cupy._nccl.clique import refuse_event_loop as _refuse_event_loop
from cupy._nccl.errors import NcclError
from cupy._nccl.faults import faults
from cupy._nccl.kernels import Call as _Call

available = True

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_CHAR, NCCL_INT = NCCL_INT8, NCCL_INT32
NCCL_HALF, NCCL_FLOAT, NCCL_DOUBLE = NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64


def get_version():
    return 23207


def get_build_version():
    return 22501


def get_unique_id():
    _refuse_event_loop("get_unique_id")
    return _mail.new_id()


def check_status(status):
    if status:
        raise NcclError(status)


def groupStart():
    _groups.start()


def groupEnd():
    _groups.end()


class NcclCommunicator:
    _clique = None

    def __init__(self, ndev, commId, rank, config=None):
        _refuse_event_loop("the constructor")
        if not isinstance(commId, bytes):
            raise TypeError("Argument 'commId' has incorrect type (expected bytes)")
        if len(commId) != _mail.ID_BYTES:
            raise _errors.misuse(
                f"an id has 128 bytes, not {len(commId)}", _errors.INVALID_ARGUMENT
            )
        if not 0 <= rank < ndev:
            raise _errors.misuse(f"there is no rank {rank} of {ndev}", _errors.INVALID_ARGUMENT)
        try:
            self._clique = _Clique(operator.index(ndev), commId, operator.index(rank))
        except _machine.CUDARuntimeError:
            raise NcclError(_errors.CUDA) from None
        calls["init"] += 1

    def __del__(self, record=_machine.record_misuse):
        if self._clique is not None and not self._clique.ended:
            record("a communicator was garbage-collected without abort or destroy")

    @property
    def comm(self):
        return 0 if self._clique.ended else id(self._clique)

    def rank_id(self):
        with self._clique.occupied("rank_id"):
            return self._clique.rank

    def size(self):
        with self._clique.occupied("size"):
            return self._clique.size

    def device_id(self):
        with self._clique.occupied("device_id"):
            return self._clique.device

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._collective(_call("allReduce", count, datatype, op=op), sendbuf, recvbuf, stream)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        call = _call("reduce", count, datatype, op=op, root=root)
        self._collective(call, sendbuf, recvbuf, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._collective(_call("broadcast", count, datatype, root=root), sendbuff, recvbuff, stream)

    def bcast(self, buff, count, datatype, root, stream):
        self.broadcast(buff, buff, count, datatype, root, stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        call = _call("reduceScatter", recvcount, datatype, op=op)
        self._collective(call, sendbuf, recvbuf, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._collective(_call("allGather", count, datatype), sendbuf, recvbuf, stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._issue(self._clique.transfer, _call("send", count, datatype), sendbuf, peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._issue(self._clique.transfer, _call("recv", count, datatype), recvbuf, peer, stream)

    def check_async_error(self):
        _groups.refuse_open("check_async_error")
        with self._clique.occupied("check_async_error"):
            if (error := self._clique.failure()) is not None:
                fresh = NcclError(error.status)  # A traceback on the kept one would pin frames.
                fresh.args = error.args
                raise fresh

    def abort(self):
        self._end("abort", lambda: faults._hang_if("abort_hangs"))

    def destroy(self):
        self._end("destroy", self._clique.last.wait)

    def _end(self, name, wait):
        _groups.refuse_open(name)
        if not self._clique.ended:
            with self._clique.occupied(name):
                calls[name] += 1
                wait()
                self._clique.ended = True

    def _collective(self, call, sendbuf, recvbuf, stream):
        self._issue(self._clique.collective, call, sendbuf, recvbuf, stream)

    def _issue(self, prepare, call, first, second, stream):
        with self._clique.occupied(call.name):
            queue = self._clique.queue_of(stream)
            kernel = prepare(call, operator.index(first), operator.index(second))
            _groups.add(self._clique, kernel, queue)


def _call(name, *numbers, **named):
    named = {key: operator.index(value) for key, value in named.items()}
    return _Call(name, *map(operator.index, numbers), **named)
