"""Stands in for all nodes: it feeds the real `Job` events, and carries out its actions."""

import math
import random
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from actorcomm.actors.platform import Action
from actorcomm.protocol import actions, messages
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import Member, Terms
from actorcomm.testing.fabric import Fabric, Stream
from actorcomm.testing.process import Process
from actorcomm.testing.scheduler import Scheduler

START_S = 0.1  # how long a replacement's process takes to start
MAX_JITTER = 4.0  # A control message takes up to this many latencies, so seeds differ in order.

Listener = Callable[[messages.ToRank], None]


class Node:
    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        fabric: Fabric,
        rng: random.Random,
        main: Callable[[Process], None],
        after_exit: Action,
    ) -> None:
        self.job, self._scheduler, self._fabric, self._rng = job, scheduler, fabric, rng
        self._main, self._after_exit = main, after_exit
        self.log: list[str] = []
        self.processes: dict[Member, Process] = {}
        self.newest: dict[int, Process] = {}  # of each rank
        self.views: dict[tuple[int, int], dict[object, Stream]] = defaultdict(dict)
        self._listeners: dict[Process, Listener] = {}
        self._failure_timeouts: dict[Process, float] = {}  # from a Hello to its Leave
        self._freezes: dict[Process, tuple[float, float]] = {}  # since and until when
        self._last_due: dict[tuple[Process, bool], float] = defaultdict(float)

    def start(self) -> None:
        self._obey(self.job.start())

    def hello(self, process: Process, terms: Terms, timeout: float, listener: Listener) -> None:
        def greet() -> None:
            if (objection := self.job.objection(process.member, terms)) is not None:
                self._pass(process, partial(listener, messages.Rejected(objection)), up=False)
                return
            self._listeners[process], self._failure_timeouts[process] = listener, timeout
            self._watch(process)
            self._obey(self.job.connect(process.member, terms))

        self._pass(process, greet, up=True)

    def tell(self, process: Process, message: messages.ToNode) -> None:
        def hear() -> None:
            if isinstance(message, messages.Leave):
                self._failure_timeouts.pop(process, None)
            self._obey(self.job.receive(process.member, message))

        self._pass(process, hear, up=True)

    def exit(self, process: Process, code: int) -> None:
        def notice() -> None:
            self._obey(self.job.exited(process.member, code))
            self._after_exit()

        if not process.has_exited:
            process.has_exited = process.owner.is_stopped = True
            self._pass(process, notice, up=True)

    def kill(self, process: Process) -> None:
        if not process.has_exited:
            process.is_killed, process.loses_bytes = True, self._rng.random() < 0.5
            self.exit(process, -signal.SIGKILL)

    def freeze(self, process: Process, seconds: float) -> None:
        def thaw() -> None:
            if not process.has_exited and self._freezes.get(process, (0, math.inf))[1] <= end:
                del self._freezes[process]
                self._scheduler.resume(process.owner)

        now = self._scheduler.now
        since, until = self._freezes.get(process, (now, now))
        end = now + seconds
        process.owner.is_stopped, self._freezes[process] = True, (since, max(until, end))
        self._scheduler.at(end, thaw)
        self._watch(process)

    def _watch(self, process: Process) -> None:
        def check() -> None:
            is_silent = self._freezes.get(process, (None,))[0] == since
            if is_silent and process in self._failure_timeouts:
                cause = f"was removed for giving no sign of life for {timeout:g} s"
                self._obey(self.job.condemn(process.member, f"{cause} (failure_timeout)"))

        if process in self._freezes and process in self._failure_timeouts:
            since, timeout = self._freezes[process][0], self._failure_timeouts[process]
            self._scheduler.at(since + timeout, check)

    def _pass(self, process: Process, action: Action, up: bool) -> None:
        """Over a rank's control link, which keeps its order. Node 0 decides for all."""
        latency_s = self._fabric.link(process.node, process.node).latency
        if process.node:
            latency_s += self._fabric.link(0, process.node).latency
        due = self._scheduler.now + latency_s * self._rng.uniform(1, MAX_JITTER)
        due = self._last_due[process, up] = max(due, self._last_due[process, up])
        self._scheduler.at(due, action)

    def _obey(self, orders: Iterable[actions.Action]) -> None:
        for order in orders:
            match order:
                case actions.Send(member, message):
                    process = self.processes[member]
                    if not process.has_exited and process in self._listeners:
                        self._pass(process, partial(self._listeners[process], message), up=False)
                case actions.Spawn(member):
                    self._spawn(member)
                case actions.Kill(member):
                    process = self.processes[member]
                    self._pass(process, partial(self.kill, process), up=False)
                case actions.Say(text):
                    self.log.append(text)
                case actions.Retire(session, view):
                    self.views.pop((session, view), None)

    def _spawn(self, member: Member) -> None:
        process = Process(member, self.job.nodes[member.rank], self._scheduler)
        self.processes[member] = self.newest[member.rank] = process

        def start() -> None:
            process.main = process.spawn("main", partial(self._main, process))

        delay_s = START_S if member.incarnation else 0
        self._scheduler.at(self._scheduler.now + delay_s, start, process.owner)
