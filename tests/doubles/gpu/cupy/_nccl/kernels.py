"""What runs on a stream. Each kernel is a generator that yields while it waits for peers."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cupy._nccl.errors import misuse

DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()
SUM, PROD, MAX, MIN, AVG = range(5)
UFUNCS = {SUM: np.add, PROD: np.multiply, MAX: np.fmax, MIN: np.fmin, AVG: np.add}
NO_BYTES = np.empty(0, np.uint8)


class Call(NamedTuple):
    """What all ranks must agree on."""

    name: str
    count: int
    datatype: int
    op: int | None = None
    root: int | None = None


class Kernel(NamedTuple):
    call: Call
    source: np.ndarray
    target: np.ndarray
    steps: Iterator[None]


def dtype_of(datatype):
    if DTYPES[datatype] == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(DTYPES[datatype])


def collective(mail, number, call, source, target):
    ranks = range(mail.size)
    mail.post([f"{number}.{mail.rank}.{peer}" for peer in ranks], call, source)
    names = [f"{number}.{peer}.{mail.rank}" for peer in ranks]
    while not all(map(mail.holds, names)):
        yield
    calls, parts = zip(*map(mail.take, names), strict=True)
    for peer, theirs in enumerate(calls):
        _compare(mail.rank, call, peer, Call(*theirs))
    if not target.size:
        return
    if call.name == "broadcast":
        target[:] = parts[call.root]
    elif call.name == "allGather":
        target[:] = np.concatenate(parts)
    else:
        start = mail.rank * target.size if call.name == "reduceScatter" else 0
        target[:] = _reduced([part[start : start + target.size] for part in parts], call)


def _reduced(parts, call):
    """Each step rounds to the type itself. As in a ring, the order is not that of the ranks."""
    dtype = dtype_of(call.datatype)
    total = functools.reduce(UFUNCS[call.op], [part.view(dtype) for part in parts[1:] + parts[:1]])
    if call.op == AVG:
        total = (total / len(parts)).astype(dtype)
    return total.view(np.uint8)


def send(mail, number, call, source, peer):
    """Nothing is buffered, so it ends only when the peer has received."""
    name = f"sent.{number}.{mail.rank}.{peer}"
    mail.post([name], call, source)
    while mail.holds(name):
        yield


def recv(mail, number, call, target, peer):
    name = f"sent.{number}.{peer}.{mail.rank}"
    while not mail.holds(name):
        yield
    theirs, payload = mail.take(name)
    _compare(mail.rank, call, peer, Call(*theirs)._replace(name=call.name))
    target[:] = payload


def _compare(rank, ours, peer, theirs):
    if ours != theirs:
        raise misuse(f"mismatched operations: rank {rank} has {ours}, and rank {peer} {theirs}")
