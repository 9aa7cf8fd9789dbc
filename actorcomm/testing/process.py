"""A simulated process: the platform of one rank's threads, which can be frozen or killed."""

import asyncio
import math
from collections import deque
from collections.abc import Callable

from actorcomm.actors.platform import Action, Platform, this_thread
from actorcomm.errors import InvalidArgument
from actorcomm.protocol.messages import Member
from actorcomm.testing.loop import VirtualLoop
from actorcomm.testing.scheduler import Ended, Fiber, Owner, Scheduler


class Process(Platform):
    """Once it has exited its threads stand still, until the simulation is over."""

    def __init__(self, member: Member, node: int, scheduler: Scheduler) -> None:
        self.member, self.node, self.scheduler = member, node, scheduler
        self.owner = Owner()
        self.main: Fiber | None = None
        self.has_exited = False
        self.loses_bytes = False  # whether what it has sent is lost unless it has arrived
        self.exchanges_to_live = math.inf  # It dies inside the one after these.

    def new_loop(self) -> asyncio.AbstractEventLoop:
        if self.is_killed:
            raise Ended
        return VirtualLoop(self.scheduler, self)

    def running_loop(self) -> asyncio.AbstractEventLoop:
        if not isinstance(loop := asyncio.get_running_loop(), VirtualLoop):
            raise InvalidArgument(
                "this event loop is not on the virtual clock; in a simulation use "
                "actorcomm.run() in place of asyncio.run(), or pass the async function itself"
            )
        return loop

    def now(self) -> float:
        return self.scheduler.now

    def spawn(self, name: str, body: Action) -> Fiber:
        def enter() -> None:
            this_thread.platform = self
            body()

        return self.scheduler.spawn(self.owner, f"rank {self.member.rank}: {name}", enter)

    def start_thread(self, name: str, body: Action) -> Action:
        ended = Latch(self.scheduler)

        def live() -> None:
            body()
            ended.open()

        self.spawn(name, live)
        return ended.wait

    def start_worker(self, name: str) -> Callable[[Action | None], None]:
        """Its thread starts with its first job, since most ranks never use most workers."""
        jobs: deque[Action | None] = deque()
        fiber: Fiber | None = None
        is_idle = False

        def serve() -> None:
            nonlocal is_idle
            while not self.is_killed:
                if not jobs:
                    is_idle = True
                    self.scheduler.park()
                    is_idle = False
                    continue
                if (job := jobs.popleft()) is None:
                    return
                job()
                del job

        def put(job: Action | None) -> None:
            nonlocal fiber
            jobs.append(job)
            if fiber is None and job is not None and not self.is_killed:
                fiber = self.spawn(name, serve)
            elif fiber is not None and is_idle:
                self.scheduler.wake(fiber)

        return put

    def wait(self, arrange: Callable[[Action], bool]) -> None:
        done = Latch(self.scheduler)
        if arrange(done.open):
            done.wait()

    def new_lock(self) -> "Lock":
        return Lock(self.scheduler)


class Lock:
    """A real one, held by a fiber that waits, would stop all fibers."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._turns: deque[Latch] = deque()  # the holder's first

    def __enter__(self) -> None:
        self._turns.append(turn := Latch(self._scheduler))
        if len(self._turns) > 1:
            turn.wait()

    def __exit__(self, *exception: object) -> None:
        self._turns.popleft()
        if self._turns:
            self._turns[0].open()


class Latch:
    """What one fiber waits at, until it is opened."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._is_open = scheduler, False
        self._waiter: Fiber | None = None

    def open(self) -> None:
        self._is_open = True
        if self._waiter is not None:
            self._scheduler.wake(self._waiter)

    def wait(self) -> None:
        while not self._is_open:
            self._waiter = self._scheduler.running
            self._scheduler.park()
        self._waiter = None
