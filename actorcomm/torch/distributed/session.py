"""The one connection that all of a process's groups share."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch

from actorcomm.errors import Disconnected, InvalidArgument, require_choice
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.entrance import at_childs_exit
from actorcomm.rank.launchers import connect_through_store
from actorcomm.torch.distributed.deadlines import Deadlines
from actorcomm.torch.distributed.errors import BackendError, translate

OPTIONS = ("transport", "failure_timeout", "device")
MAX_CALLBACKS = 32  # that run at once. One may wait for a future, which takes another to complete.


class Session:
    """It lasts from the first group of all ranks until the last such group has been destroyed."""

    current: ClassVar["Session | None"] = None

    def __init__(self, store: Any, rank: int, size: int, seconds: float, options: object) -> None:
        chosen = _connect_options(options)
        self._connection = connection = connect_through_store(
            store, rank, size, timeout=seconds, on_failure="raise", op_timeout=math.inf, **chosen
        )
        try:
            self._job = connection.__enter__()
        except Disconnected as error:
            raise translate(error) from error
        at_childs_exit(lambda: connection.__exit__(None, sys.exception(), None), priority=1)
        self._whole_groups, self._size = 0, size
        self._failure: Exception | None = None
        self._callbacks = ThreadPoolExecutor(MAX_CALLBACKS, "actorcomm callbacks")
        self.deadlines = Deadlines()
        self._job._tree.perform("timeouts", lambda: self.deadlines.enforce(self.give_up))
        try:
            # As on Gloo, no rank goes on before all have come.
            meeting = self._job.barrier()
            self.deadlines.watch(meeting, seconds, self._job._channel)
            meeting.wait()
        except BaseException as error:
            self._close(error)
            if isinstance(error, Exception):
                raise self.explain(error) from error
            raise
        Session.current = self

    def open_group(self, ranks: Sequence[int]) -> Communicator:
        comm = self._job.group(ranks)
        self._whole_groups += comm.size == self._size
        return comm

    def close_group(self, comm: Communicator) -> None:
        if Session.current is not self:
            return
        self._whole_groups -= comm.size == self._size
        if self._whole_groups:
            comm.close()
        else:
            Session.current = None
            # A script that is failing does not wait for its pending calls.
            self._close(sys.exception() if self.deadlines else None)

    def give_up(self, cause: Exception) -> None:
        """Leave the job, so that all that is pending fails, here and on the other ranks."""
        self._failure = self._failure or cause
        self._job._tree.leave(cause)

    def explain(self, error: BaseException) -> BackendError:
        if not isinstance(error, Disconnected) or self._failure is None:
            return translate(error)
        explained = BackendError(f"{self._failure}, so this rank has left all process groups")
        explained.__cause__ = self._failure
        return explained

    def call_back(self, action: Callable[[], object]) -> None:
        """Not in a thread of the engine's, since a future's callback may start calls and wait."""
        try:
            self._callbacks.submit(action)
        except RuntimeError:  # Python is exiting, and starts no more threads.
            action()

    def _close(self, cause: BaseException | None) -> None:
        try:
            self._connection.__exit__(None, cause, None)
        finally:
            self._callbacks.shutdown(wait=False)


def _connect_options(options: object) -> dict[str, Any]:
    if not isinstance(options, dict | None):
        raise InvalidArgument(
            f"pg_options must be a dict with any of {', '.join(OPTIONS)}; "
            f"got {type(options).__name__}"
        )
    chosen = dict(options or {})
    for name in chosen:
        require_choice("each key of pg_options", name, OPTIONS)
    # Device 0 is no choice: it is current in a script that has yet to make one.
    if torch.cuda.is_initialized() and (index := torch.cuda.current_device()):
        chosen.setdefault("device", index)
    return chosen
