"""The handle that torch's calls return."""

import contextlib
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from actorcomm.comm.operation import Operation
from actorcomm.errors import CallTimeout
from actorcomm.torch.distributed.delivery import when_done
from actorcomm.torch.distributed.errors import BackendError, translate
from actorcomm.torch.distributed.session import Session


class Work(dist.Work):  # type: ignore[misc]
    """It is complete when all its operations are, and then its outputs hold the results."""

    def __init__(
        self,
        session: Session,
        operations: Sequence[Operation[Any]],
        outputs: Any,
        seconds: float,
    ) -> None:
        super().__init__()
        self.operations, self.outputs = operations, outputs
        self._session, self._seconds = session, seconds
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A `timeout` ends only this wait. Zero is none, as torch's C++ has it."""
        if timeout:
            self._wait_for(timeout.total_seconds())
        for operation in self.operations:
            if not operation.done():
                self._watch(operation)
                operation._block()
        if (error := self.exception()) is not None:
            raise error
        return True

    def is_completed(self) -> bool:
        return all(operation.done() for operation in self.operations)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BackendError | None:
        for operation in self.operations:
            if operation._error is not None:
                return self._session.explain(operation._error)
        return None

    def result(self) -> Any:
        self.wait()
        return self.outputs

    def get_future(self) -> Any:
        if self._future is None:
            # Only if it knows the GPU does a waiter's stream follow the callbacks' kernels.
            gpus = [*{each.device for each in self.outputs if each.is_cuda}]
            outcome = torch.futures.Future(devices=gpus)
            # DDP would take an exception that was set for a tensor, and crash. One that was raised
            # in a callback it passes on.
            self._future = outcome.then(lambda done: done.value())
            for operation in self.operations:
                self._watch(operation)
                if not operation.done() and operation._meter is not None:
                    operation._meter.sees_waits = False  # They are in torch's C++.
            self._settle(outcome, gpus)
        return self._future

    def _source_rank(self) -> int:
        place: int = self.operations[0]._value
        return place

    source_rank = _source_rank

    def _watch(self, operation: Operation[Any]) -> None:
        """A receive may be posted long ahead, so its time runs only once it is waited for."""
        self._session.deadlines.watch(operation, self._seconds, None)

    def _wait_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for operation in self.operations:
            when_done(operation, (done := threading.Event()).set)
            if not done.wait(min(end - time.monotonic(), threading.TIMEOUT_MAX)):
                raise translate(
                    CallTimeout(f"the wait for {operation._name} timed out after {seconds:g} s")
                )

    def _settle(self, outcome: Any, gpus: list[Any]) -> None:
        pending = next((each for each in self.operations if not each.done()), None)
        if pending is not None:
            again = partial(self._settle, outcome, gpus)
            when_done(pending, lambda: self._session.call_back(again))
            return
        # Callbacks run here, and have this thread's current device.
        with torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext():
            if (error := self.exception()) is None:
                outcome.set_result(self.outputs)
            else:
                outcome.set_exception(error)
