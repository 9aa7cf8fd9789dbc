"""Shared memory without a name: a memfd goes away with its last descriptor or mapping."""

import contextlib
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.errors import ActorcommError

_serials = itertools.count()


class MemoryFile:
    """Owns one descriptor of a memfd: a new one, unless given."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = os.memfd_create("actorcomm") if fd is None else fd
        weakref.finalize(self, os.close, self.fd).atexit = False

    def map_sparse(self, nbytes: int) -> mmap.mmap:
        """Map it at this size. Only the pages that are touched take up memory."""
        with _explained(nbytes):
            os.ftruncate(self.fd, nbytes)
            return mmap.mmap(self.fd, nbytes)

    def map_reserved(self, nbytes: int, kind: type[mmap.mmap] = mmap.mmap) -> mmap.mmap:
        """Grow it to at least this size. A shortage is an error now, and not a SIGBUS later."""
        with _explained(nbytes):
            os.posix_fallocate(self.fd, 0, nbytes)
            # Mapping all pages in one go is cheaper than a fault for each.
            return kind(self.fd, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def map_for_reading(self) -> mmap.mmap:
        return mmap.mmap(self.fd, 0, prot=mmap.PROT_READ)


@contextlib.contextmanager
def _explained(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise ActorcommError(
            f"cannot allocate {nbytes:,} bytes of shared memory ({error}). Free some memory, "
            "raise this process's limits, or use smaller arrays."
        ) from error


class SharedBuffer(mmap.mmap):
    """The memory of one `shared_empty` array."""

    file: MemoryFile
    serial: int
    address: int


class Location(NamedTuple):
    buffer: SharedBuffer
    offset: int


def shared_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    file = MemoryFile()
    buffer = file.map_reserved(max(1, math.prod(shape) * dtype.itemsize), SharedBuffer)
    assert isinstance(buffer, SharedBuffer)
    array: Array = np.ndarray(shape, dtype, buffer)
    buffer.file, buffer.serial, buffer.address = file, next(_serials), array.ctypes.data
    weakref.finalize(buffer, _free, file, os.getpid()).atexit = False
    return array


def _free(file: MemoryFile, owner: int) -> None:
    # Peers keep their mappings for a while, and those must not keep the memory.
    if os.getpid() == owner:
        os.ftruncate(file.fd, 0)


def locate(array: Array) -> Location | None:
    """Where a dense array lies in a `shared_empty` buffer, if it does."""
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, SharedBuffer):
        return Location(base, array.ctypes.data - base.address)
    return None
