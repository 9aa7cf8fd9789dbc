"""Virtual time, and the processes that it runs."""

import heapq
import itertools

MAX_EVENTS = 100_000  # Past this, it is going round in circles.


class Process:
    """What is due while it is paused happens afterwards, in the same order."""

    is_dead = False
    is_harmed = False  # A fault has given the job the right to go on without it.

    def __init__(self, world):
        self.world, self.pauses, self.backlog = world, 0, []

    def after(self, seconds, action, *arguments):
        agenda = self.world.agenda
        heapq.heappush(
            agenda.entries, (agenda.now + seconds, next(agenda.serials), self, action, arguments)
        )

    def pause(self, seconds):
        self.pauses += 1
        self.world.after(seconds, self._resume)

    def _resume(self):
        self.pauses -= 1
        backlog, self.backlog = self.backlog, []
        for action, arguments in backlog:
            self.after(0, action, *arguments)


class Agenda:
    def __init__(self):
        self.now, self.entries, self.serials = 0.0, [], itertools.count()
        self.deadline = 0.0

    def run(self):
        """False if the deadline comes before all processes have ended."""
        entries = self.entries
        for _ in range(MAX_EVENTS):
            if not entries:
                return True
            self.now, _, process, action, arguments = heapq.heappop(entries)
            if process.is_dead:
                continue
            if self.now > self.deadline:
                return False
            if process.pauses:
                process.backlog.append((action, arguments))
            else:
                action(*arguments)
        return False


class Pipe:
    """Delays what goes to a process, and keeps its order."""

    def __init__(self, receiver, take):
        self._receiver, self._take, self._last = receiver, take, 0.0

    def send(self, *message):
        world = self._receiver.world
        now = world.agenda.now
        self._last = max(self._last + 1e-7, now + world.lag(world.pipe_s))
        self._receiver.after(self._last - now, self._take, *message)
