"""A rank's process: the real communicator, its actor, the engine and the stall clock.

What stands in for `rank.tree` is here. Each hop between the real threads is an event of its own.
"""

from collections import deque
from functools import partial

from actorcomm.cluster.heartbeat import StallClock
from actorcomm.comm.actor import CommunicatorActor, Submitted
from actorcomm.comm.engine import Engine
from actorcomm.comm.sequencer import Wiring
from actorcomm.comm.standing import Standing
from actorcomm.errors import ActorcommError, Disconnected, Drained
from actorcomm.protocol import messages
from actorcomm.rank.communicator import Communicator
from actorcomm.rank.holdings import Holdings
from actorcomm.telemetry.meter import Meter
from actorcomm.transports.fabric import Fabrics
from actorcomm.transports.library import LibraryChoice
from tests.simulator.agenda import Pipe, Process
from tests.simulator.script import run_script
from tests.simulator.transport import ModelTransport


class Crash(Exception):
    """An error in the user's code."""


class Rank(Process):
    is_supervised = False  # or it would take this process's SIGTERM

    def __init__(self, node, member):
        super().__init__(world := node.world)
        self.node, self.member, self.number = node, member, len(world.ranks)
        world.ranks.append(self)
        self.inbox, self._outbox = Pipe(self, self._hear), Pipe(node, node.hear_rank)
        self.engine = self.welcome = None
        self.bad_links = set()  # the ranks to which each new link of its own breaks
        self.view = 0  # the last one that it was given
        self.ending = None  # how its script ended: "finished", or an exception
        self.absence_s = 0.0  # which its script is about to spend elsewhere
        self.waits_since, self.is_leaving = None, False
        self._mailbox, self._mail, self._handling = deque(), None, None
        self._jobs = deque()  # of the worker, which keeps their order through the actor's restarts
        self._clock, self._workers = StallClock(world.op_timeout), _Workers(self)
        self.after(world.lag(world.start_s), node.hello, self)

    def __repr__(self):
        return f"rank {self.member.rank}.{self.member.incarnation}"

    def die(self, code):
        if not self.is_dead:
            self.is_dead = True
            self.world.moment("exits", self, code)
            self.node.after(self.world.lag(self.world.pipe_s), self.node.reap, self, code)

    def tell_node(self, message):
        self.world.moment(type(message).__name__, self, message)
        self._outbox.send(self, message)

    def channel_of(self, seating):
        [channel] = (each for each in self.engine.channels if seating.name.startswith(each._name))
        return channel

    def soon(self, action, *arguments):
        self.after(self.world.lag(self.world.thread_s), action, *arguments)

    def _hear(self, message):
        self.world.moment(type(message).__name__, self, message)
        match message:
            case messages.Welcome():
                self._connect(message)
            case messages.Rejected(reason):
                self._end(Disconnected(reason))
                self.die(1)
            case messages.Farewell():
                self._close()
            case _ if self.engine is not None:
                self._cast(message)

    def _connect(self, welcome):
        world, tell = self.world, self.tell_node
        fabrics = Fabrics(LibraryChoice("auto", lambda _: None), tell)
        ways = partial(ModelTransport, self), self._wake, tell, self._leave_soon, fabrics
        wiring = Wiring(*ways, Meter(lambda: 0.0))
        standing = Standing(self.member, welcome.members, world.on_failure == "shrink", tell)
        self.welcome, self.holdings = welcome, Holdings("auto")
        self.engine = Engine(standing, wiring, lambda *_: None, world.op_timeout)
        self._actor = CommunicatorActor(self.engine, self._workers, self._workers)
        self._script = run_script(self, Communicator(self))
        self.soon(self._run_script)
        self.after(self._clock.tick_s * world.rng.random(), self._tick)

    def _tick(self):
        for report in self._clock.tick(self.engine.observe_waits()):
            self.tell_node(report)
        self.after(self._clock.tick_s, self._tick)

    # The user's thread.

    def _run_script(self):
        self.waits_since = None
        if self.absence_s:
            self.after(self.absence_s, self._come_back)
            self.absence_s = 0.0
        elif self.ending is None:
            try:
                awaited = next(self._script)
            except StopIteration:
                self._end("finished")
            except (ActorcommError, Drained) as error:
                self._end(error)
            else:
                self._wait_for(awaited)

    def _come_back(self):
        self.world.oracle.has_come_back(self)
        self._run_script()

    def _wait_for(self, awaited):
        if isinstance(awaited, float):
            self.after(awaited, self._run_script)
        elif awaited._on_done(partial(self.soon, self._run_script)):
            self.waits_since = self.world.agenda.now
        else:
            self.soon(self._run_script)

    def crash(self):
        if self.engine is not None and self.ending is None:
            self._end(Crash())

    def _end(self, ending):
        self.ending = ending
        self.world.oracle.script_has_ended(self)
        if self.engine is not None:
            self._leave_soon(ending if isinstance(ending, Exception) else None)

    # The communicator actor.

    def restart_actor(self):
        """Its mail is lost, and the heartbeat sends the news again."""
        if self.engine is not None:
            news = [
                each for each in (self._mail, *self._mailbox) if isinstance(each, messages.News)
            ]
            self._actor = CommunicatorActor(self.engine, self._workers, self._workers)
            self._mailbox, self._mail, self._handling = deque(news), None, None
            self._mailbox.appendleft(Submitted(None))
            self.soon(self._take_mail)

    def _wake(self, queue):
        self._cast(Submitted(queue))

    def _cast(self, message):
        self._mailbox.append(message)
        if len(self._mailbox) == 1:
            self.soon(self._take_mail)

    def _take_mail(self):
        while self._mailbox and self._handling is None:
            self._mail = self._mailbox.popleft()
            self._handling = self._actor.handle(self._mail)
            self._go_on(self._handling, None)

    def _go_on(self, handling, value):
        try:
            self._jobs.append((handling, handling.send(value)))
        except StopIteration:
            self._mail = self._handling = None
        else:
            self.soon(self._work)

    def _work(self):
        handling, job = self._jobs.popleft()
        if isinstance(self._mail, messages.Install) and handling is self._handling:
            self.view = self._mail.view.number
        value = job()
        if handling is self._handling:
            self._go_on(handling, value)
            self._take_mail()

    # Leaving.

    def _leave_soon(self, cause):
        # A sequencer makes any exception a reason to leave. Here it would hide a bug.
        if not isinstance(cause, ActorcommError | Crash | None):
            raise cause
        self.soon(self._leave, cause)

    def _leave(self, cause):
        newest = self.engine.newest()
        if cause is None and newest and newest._on_done(partial(self._leave_soon, None)):
            return
        if not self.is_leaving:
            self.is_leaving, self._cause = True, cause
            self.engine.withdraw()
            self.soon(self._take_leave)

    def _take_leave(self):
        progress, standing = self.engine.report(), self.engine.standing
        view = standing.view.number if standing.view else 0
        error = self._cause and type(self._cause).__name__
        self.tell_node(messages.Leave(view, progress, standing.last_used_view, error))
        self.after(self.world.op_timeout, self._close)

    def _close(self):
        if self.ending is None:
            self._end(self._cause or Drained())
        self.soon(self.die, int(isinstance(self.ending, Exception)))


class _Workers:
    """Stands for the communicator's worker, and for its table of the groups' workers."""

    def __init__(self, rank):
        self.post = rank.soon

    def __contains__(self, channel):
        return True

    def __getitem__(self, channel):
        return self

    def run(self, job, *arguments):
        return _Job(job, *arguments)


class _Job(partial):
    def __await__(self):
        return (yield self)
