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

_COMMUNICATOR, _GROUP = "actorcomm communicator", "actorcomm group"  # the names of workers


class Process(Platform):
    """Once it has exited its threads stand still, until the simulation is over."""

    def __init__(self, member: Member, node: int, scheduler: Scheduler) -> None:
        self.member, self.node, self.scheduler = member, node, scheduler
        self.owner = Owner()
        self.main: Fiber | None = None
        self.has_exited = False
        self.loses_bytes = False  # whether what it has sent is lost unless it has arrived
        self.exchanges_to_live = math.inf  # It dies inside the one after these.
        self._group_workers: set[Fiber | None] = set()
        self._waiting: dict[Fiber, list[Action]] = {}  # each with what to call afterwards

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
                if name == _COMMUNICATOR:
                    self._let_groups_finish_asking()
                if (job := jobs.popleft()) is None:
                    self._group_workers.discard(fiber)
                    return
                job()
                del job

        def put(job: Action | None) -> None:
            nonlocal fiber
            jobs.append(job)
            if fiber is None and job is not None and not self.is_killed:
                fiber = self.spawn(name, serve)
                if name == _GROUP:
                    self._group_workers.add(fiber)
            elif fiber is not None and is_idle:
                self.scheduler.wake(fiber)

        return put

    def wait(self, arrange: Callable[[Action], bool]) -> None:
        done, fiber = Latch(self.scheduler), self.scheduler.running
        assert fiber is not None
        if arrange(done.open):
            self._waiting[fiber] = []
            done.wait()
            for action in self._waiting.pop(fiber):
                action()

    def _let_groups_finish_asking(self) -> None:
        """A group's worker holds its channel's lock while it waits for the compressor.

        The communicator's worker takes that lock too, and a real lock would stop all fibers.
        """
        while asking := next((f for f in self._waiting if f in self._group_workers), None):
            answered = Latch(self.scheduler)
            self._waiting[asking].append(answered.open)
            answered.wait()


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
