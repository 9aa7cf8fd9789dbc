"""The communicator actor: it has the queued operations run, and takes the rank through views."""

import asyncio
from dataclasses import dataclass

from actorcomm.actors import Actor, Worker
from actorcomm.comm.engine import Engine
from actorcomm.errors import StateLost
from actorcomm.protocol.messages import Halt, Install, News, NoHolder, Report, Waiting

TIDY_INTERVAL_S = 2.5


@dataclass(frozen=True, slots=True)
class Submitted:
    """An operation has joined the engine's queue."""


class CommunicatorActor(Actor[Submitted | News]):
    """A restart loses only mail, and that is safe.

    Operations wait in the engine's queue, which a new actor runs first thing. The heartbeat sends
    news again until it is answered, and acting on it twice changes nothing.
    """

    def __init__(self, engine: Engine, worker: Worker) -> None:
        self._engine, self._worker = engine, worker
        self._drive_posted = False

    async def on_start(self) -> None:
        self._drive()
        self.spawn(self._tidy())

    async def handle(self, message: Submitted | News) -> None:
        engine = self._engine
        match message:
            case Submitted():
                self._drive()
            case Halt(view):
                engine.halt()
                engine.wiring.tell_node(Report(view, await self._worker.run(engine.report)))
            case Install():
                await self._worker.run(engine.install, message)
                self._drive()
            case Waiting(doors):
                engine.waiting_doors = doors
            case NoHolder():
                lost = StateLost(
                    "every rank that held the job's state died before this replacement got it. "
                    "Start the job again from a checkpoint."
                )
                await self._worker.run(engine.close, lost)

    def _drive(self) -> None:
        # Without waiting: a drive lasts as long as peers do, and a Halt has to get through.
        if not self._drive_posted:
            self._drive_posted = True
            self._worker.post(self._run_queue)

    def _run_queue(self) -> None:
        self._drive_posted = False
        self._engine.drive()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_INTERVAL_S)
            self._engine.pool.release_idle()
