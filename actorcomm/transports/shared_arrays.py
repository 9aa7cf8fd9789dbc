"""Arrays that peers on this host can read in place."""

import itertools
import math
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from actorcomm.arrays.dtypes import Array, DType
from actorcomm.transports.memory import MemoryFile

_serials = itertools.count()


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
