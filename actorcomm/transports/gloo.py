"""Gloo as a `Library`: torch's `ProcessGroupGloo` alone, without torch.distributed's state."""

import contextlib
import ctypes
import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from operator import attrgetter
from typing import Any

import numpy as np

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.errors import Unavailable, install_command
from actorcomm.transports.gloo_sockets import Connections
from actorcomm.transports.library import Halted, Meeting

# All members have met by then. Nothing else ends the wait for one that dies before it connects.
CONNECT_TIMEOUT = timedelta(seconds=30)
TIMEOUT_MARGIN_S = 5.0  # beyond op_timeout, so that the rank to blame is removed first
CHECK_EVERY = timedelta(milliseconds=20)

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_INTEGERS = ("int8", "uint8", "int32", "int64")
# Not the 16-bit floats, whose partial sums Gloo rounds at every hop.
_FLOATS = ("float32", "float64")
# Private or old names of ProcessGroupGloo's. It has no other way to choose an address.
_UNPROMISED = attrgetter(
    "_Options._devices",
    "_Options._threads",
    "_Options._timeout",
    "_allgather_base",
    "alltoall_base",
)

# A call whose connection breaks in the middle of a message runs on until its timeout, and dropping
# its group would wait for that. So such groups are kept here, by their work, even at exit.
_stuck: dict[Any, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_stuck))


def load_torch() -> Any:
    remedy = f"Run {install_command('torch')}."
    try:
        import torch
        import torch.distributed
    except (ImportError, OSError) as error:
        is_missing = isinstance(error, ImportError) and error.name == "torch"
        cause = "it is not installed" if is_missing else f"it does not load: {error}"
        raise Unavailable(f'transport="gloo" needs torch, and {cause}. {remedy}') from None
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise Unavailable(f"this torch was built without Gloo. {remedy}")
    try:
        _UNPROMISED(torch.distributed.ProcessGroupGloo)
    except AttributeError as error:
        raise Unavailable(
            f'transport="gloo" needs {error.name}, which torch 2.13 has and torch '
            f"{torch.__version__} lacks. Use another transport, or a later actorcomm."
        ) from None
    return torch


class Gloo:
    """`choose_host` gets what all members know of their addresses, as this one knows `host`."""

    name, on_gpu, seat = "gloo", False, b""

    def __init__(
        self, host: str, choose_host: Callable[[str, Sequence[str]], str], op_timeout: float
    ) -> None:
        self._host, self._choose_host = host, choose_host
        self._timeout = timedelta(seconds=op_timeout + TIMEOUT_MARGIN_S)
        self._interfaces = [*filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))]
        known = [name for _, name in socket.if_nameindex()]
        for name in self._interfaces:
            if name not in known:
                raise Unavailable(
                    f"GLOO_SOCKET_IFNAME names {name!r}, and this host has only "
                    f"{', '.join(known)}. Name one of those, or unset it."
                )
        self._torch = load_torch()

    def reduces(self, dtype: DType, op: str) -> bool:
        """Its min and max of floats drop a NaN."""
        return dtype.name in _INTEGERS or (dtype.name in _FLOATS and op in ("sum", "prod"))

    def open(self, meeting: Meeting) -> "_Clique":
        backend, size = self._torch.distributed.ProcessGroupGloo, len(meeting.ranks)
        meeting.post(f"host {meeting.place}", self._host.encode())
        hosts = [meeting.fetch(f"host {place}").decode() for place in range(size)]
        where = [{"interface": name} for name in self._interfaces]
        where = where or [{"hostname": self._choose_host(self._host, hosts)}]
        options = backend._Options()
        options._devices = [backend.create_device(**each, lazy_init=False) for each in where]
        options._timeout, options._threads = CONNECT_TIMEOUT, 1
        store = _store_over(self._torch, meeting)
        try:
            group = backend(store, meeting.place, size, options)
        finally:
            del options  # A traceback would keep the devices' threads and ports.
        group.set_timeout(self._timeout)
        return _Clique(self._torch, group, Connections(store.values), meeting)


def _store_over(torch: Any, meeting: Meeting) -> Any:
    class Store(torch.distributed.Store):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.values: list[bytes] = []

        def set(self, key: str, value: bytes) -> None:
            self.values.append(bytes(value))
            meeting.post(key, bytes(value))

        def get(self, key: str) -> bytes:
            self.values.append(meeting.fetch(key))
            return self.values[-1]

        def wait(self, keys: Sequence[str], timeout: object = None) -> None:
            for key in keys:
                meeting.fetch(key)

    return Store()


class _Clique:
    """Gloo works in place, so it only ever gets targets and copies, and keeps them alive itself.

    Only attributes refer to the group and its work, so that `abort` drops the last references.
    """

    def __init__(self, torch: Any, group: Any, connections: Connections, meeting: Meeting) -> None:
        self._tensor, self._dist = torch.from_numpy, torch.distributed
        self._group, self._connections = group, connections
        self._halted, self._place = meeting.halted, meeting.place
        self._work: Any = None

    def all_reduce(self, target: Array, source: Array, op: str) -> None:
        np.copyto(target, source)
        self._run("allreduce", self._tensor(target), self._op(op))

    def reduce(self, target: Array | None, source: Array, op: str, root: int) -> None:
        target = np.empty_like(source) if target is None else target
        np.copyto(target, source)
        self._run("reduce", self._tensor(target), root, self._op(op))

    def reduce_scatter(self, target: Array, source: Array, op: str) -> None:
        """Torch's own does the same, but in a wait that cannot be interrupted."""
        self.all_reduce(whole := np.empty_like(source), source, op)
        np.copyto(target, whole[self._place * target.size :][: target.size])

    def broadcast(self, target: Array, source: Array | None, root: int) -> None:
        if source is not None:
            np.copyto(target, source)
        self._run("broadcast", self._tensor(target), root)

    def all_gather(self, target: Array, source: Array) -> None:
        np.copyto(own := target[self._place * source.size :][: source.size], source)
        self._run("_allgather_base", self._tensor(target), self._tensor(own))

    def all_to_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        counts = [[array.size for array in arrays] for arrays in (targets, sources)]
        incoming, outgoing = np.empty(sum(counts[0]), np.uint8), np.concatenate(sources)
        self._run("alltoall_base", self._tensor(incoming), self._tensor(outgoing), *counts)
        for target, part in zip(targets, np.split(incoming, np.cumsum(counts[0])), strict=False):
            np.copyto(target, part)

    def abort(self) -> None:
        self._has_ended()  # A call that can still end by itself should not be cut.
        self._connections.cut()
        if not self._has_ended():
            _stuck[self._work] = self._group
        self._group = self._work = None

    def _has_ended(self) -> bool:
        if self._work is not None:
            with contextlib.suppress(RuntimeError):  # It has failed, or is still running.
                self._work.wait(CHECK_EVERY)
        return self._work is None or self._work.is_completed()

    def _op(self, op: str) -> Any:
        return getattr(self._dist.ReduceOp, _OPS[op])

    def _run(self, call: str, *arguments: object) -> None:
        if self._halted.is_set():
            raise Halted
        for work in [work for work in list(_stuck) if work.is_completed()]:
            _stuck.pop(work, None)
        self._work = getattr(self._group, call)(*arguments)
        while not self._has_ended():
            if self._halted.is_set():
                raise Halted
        self._work.wait()  # It raises what went wrong.
        self._work = None
