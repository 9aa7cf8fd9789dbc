"""Shared memory without a name: a memfd goes away with its last descriptor or mapping."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator

from actorcomm.errors import ActorcommError
from actorcomm.syscalls import memfd_create


class MemoryFile:
    """Owns one descriptor of a memfd: a new one, unless given."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memfd_create("actorcomm") if fd is None else fd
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
