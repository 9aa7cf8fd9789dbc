"""The virtual clock, and threads of which exactly one runs at a time.

A *fiber* runs until it parks. It then runs the events that are due, and hands over to the next
fiber that is ready. The clock moves only when none is, so the order of all things is fixed.
"""

import ctypes
import heapq
import itertools
import math
import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from actorcomm.actors.platform import SIGNAL_CHECK_S, Action

PATIENCE_S = 1.0  # real time for a fiber to park or end, once the simulation has been stopped
MAX_INTERRUPTIONS = 5  # of one that does neither
MAX_REFUSALS = 1000  # how often a fiber may catch `Ended` and wait again


class Ended(BaseException):
    """Unwinds the threads that are left when a simulation is over."""


@dataclass(eq=False)
class Owner:
    """Fibers and events that stop together. `backlog` holds what fell due while they stood."""

    is_stopped: bool = False
    backlog: list[Action] = field(default_factory=list)


class Fiber:
    def __init__(self, owner: Owner, name: str, body: Callable[["Fiber"], None]) -> None:
        self.owner, self.is_parked, self.refusals = owner, False, 0
        self.thread = threading.Thread(target=body, args=(self,), name=name, daemon=True)
        self.gate = threading.Lock()
        self.gate.acquire()

    def proceed(self) -> None:
        self.thread.start() if self.thread.ident is None else self.gate.release()


@dataclass(slots=True)
class _Event:
    action: Action | None  # None once it is cancelled
    owner: Owner | None


class Scheduler:
    def __init__(self, time_limit: float) -> None:
        self.now, self._time_limit = 0.0, time_limit
        self.is_over = False
        self.running: Fiber | None = None
        self._fibers: dict[Fiber, None] = {}  # that have not ended, oldest first
        self._ended: list[threading.Thread] = []
        self._ready: deque[Fiber] = deque()
        self._events: list[tuple[float, int, _Event]] = []
        self._serials = itertools.count()
        self._failure: BaseException | None = None
        self._is_unwinding = False
        self._stood_still = threading.Event()

    def at(self, when: float, action: Action, owner: Owner | None = None) -> _Event:
        """The action must not park, and may run on any fiber's thread."""
        event = _Event(action, owner)
        heapq.heappush(self._events, (max(when, self.now), next(self._serials), event))
        return event

    def spawn(self, owner: Owner, name: str, body: Action) -> Fiber:
        if self._is_unwinding:
            raise Ended
        fiber = Fiber(owner, name, partial(self._live, body))
        self._fibers[fiber] = None
        self._ready.append(fiber)
        return fiber

    def park(self, seconds: float = math.inf) -> None:
        """Let others run, until `wake` or for this long."""
        fiber = self.running
        assert fiber is not None
        if not self._is_unwinding:
            fiber.is_parked = True
            alarm = None
            if seconds < math.inf:
                alarm = self.at(self.now + seconds, partial(self.wake, fiber))
            if not self._hand_over(fiber):
                fiber.gate.acquire()
            if alarm is not None:
                alarm.action = None
        if self._is_unwinding:
            fiber.refusals += 1
            if fiber.refusals > MAX_REFUSALS:
                threading.Event().wait()
            raise Ended

    def wake(self, fiber: Fiber) -> None:
        if fiber.is_parked:
            fiber.is_parked = False
            self._ready.append(fiber)

    def resume(self, owner: Owner) -> None:
        backlog, owner.backlog, owner.is_stopped = owner.backlog, [], False
        for action in backlog:
            self.at(self.now, action, owner)

    def run(self) -> None:
        """Until `is_over` is set, nothing is left to happen, or the time limit has come."""
        first = threading.Thread(target=self._hand_over, args=(None,), daemon=True)
        try:
            first.start()
            while not self._stood_still.wait(SIGNAL_CHECK_S):
                pass
        finally:
            self.is_over = True
            if first.ident is not None:
                self._insist(self._stood_still.wait)
                first.join(PATIENCE_S)
        if self._failure is not None:
            raise self._failure

    def unwind(self) -> None:
        """End all fibers, one at a time. The newest go first, since they may hold locks."""
        self._is_unwinding = True
        for fiber in reversed(list(self._fibers)):
            self.running = fiber
            try:
                fiber.proceed()
            except RuntimeError:  # It never had a thread, and the system has none to give.
                continue
            if not self._insist(partial(_has_ended, fiber.thread)):
                why = "it does not let a BaseException end it"
                message = f"the thread {fiber.thread.name!r} outlives the simulation: {why}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        for thread in self._ended:
            thread.join()
        self._events.clear()

    def _insist(self, wait: Callable[[float], bool]) -> bool:
        """Wait for the running fiber, and break into code that never parks."""
        for _ in range(MAX_INTERRUPTIONS):
            if wait(PATIENCE_S):
                return True
            if (fiber := self.running) is not None and fiber.thread.ident is not None:
                thread = ctypes.c_ulong(fiber.thread.ident)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Ended))
        return False

    def _live(self, body: Action, fiber: Fiber) -> None:
        try:
            body()
        except BaseException as error:
            if not self.is_over:
                self._failure, self.is_over = error, True
        del self._fibers[fiber]
        if not self._is_unwinding:
            self._ended = [*filter(threading.Thread.is_alive, self._ended), fiber.thread]
            self._hand_over(None)

    def _hand_over(self, current: Fiber | None) -> bool:
        """True if it is the current fiber's turn again."""
        try:
            self.running = following = self._next_fiber()
            if following is not None:
                if following is not current:
                    following.proceed()
                return following is current
        except BaseException as error:
            self._failure = error
        self.running, self.is_over = None, True
        self._stood_still.set()
        return False

    def _next_fiber(self) -> Fiber | None:
        ready, events = self._ready, self._events
        while not self.is_over:
            if ready:
                fiber = ready.popleft()
                if not fiber.owner.is_stopped:
                    return fiber
                fiber.owner.backlog.append(partial(ready.append, fiber))
            elif events and events[0][0] <= self._time_limit:
                when, _, event = heapq.heappop(events)
                if event.action is not None:
                    self.now = when
                    if event.owner is not None and event.owner.is_stopped:
                        event.owner.backlog.append(event.action)
                    else:
                        event.action()
            else:
                break
        return None


def _has_ended(thread: threading.Thread, seconds: float) -> bool:
    thread.join(seconds)
    return not thread.is_alive()
