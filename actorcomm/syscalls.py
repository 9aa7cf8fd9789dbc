"""System calls that Python lacks if it was built against an old C library, as conda's is.

All of them raise `OSError`.
"""

import errno
import os
import signal

# These are the same on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def pidfd_open(pid: int, flags: int = 0) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid, flags)
    return _call("syscall", _PIDFD_OPEN, pid, flags)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _call(name: str, *arguments: int | bytes) -> int:
    import ctypes  # A node needs it for nothing else.

    if (function := getattr(ctypes.CDLL(None, use_errno=True), name, None)) is None:
        raise OSError(errno.ENOSYS, f"the C library has no {name}; it takes glibc 2.27 or later")
    words = (each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments)
    if (result := int(function(*words))) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
