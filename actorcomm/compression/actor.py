"""The compressor actor: it runs every codec call, and makes every change to a residual."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actorcomm.actors import Actor, Worker
from actorcomm.telemetry.meter import Meter
from actorcomm.telemetry.ring import Kind


class Work:
    """Done once, though a restart may deliver it twice. The sender takes its `result`."""

    def __init__(self, job: Callable[[], object]) -> None:
        self._job: Callable[[], object] | None = job
        self._value: object = None
        self._error: Exception | None = None

    def run(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            try:
                with np.errstate(all="ignore"):
                    self._value = job()
            except Exception as error:  # The job may have changed its arrays, so no retry helps.
                self._error = error

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        value, self._value = self._value, None
        return value


class Compressor(Actor[Work]):
    """A restart loses nothing: the worker and the committed memories are the supervisor's."""

    def __init__(self, worker: Worker, meter: Meter) -> None:
        self._worker, self._meter = worker, meter

    async def handle(self, message: Work) -> None:
        await self._worker.run(self._run, message)

    def _run(self, work: Work) -> None:
        began = self._meter.now()
        work.run()
        self._meter.span(Kind.ENCODE, "codec", began)
