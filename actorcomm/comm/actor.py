"""The communicator actor: it has the queued operations run, and takes the rank through views."""

import asyncio

import msgspec

from actorcomm.actors import Actor, Worker
from actorcomm.arrays.devices import this_rank
from actorcomm.comm.channel import Channel
from actorcomm.comm.engine import Engine
from actorcomm.comm.termination import pass_on_sigterm
from actorcomm.errors import Evicted, NoQuorum, StateLost
from actorcomm.protocol.messages import (
    CutOff,
    Drain,
    Halt,
    Hurry,
    Install,
    News,
    NoHolder,
    Note,
    Report,
    Waiting,
)

TIDY_INTERVAL_S = 2.5


class Submitted(msgspec.Struct, frozen=True):
    """There is work in this channel or post, or without one, perhaps in any."""

    queue: object


class CommunicatorActor(Actor[Submitted | News]):
    """A restart loses only mail, and that is safe.

    Operations wait in the engine's queues, which a new actor runs first thing. The heartbeat sends
    news again until it is answered, and acting on it twice changes nothing.
    """

    def __init__(self, engine: Engine, worker: Worker, group_workers: dict[Channel, Worker]):
        """`worker` changes views. It never runs a queue, which can wait for peers without end.

        Each group, the whole job too, has a worker of its own, so that none waits behind another.
        """
        self._engine, self._worker, self._group_workers = engine, worker, group_workers
        self._posted: set[Channel] = set()

    async def on_start(self) -> None:
        self._drive_all()
        self.spawn(self._tidy())

    async def handle(self, message: Submitted | News) -> None:
        engine = self._engine
        match message:
            case Submitted(Channel() as channel):
                self._drive(channel)
            case Submitted(engine.post):
                engine.post.advance()
            case Submitted():
                self._drive_all()
            case Halt(view):
                engine.halt()
                progress = await self._worker.run(engine.report_when_clear, view)
                engine.wiring.tell_node(Report(view, progress))
            case Install():
                await self._worker.run(engine.install, message)
                self._drive_all()
            case Note():
                engine.wiring.fabrics.current.hear(message)
            case Waiting(doors, is_expecting):
                engine.waiting_doors, engine.expects_newcomer = doors, is_expecting
            case Hurry():
                engine.standing.is_hurried = True
            case Drain(is_sigterm=True):
                pass_on_sigterm(engine.standing.drain)
            case Drain():
                engine.standing.drain()
            case CutOff(is_evicted, why):
                engine.wiring.leave(Evicted(why) if is_evicted else NoQuorum(why))
            case NoHolder():
                lost = StateLost(
                    "every rank that held the job's state died before this newcomer got it. "
                    "Start the job again from a checkpoint."
                )
                engine.post.close(lost)
                await self._worker.run(engine.close, lost)

    def _drive_all(self) -> None:
        for channel in self._engine.channels:
            if channel is self._engine.job or channel.newest() is not None:
                self._drive(channel)
        self._engine.post.advance()

    def _drive(self, channel: Channel) -> None:
        # Without waiting: a drive lasts as long as peers do, and a Halt has to get through.
        if channel not in self._posted:
            self._posted.add(channel)
            self._worker_of(channel).post(lambda: self._run_queue(channel))

    def _worker_of(self, channel: Channel) -> Worker:
        if channel not in self._group_workers:
            self._group_workers[channel] = Worker("actorcomm group")
        return self._group_workers[channel]

    def _run_queue(self, channel: Channel) -> None:
        self._posted.discard(channel)
        channel.drive()

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_INTERVAL_S)
            self._engine.pool.release_idle()
            if this_rank.gpu is not None:
                self._worker.post(this_rank.gpu.release_cooled)
            for channel in list(self._group_workers):
                if not channel.is_open and channel.newest() is None:
                    self._group_workers.pop(channel).stop()
