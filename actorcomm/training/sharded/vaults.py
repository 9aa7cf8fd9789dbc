"""Where a rank keeps its shards: beside the model, in the host's memory, or in a file."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from actorcomm.arrays import sides
from actorcomm.arrays.devices import this_rank
from actorcomm.arrays.dtypes import BYTE, Array, DType
from actorcomm.errors import ActorcommError, InvalidArgument
from actorcomm.rank.holdings import Holdings
from actorcomm.transports.memory import MemoryFile

BLOCK_BYTES = 256 << 20  # A block goes when the last array in it does.


class Vault:
    """Beside the model."""

    is_away = False  # whether state that an optimizer makes by itself has to be moved here

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu

    def empty(self, size: int, dtype: DType) -> Array:
        return sides.empty((size,), dtype, self.on_gpu)

    def prefetch(self, arrays: Iterable[Array]) -> None:
        """They are needed next. It does not wait."""

    def release(self, arrays: Iterable[Array], are_changed: bool) -> None:
        """They have been used."""


class _Blocks(Vault):
    is_away = True

    def __init__(self) -> None:
        super().__init__(on_gpu=False)
        self._block, self._used = np.empty(0, BYTE), 0

    def empty(self, size: int, dtype: DType) -> Array:
        room = -(-size * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._used + room > self._block.size:
            self._block, self._used = self._new_block(max(BLOCK_BYTES, room)), 0
        self._reserve(self._used, room)
        start, self._used = self._used, self._used + room
        return self._block[start : start + size * dtype.itemsize].view(dtype)

    def _new_block(self, nbytes: int) -> Array:
        return this_rank.require().pinned((nbytes,), BYTE)

    def _reserve(self, start: int, nbytes: int) -> None:
        pass


class _Mapping(mmap.mmap):
    address: int


class _Files(_Blocks):
    """They have no names, so none is left behind. The kernel reads and writes them as it goes."""

    def __init__(self, folder: Path, holdings: Holdings) -> None:
        super().__init__()
        self._folder, self._holdings = folder, holdings
        self._file: MemoryFile | None = None  # of the newest block
        self._mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InvalidArgument(f"offload needs a folder that can be written: {error}") from None

    def prefetch(self, arrays: Iterable[Array]) -> None:
        self._advise(arrays, mmap.MADV_WILLNEED)

    def release(self, arrays: Iterable[Array], are_changed: bool) -> None:
        nbytes = self._advise(arrays, mmap.MADV_DONTNEED)
        self._holdings.count_paging(nbytes, nbytes * are_changed)

    def _advise(self, arrays: Iterable[Array], advice: int) -> int:
        total, mappings = 0, list(self._mappings)
        for array in arrays:
            for mapping in mappings if array.nbytes and not sides.on_gpu(array) else ():
                if 0 <= (start := array.ctypes.data - mapping.address) < len(mapping):
                    mapping.madvise(advice, start, array.nbytes)
                    total += array.nbytes
        return total

    def _new_block(self, nbytes: int) -> Array:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.truncate(nbytes)
            self._file, mapping = MemoryFile(os.dup(file.fileno())), _Mapping(file.fileno(), nbytes)
        block = np.frombuffer(mapping, BYTE)
        mapping.address = block.ctypes.data
        self._mappings.add(mapping)
        return block

    def _reserve(self, start: int, nbytes: int) -> None:
        """A full disk is an error now, and not a SIGBUS later."""
        try:
            if self._file is not None and nbytes:
                os.posix_fallocate(self._file.fd, start, nbytes)
        except OSError as error:
            raise ActorcommError(
                f"cannot offload to {self._folder}: {error.strerror}. Make room, or name another."
            ) from None


def open_vault(offload: str | Path | None, on_gpu: bool, holdings: Holdings) -> Vault:
    if isinstance(offload, Path):
        return _Files(offload, holdings)
    return _Blocks() if offload and on_gpu else Vault(on_gpu)
