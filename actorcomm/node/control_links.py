"""The control links of a node's own ranks: who is let in, what they say, and who falls silent."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

from actorcomm.cluster import liveness
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.switchboard import Switchboard
from actorcomm.node.fuse import Spawn, fused
from actorcomm.node.process import Process
from actorcomm.node.roster import Roster
from actorcomm.node.trace_desk import TraceDesk
from actorcomm.protocol import events, messages
from actorcomm.protocol.messages import Member


class ControlLinks:
    """`job` is what the ranks' tickets call it, and `processes` are the living ones at any time."""

    def __init__(
        self,
        job: str,
        keys: Keys,
        ranks: int,
        processes: Mapping[Member, Process],
        traces: TraceDesk,
        report: Callable[[events.Event], None],
        spawn: Spawn,
    ) -> None:
        self._job, self._keys, self._processes = job, keys, processes
        self._traces, self._report = traces, report
        self._switchboard = Switchboard(keys, ranks, fused(self._take_call, spawn))
        self._call_numbers = itertools.count()
        self._unanswered: dict[int, tuple[bytes, messages.Hello]] = {}
        self._callers: dict[Member, bytes] = {}
        self._members: dict[bytes, Member] = {}
        self._watches: dict[Member, liveness.Watch] = {}
        self._cut_off: messages.CutOff | None = None
        self._doomed: set[Member] = set()  # They were running when the node was cut off.
        self.endpoint = self._switchboard.endpoint
        self.roster = Roster(self.send, report)

    def send(self, member: Member, message: messages.ToRank) -> None:
        if member in self._callers:
            self._switchboard.send(self._callers[member], message)

    def accept(self, call: int) -> None:
        caller, hello = self._unanswered.pop(call)
        member = hello.member
        if member in self._processes:  # It may have exited while its call was on the way.
            self._hang_up(member)
            self._callers[member], self._members[caller] = caller, member
            self.roster.note_message(member, hello)
            pid = self._processes[member].pid
            self._traces.tracer.attend(member, pid, partial(self.send, member))
            self._watch(hello)

    def reject(self, call: int, reason: str) -> None:
        self._switchboard.send(self._unanswered.pop(call)[0], messages.Rejected(reason))

    def forget(self, member: Member) -> None:
        """Its process has exited."""
        self._traces.tracer.drop(member)
        self._stop_watching(member)
        self._hang_up(member)
        self._doomed.discard(member)

    def cut_off(self, news: messages.CutOff) -> None:
        self._cut_off, self._doomed = news, set(self._processes)
        for member in self._processes:
            self.send(member, news)
        for caller, _ in self._unanswered.values():
            self._switchboard.send(caller, messages.Rejected(news.why))

    def close(self) -> None:
        for member in self._processes:
            self._traces.tracer.drop(member)
        for watch in self._watches.values():
            watch.close()
        self._switchboard.close()

    def _take_call(self, caller: bytes, message: messages.ToNode) -> None:
        if isinstance(message, messages.Hello):
            self._greet(caller, message)
        elif (member := self._members.get(caller)) is not None:
            self._hear(member, message)

    def _greet(self, caller: bytes, hello: messages.Hello) -> None:
        if hello.version != messages.PROTOCOL_VERSION:
            objection = "it runs another version of actorcomm; install the node's"
        elif hello.job != self._job:
            objection = "it belongs to another job, whose node has ended"
        elif self._cut_off is not None and hello.member in self._doomed:
            objection = self._cut_off.why
        else:
            call = next(self._call_numbers)
            self._unanswered[call] = caller, hello
            self._report(events.Calling(call, hello.member, hello.terms, hello.failure_timeout))
            return
        self._switchboard.send(caller, messages.Rejected(objection))

    def _hear(self, member: Member, message: messages.ToNode) -> None:
        self.roster.note_message(member, message)
        if isinstance(message, messages.Leave):
            self._stop_watching(member)
            self._traces.tracer.drop(member)
            if member in self._doomed:  # No view change will answer it.
                self.send(member, messages.Farewell())
        if isinstance(message, messages.Finding):
            self.roster.settle(message)
        elif isinstance(message, messages.Profile):
            self._traces.hear(member, message)
        elif not isinstance(message, messages.Reading):
            self._report(events.Heard(member, message))

    def _hang_up(self, member: Member) -> None:
        self._members.pop(self._callers.pop(member, b""), None)

    def _watch(self, hello: messages.Hello) -> None:
        member, port, timeout = hello.member, hello.liveness_port, hello.failure_timeout
        self._stop_watching(member)
        report = partial(self._report, events.Silent(member, timeout))
        context = self._switchboard.context
        self._watches[member] = liveness.Watch(context, self._keys, port, timeout, report)

    def _stop_watching(self, member: Member) -> None:
        if (watch := self._watches.pop(member, None)) is not None:
            watch.close()
