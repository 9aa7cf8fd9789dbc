"""SIGTERM drains a rank that holds the job's state, unless the user has a handler for it."""

import os
import signal
import threading
from collections.abc import Callable

import msgspec


class _Handler(msgspec.Struct, frozen=True):
    drain: Callable[
        [], bool
    ]  # False if the rank has nothing to hand over, and may just as well die

    def __call__(self, number: int, frame: object) -> None:
        if not self.drain():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def drain_on_sigterm(drain: Callable[[], bool]) -> None:
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _Handler(drain))


def die_on_sigterm() -> None:
    if _is_main_thread() and isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def pass_on_sigterm(drain: Callable[[], None]) -> None:
    """The node has got one. It sends word, since a signal would end this rank's children too."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler == signal.SIG_DFL or isinstance(handler, _Handler):
        drain()
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=die_on_sigterm)  # multiprocessing ends its workers with it.
