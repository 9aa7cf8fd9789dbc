"""The job as a child of the node's tree.

That child only stands for it. The job's control runs on the node's own loop, where no actor of
the user's can hold it up.
"""

import asyncio
import concurrent.futures
import signal
from collections.abc import Callable
from typing import Any

from actorcomm.actors import Actor, Child, Reason, Ref, Supervisor
from actorcomm.actors.child import Restart
from actorcomm.actors.inbox import soon
from actorcomm.cluster.gate import Gate
from actorcomm.cluster.secret import Keys
from actorcomm.errors import ActorDied
from actorcomm.node.console import Console
from actorcomm.node.delegate import Delegate
from actorcomm.node.options import NodeOptions
from actorcomm.node.participant import Again, Participant
from actorcomm.node.process import Starter
from actorcomm.node.roster import Roster
from actorcomm.node.tally import Tally
from actorcomm.node.trace_desk import TraceDesk
from actorcomm.protocol.events import Interrupted
from actorcomm.protocol.joining import Address
from actorcomm.protocol.orders import End

WIND_UP_S = 10.0  # after the ranks' own time to stop, for the nodes to take their last orders


class Run:
    """One run of the job. Only `ended` may be used from other threads than the node's own."""

    def __init__(self) -> None:
        self.ended: concurrent.futures.Future[End] = concurrent.futures.Future()
        self.ended.set_running_or_notify_cancel()
        self.signals: list[int] = []
        self.participant: Ref[Any] | None = None

    def interrupt(self, number: int) -> None:
        """The ranks get that signal, and the second time SIGKILL."""
        self.signals.append(number)
        if self.participant is not None:
            self.participant.cast(Interrupted(number))


class JobRunner:
    """Runs the job each time that its child starts, one run after another."""

    def __init__(self, options: NodeOptions, console: Console, start: Starter) -> None:
        self.options, self._console, self._start = options, console, start
        self.tally = Tally()
        self.roster: Roster | None = None  # of the newest run
        self.delegate: Delegate | None = None  # likewise
        self.end: End | None = None  # of the newest run, with the words that are still to be said
        self.stopping_with: int | None = None  # the signal for the ranks, once the node stops
        self.was_cut_short = False  # whether a run was going on then
        self._runs: dict[asyncio.Task[None], Run] = {}
        self._peers: list[Address] = []
        self._turn = asyncio.Lock()

    def child(
        self,
        path: str,
        restart: Restart | None = None,
        significant: bool | None = None,
        **options: Any,
    ) -> Child:
        """By default it is restarted only along with its siblings, and its end is the node's."""
        self.path, self._restart, self._ends_node = path, restart, significant is None
        return Child(
            path.rpartition("/")[2],
            Job,
            kwargs={"runner": self},
            restart=restart or "transient",
            significant=bool(significant),
            shutdown=self.options.drain_grace + WIND_UP_S,
            **options,
        )

    def open(
        self, keys: Keys, gate: Gate, end_node: Callable[[BaseException | None], None]
    ) -> None:
        """On the node's own loop, before the tree starts. `gate` serves the node's actors."""
        self._keys, self._end_node, self._on_line = keys, end_node, gate.on_line
        self._gate = gate if self.options.listen else None
        self.loop = asyncio.get_running_loop()
        if self._gate is not None:
            gate.answer = gate.own_answer
        self.traces = TraceDesk(keys.secret, self._other_gates, self._console.warn)
        if self.options.trace is not None:
            self.traces.open(self.options.trace)

    @property
    def is_running(self) -> bool:
        return bool(self._runs)

    def is_failure(self, end: End) -> bool:
        """To the child's supervisor, which restarts a transient child after one."""
        return end.code != 0 and self._restart is not None

    def begin(self, run: Run) -> None:
        task = asyncio.create_task(self._run(run))
        self._runs[task] = run
        task.add_done_callback(self._runs.pop)

    def stop(self, run: Run) -> None:
        if not run.signals:
            run.interrupt(self.stopping_with or int(signal.SIGTERM))

    def kill(self, run: Run) -> None:
        self.stop(run)
        run.interrupt(run.signals[0])

    async def close(self, kill: bool) -> None:
        """End what the tree has left running."""
        for run in self._runs.values():
            (self.kill if kill else self.stop)(run)
        if self._runs:
            await asyncio.wait(self._runs)

    async def _run(self, run: Run) -> None:
        async with self._turn:
            self.roster = self.delegate = self.end = None
            try:
                end = self.end = await self._take_part(run)
            except Exception as error:  # Its ranks and peers are in an unknown state.
                self._end_node(error)
                run.ended.set_result(End(1))
                return
            self.was_cut_short = self.stopping_with is not None
            if run.signals:  # Its code says only that it was stopped from here.
                self.end = End(0, end.last_words)
            is_due_again = self._restart == "permanent" or (
                self._restart == "transient" and end.code != 0
            )
            if self._ends_node and not run.signals and not is_due_again:
                self._end_node(None)
            elif self.stopping_with is None:
                await asyncio.to_thread(self._console.drain, patient=False)
                for line in (*end.last_words, f"job {self.path!r} ended with code {end.code}"):
                    self._console.say(line)
                self.end = End(self.end.code)
            run.ended.set_result(end)

    async def _take_part(self, run: Run) -> End:
        end: End | Again = Again(was_evicted=False)
        while isinstance(end, Again):
            end = await self._take_one_part(run, end.was_evicted)
        return end

    async def _take_one_part(self, run: Run, was_evicted: bool) -> End | Again:
        ended: asyncio.Future[End | Again | Reason] = self.loop.create_future()
        kwargs = {
            "options": self.options,
            "peers": self._peers,
            "was_evicted": was_evicted,
            "keys": self._keys,
            "gate": self._gate,
            "console": self._console,
            "start": self._start,
            "on_line": self._on_line,
            "traces": self.traces,
            "tally": self.tally,
            "on_seated": self._take_seat,
            "on_end": ended.set_result,
        }
        async with Supervisor(
            [Child("job", Participant, kwargs=kwargs, restart="temporary")]
        ) as top:
            run.participant = top["job"]
            for number in run.signals:
                run.participant.cast(Interrupted(number))
            end = await ended
            run.participant = None
        if isinstance(end, End | Again):
            return end
        raise ActorDied("job", end, delivered=True) if isinstance(end, str) else end

    def _take_seat(self, roster: Roster, delegate: Delegate) -> None:
        self.roster, self.delegate = roster, delegate
        self.traces.look_now()

    def _other_gates(self) -> dict[int, Address]:
        return self.delegate.other_gates() if self.delegate and self.is_running else {}


class Job(Actor[object]):
    """Lives as long as one run. Its stop is the ranks' orderly one, and its kill theirs."""

    def __init__(self, runner: JobRunner) -> None:
        self._runner, self._run = runner, Run()

    async def on_start(self) -> None:
        soon(self._runner.loop, self._runner.begin, self._run)
        self.spawn(self._end_with_run())

    async def on_stop(self, reason: Reason) -> None:
        soon(self._runner.loop, self._runner.stop, self._run)
        await asyncio.wrap_future(self._run.ended)

    def _ac_on_exit(self) -> None:
        soon(self._runner.loop, self._runner.kill, self._run)

    async def _end_with_run(self) -> None:
        end = await asyncio.wrap_future(self._run.ended)
        is_failure = self._runner.is_failure(end)
        self.stop(f"the job failed with code {end.code}" if is_failure else "normal")
