"""The transport that runs schedules: in a host's shared memory, over links, or both."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Protocol

from actorcomm.arrays.loops import DONE, PAUSED
from actorcomm.protocol.messages import Progress
from actorcomm.schedules.pattern import Pattern
from actorcomm.transports.base import Attempt, Exchange, Move, Outcome
from actorcomm.transports.linked import LinkStages
from actorcomm.transports.shm import HostStages
from actorcomm.transports.stage import Stage

WORKER_PATIENCE_NS = 10_000_000_000


class Runner(Protocol):
    """What runs programs. `arrays.loops.Lane` documents it."""

    @property
    def finished(self) -> int: ...
    @property
    def in_progress(self) -> bool: ...
    @property
    def held(self) -> bool: ...
    @property
    def met_ns(self) -> int: ...
    def run(self, program: bytes, patience_ns: int, /, *regions: object) -> int: ...
    def halt(self) -> None: ...


class Links(Protocol):
    """Gives the runner its links."""

    @property
    def moved(self) -> int:
        """Bytes so far, on all of them."""

    @property
    def severed(self) -> list[int]: ...

    def connect(self, peers: Set[int]) -> bool:
        """Wait until there is a link to each of these members. False once halted."""

    def halt(self) -> None: ...


@dataclass(slots=True)
class _Run:
    number: int
    stage: Stage
    exchange: Exchange


class ScheduledTransport:
    """Implements `Transport`. With `host`, headers and `auto` go through its shared memory.

    An exchange starts with one cached program, which assumes that all claims will be the same.
    When they are not, it pauses after the greeting, and the rest is planned from the headers.
    """

    def __init__(
        self,
        peers: list[int],
        runner: Runner,
        links: Links,
        linked: LinkStages,
        host: HostStages | None = None,
        caller_patience_ns: int = 0,
    ) -> None:
        self._peers, self._runner, self._links = peers, runner, links
        self._linked, self._host, self._greeter = linked, host, host or linked
        self._caller_patience_ns = caller_patience_ns
        self._run: _Run | None = None
        self._halted = False
        self._moved_when_asked = 0
        self.is_local = host is not None

    @property
    def in_progress(self) -> bool:
        return self._runner.in_progress

    @property
    def met_ns(self) -> int:
        return self._runner.met_ns

    def bind(self, header: bytes, pattern: Pattern) -> Attempt | None:
        assert self._host is not None
        return self._host.bind(header, pattern, self._caller_patience_ns)

    def attempt(self, exchange: Exchange) -> Outcome | None:
        host, move = self._host, exchange.move
        assert host is not None
        if move is not None and not host.is_small(move.pattern):
            return None
        lane, stage = host.segment.lane, host.first(exchange)
        try:
            run = self._run = _Run(lane.finished, stage, exchange)
            status = lane.run_briefly(stage.code, self._caller_patience_ns, *stage.regions)
            if status == PAUSED and host.is_small((plan := self._decide(exchange)).pattern):
                stage = run.stage = host.rest(plan)
                status = lane.run_briefly(stage.code, self._caller_patience_ns, *stage.regions)
        except BaseException:
            if not lane.in_progress:  # A Ctrl-C came before the start, or after the end.
                self._run = None
            raise
        return self._conclude(stage) if status == DONE else None

    def complete(self, exchange: Exchange) -> Outcome | None:
        runner, run = self._runner, self._run
        if run is None or run.number != runner.finished:
            run = self._run = _Run(runner.finished, self._greeter.first(exchange), exchange)
        while True:
            halted, stage = self._halted, run.stage
            if stage.peers and not self._links.connect(stage.peers):
                return None
            status = runner.run(stage.code, WORKER_PATIENCE_NS, *stage.regions)
            if status == DONE:
                return self._conclude(stage)
            if status == PAUSED:
                run.stage = self._rest(self._decide(run.exchange))
            elif halted:
                return None

    def halt(self) -> None:
        self._halted = True
        self._runner.halt()
        self._links.halt()

    def progress(self) -> Progress:
        finished = self._runner.finished
        return Progress(finished, finished + self._runner.held)

    def roll_forward(self) -> Outcome:
        run = self._run
        assert run is not None
        if run.stage.peers is not None:  # Only the closing is left, and that has no more to say.
            return self._conclude(run.stage)
        assert self._host is not None
        self._host.segment.lane.allow_commit()
        outcome = self.complete(run.exchange)
        assert outcome is not None
        return outcome

    def absent(self) -> list[int]:
        run, moved = self._run, self._links.moved
        if run is None or run.stage.peers is None:
            return [] if self._host is None else self._host.segment.lane.behind()
        before, self._moved_when_asked = self._moved_when_asked, moved
        return self._peers if moved == before else []

    def severed(self) -> list[int]:
        return self._links.severed

    def release(self) -> None:
        if self._host is not None:
            self._host.segment.release()

    def _decide(self, exchange: Exchange) -> Move:
        """A member may have paused only to open a link, while the others have gone straight on."""
        claims_agree, texts = self._greeter.headers()
        return exchange.move if claims_agree and exchange.move else exchange.plan(texts)

    def _rest(self, move: Move) -> Stage:
        if self._host is not None and self._host.takes(move.pattern):
            return self._host.rest(move)
        return self._linked.rest(move)

    def _conclude(self, stage: Stage) -> Outcome:
        assert stage.conclude is not None
        self._run = None
        return stage.conclude()
