"""The life of a job's processes: who is replaced, who is removed, and how the job ends."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from actorcomm.errors import name_ranks
from actorcomm.protocol import messages
from actorcomm.protocol.actions import Action, Kill, Say, Send, Spawn, Terminate
from actorcomm.protocol.chronicle import DRAINED
from actorcomm.protocol.failures import Failure, Session, describe_exit, without_old_ones
from actorcomm.protocol.membership import Membership
from actorcomm.protocol.messages import LEFT, MAX_RETRIES, Member, NoHolder, Terms
from actorcomm.protocol.orders import Attempt


@dataclass
class _Process:
    session: Session
    is_newcomer: bool = False  # a replacement, or a rank of a node that joined late
    connected: bool = False
    has_left: bool = False
    drained_in: int = 0  # the view, if that is how it has left
    dismissed: bool = False  # the node is ending it, since it is no longer needed
    condemned_for: str | None = None
    failure: Failure | None = None


@dataclass
class Job:
    """Decides for all ranks. Each is replaced at most `restarts` times, on the node that had it."""

    size: int
    restarts: int
    nodes: list[int] = field(default_factory=list)  # each rank's node; by default all are on node 0
    floor: int = 0  # --min-ranks
    attempt: Attempt = field(default_factory=Attempt)
    failures: list[Failure] = field(default_factory=list)  # in the order in which they happened
    stopping: bool = False
    _processes: dict[Member, _Process] = field(default_factory=dict)
    _sessions: dict[int, Session] = field(default_factory=dict)
    _restarts_used: Counter[int] = field(default_factory=Counter)
    _closed_nodes: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.nodes = list(self.nodes) or [0] * self.size

    @property
    def can_admit(self) -> bool:
        """Whether any member is left to let a newcomer in."""
        return bool(self._newest_session().membership.remaining)

    @property
    def is_waiting(self) -> bool:
        """For enough ranks to go on with."""
        return self._newest_session().membership.awaited_door is not None

    @property
    def has_drained(self) -> bool:
        """Whether its members have gone so, and none has come to the script's end."""
        return not self.can_admit and self._newest_session().membership.departures == {DRAINED}

    @property
    def heals_in_place(self) -> bool:
        """Whether a newcomer could take the state from a member."""
        return self._newest_session().stateful

    @property
    def is_beyond_healing(self) -> bool:
        """Whether a rank has failed whose place no newcomer could take."""
        return any(each.code and not each.session.stateful for each in self.failures)

    @property
    def is_unconnected(self) -> bool:
        """Whether no rank has called `connect()`, so that none hears of a failure from us."""
        return all(session.terms is None for session in self._sessions.values())

    @property
    def next_attempt(self) -> Attempt:
        number, incarnation, _ = self.attempt
        incarnation += max(self._restarts_used.values(), default=0)
        return Attempt(number + 1, incarnation + 1, max(self._sessions) + 1)

    @property
    def process_count(self) -> int:
        return len(self._processes)

    @property
    def ended(self) -> bool:
        return not self._processes

    @property
    def exit_code(self) -> int:
        code = next((failure.code for failure in self.failures if not failure.forgiven), 0) or 0
        return 128 - code if code < 0 else code

    def start(self) -> list[Action]:
        founders = [self._member(rank) for rank in range(self.size)]
        session = self._open_session(self.attempt.session, founders)
        self._processes = {member: _Process(session) for member in founders}
        return [Spawn(member) for member in founders]

    def add_ranks(self, node: int, count: int) -> list[Action]:
        """Start more ranks, which come in as replacements do. It needs `can_admit`."""
        newcomers = [self._member(self.size + place) for place in range(count)]
        self.size += count
        self.nodes += [node] * count
        session = self._newest_session()
        for member in newcomers:
            self._processes[member] = _Process(session, is_newcomer=True)
        return [*map(Spawn, newcomers), *session.membership.expect(newcomers)]

    def abandon(self) -> list[Action]:
        """Stop all ranks. How they end is then no failure of theirs."""
        self.stopping = True
        for failure in self.failures:
            failure.crashed = True  # Whoever went on without it has not come to the end.
        for process in self._processes.values():
            process.dismissed |= process.failure is None
        return [Terminate(m, each.failure is not None) for m, each in self._processes.items()]

    def has_processes_on(self, node: int) -> bool:
        return any(self.nodes[member.rank] == node for member in self._processes)

    def close_node(self, node: int) -> None:
        """The node is stopping its ranks. They count as killed, and are not replaced."""
        self._closed_nodes.add(node)

    def lose_node(self, node: int) -> list[Action]:
        """The node has gone, and its ranks have died with it."""
        self.close_node(node)
        actions: list[Action] = []
        lost = [member for member in self._processes if self.nodes[member.rank] == node]
        for member in lost:
            self.condemn(member, f"was lost with node {node}")
        for member in lost:
            actions += self.exited(member, -signal.SIGKILL)
        return actions

    def objection(self, member: Member, terms: Terms) -> str | None:
        """Why this process may not connect, if there is a reason."""
        process = self._processes.get(member)
        if process is None:
            return f"rank {member.rank} has ended, and this process is not its replacement"
        if process.connected:
            return f"rank {member.rank} is already connected; share that communicator"
        agreed = self._session_to_join(process).terms or terms
        if terms.is_native != agreed.is_native:
            lacking = "another rank" if terms.is_native else f"rank {member.rank}"
            return (
                f"{lacking} has actorcomm without its C extension, and others have it with. "
                "Install it with a C compiler on every host; `actorcomm doctor` checks one."
            )
        for option, here, there in zip(terms._fields, terms, agreed, strict=True):
            if here != there:
                return f"{option} is {here!r} here but {there!r} on another rank; use one"
        return None

    def why_irreplaceable(self, member: Member) -> str | None:
        """Why no replacement would follow if this process were killed now, if none would."""
        process = self._processes.get(member)
        if process is None or process.has_left:
            return "it has left the job"
        if self.stopping or self.nodes[member.rank] in self._closed_nodes:
            return "it is being stopped"
        if not process.session.stateful:
            return "the job has passed no state to sync(), so a replacement could not catch up"
        if self._restarts_used[member.rank] >= self.restarts:
            return f"it has used up its restarts, which are {self.restarts}"
        others = (self._processes[m] for m in process.session.membership.remaining if m != member)
        if all(other.condemned_for is not None for other in others):
            return "no other rank holds the job's state"
        return None

    def connect(self, member: Member, terms: Terms) -> list[Action]:
        process = self._processes[member]
        if process.failure is not None:  # It caught the exception that it left with.
            self.failures.remove(process.failure)
        session = self._session_to_join(process)
        if session is not process.session:  # Connecting again is going on, too.
            process.session.last_used_view = process.session.membership.view.number
        session.terms = terms
        process.session, process.failure = session, None
        process.connected, process.has_left, process.drained_in = True, False, 0
        self._forget_finished_sessions()
        return session.membership.join(member)

    def receive(self, member: Member, message: messages.ToNode) -> list[Action]:
        process = self._processes.get(member)
        if process is None or not process.connected:
            return []
        session = process.session
        match message:
            case messages.Report(view, progress):
                return session.membership.report(member, view, progress) + self._replace()
            case messages.Break(view):
                return session.membership.break_off(view)
            case _ if isinstance(message, messages.Trouble) and process.condemned_for is not None:
                pass  # Or two ranks that wait for each other would both be removed.
            case messages.Arrived(view, group, exchange) if view == session.stalls.view:
                session.stalls.arrive(member, group, exchange)
            case messages.Knock(door):
                return session.membership.knock(member, door)
            case messages.Admit(view, door):
                session.stateful = True
                return session.membership.admit(view, door) + self._replace()
            case messages.Stateful():
                session.stateful = True
                return self._replace()
            case messages.Draining():
                return session.membership.drain(member)
            case messages.Resumed():
                return session.membership.resume(message)
            case messages.Severed():
                return self._severed(member, session.membership, message)
            case messages.Stalled():
                return self._stalled(member, session, message)
            case messages.Note():
                return session.membership.pass_on(message)
            case messages.Wedged():
                return self._wedged(member, session.membership, message)
            case messages.Leave():
                return self._leave(member, process, message)
        return []

    def condemn(self, member: Member, cause: str) -> list[Action]:
        """Kill a rank. It is removed only once it has exited, so its death is always certain."""
        process = self._processes.get(member)
        if process is None or process.condemned_for is not None:
            return []
        process.condemned_for = cause
        process.session.stalls.forget(member)
        return [Kill(member)]

    def exited(self, member: Member, code: int) -> list[Action]:
        process = self._processes.pop(member)
        session, cause = process.session, process.condemned_for or describe_exit(code)
        actions: list[Action] = []
        if code != 0 and not process.dismissed:
            # Without a Leave, an exit code after connecting is a hard exit, which is as a kill.
            # So is a signal that ends a drained rank, as whoever sent it SIGTERM soon does.
            has_finished = process.has_left and not process.drained_in
            crashed = has_finished or (code > 0 and not process.connected)
            if process.failure is None:
                actions += self._fail(member, process, cause, crashed)
            assert process.failure is not None
            process.failure.code = code
        elif process.failure is not None:
            self.failures.remove(process.failure)
        elif process.connected and not process.dismissed:
            session.last_used_view = max(session.last_used_view, session.membership.view.number)
        for other in self._sessions.values():
            actions += other.membership.remove(member, cause)
        return actions + self._replace() + self._release_newcomers(code == 0)

    def _member(self, rank: int) -> Member:
        return Member(rank, self.attempt.incarnation + self._restarts_used[rank])

    def _open_session(self, number: int, founders: list[Member]) -> Session:
        self._sessions[number] = Session(Membership(number, founders, self.nodes, self.floor))
        return self._sessions[number]

    def _newest_session(self) -> Session:
        return self._sessions[max(self._sessions)]

    def _session_to_join(self, process: _Process) -> Session:
        if not process.has_left:
            return process.session
        number = process.session.membership.session + 1
        if number not in self._sessions:
            # A newcomer that still waits to get into the last session will never reach this one.
            founders = [
                member
                for member, other in self._processes.items()
                if other.has_left or member in other.session.membership.view.members
            ]
            self._open_session(number, founders)
        return self._sessions[number]

    def _forget_finished_sessions(self) -> None:
        oldest = min(process.session.membership.session for process in self._processes.values())
        self._sessions = {n: session for n, session in self._sessions.items() if n >= oldest}

    def _leave(self, member: Member, process: _Process, leave: messages.Leave) -> list[Action]:
        session, actions = process.session, []
        cause = LEFT if leave.error is None else f"failed with {leave.error}"
        if leave.error is None:
            session.last_used_view = max(session.last_used_view, leave.last_used_view)
            if session.membership.is_draining(member):
                process.drained_in = session.membership.view.number
        else:
            interrupted = self.nodes[member.rank] in self._closed_nodes
            actions = self._fail(member, process, cause, crashed=not interrupted)
            if process.failure and self._restarts_used[member.rank] >= self.restarts > 0:
                process.failure.traceback = leave.traceback
        process.connected, process.has_left = False, True
        actions += session.membership.leave(member, cause, leave.view, leave.progress)
        return actions + self._replace() + self._release_newcomers(leave.error is None)

    def _fail(self, member: Member, process: _Process, cause: str, crashed: bool) -> list[Action]:
        current = process.session.membership.view
        view = current.number if member in current.members else process.drained_in
        process.failure = Failure(member, cause, process.session, view, crashed)
        process.failure.replaceable = not process.has_left
        self.failures = [*without_old_ones(self.failures), process.failure]
        return [] if self.stopping else [Say(f"rank {member.rank} {cause}", is_warning=True)]

    def _replace(self) -> list[Action]:
        actions: list[Action] = []
        for failure in self.failures:
            session, rank = failure.session, failure.member.rank
            due = failure.replaceable and failure.code is not None and session.stateful
            # Starting a process takes time and a core, and the survivors' recovery comes first.
            membership = session.membership
            if not due or self.stopping or membership.is_changing or not membership.remaining:
                continue
            failure.replaceable = False
            if self.nodes[rank] in self._closed_nodes:
                continue
            if self._restarts_used[rank] >= self.restarts:
                notice = f"rank {rank} is not replaced: --restarts is {self.restarts}"
                actions.append(Say(notice, is_warning=True))
                continue
            self._restarts_used[rank] += 1
            failure.replaced = True
            member = self._member(rank)
            self._processes[member] = _Process(session, is_newcomer=True)
            count = f"{self._restarts_used[rank]} of {self.restarts}"
            actions += [Spawn(member), Say(f"replacing rank {rank} (restart {count})")]
            actions += membership.expect([member])
        return actions

    def _release_newcomers(self, ended_well: bool) -> list[Action]:
        """Once a session's last member has gone, nobody is left to admit a newcomer."""
        over = {n for n, session in self._sessions.items() if not session.membership.remaining}
        actions: list[Action] = []
        unused: list[int] = []
        for member, process in self._processes.items() if over else ():
            waits = process.is_newcomer and not process.has_left
            if waits and process.session.membership.session in over:
                process.is_newcomer = False
                if process.connected and not ended_well:
                    actions.append(Send(member, NoHolder()))
                else:
                    process.dismissed = True
                    actions.append(Kill(member))
                    if not self._restarts_used[member.rank] and process.condemned_for is None:
                        unused.append(member.rank)
        if unused and not self.stopping:
            notice = (
                f"stopping {name_ranks(unused)}, which came late: the job ended before a "
                "sync(state) let newcomers in. Use --start-ranks to have it wait for all nodes"
            )
            actions.insert(0, Say(notice))
        return actions

    def _severed(
        self, member: Member, membership: Membership, news: messages.Severed
    ) -> list[Action]:
        peers = [each for each in membership.remaining if each.rank == news.peer]
        if news.view != membership.view.number or membership.is_changing or not peers:
            return []
        if self._processes[peers[0]].condemned_for is not None:
            return []
        if news.retries >= MAX_RETRIES:
            cause = f"was removed because its link to rank {member.rank} kept breaking"
            return self.condemn(peers[0], f"{cause} in {news.operation}")
        notice = (
            f"the link between {name_ranks(sorted([member.rank, news.peer]))} broke; "
            f"{news.operation} starts again (retry {news.retries + 1} of {MAX_RETRIES})"
        )
        return [Say(notice, is_warning=True), *membership.renew(news.view)]

    def _wedged(
        self, member: Member, membership: Membership, news: messages.Wedged
    ) -> list[Action]:
        """One at a time: ranks wedge together, and the others may come free once it is gone."""
        is_current = (news.view, news.is_halted) == (membership.view.number, membership.is_changing)
        if not is_current or any(each.condemned_for for each in self._processes.values()):
            return []
        return self.condemn(member, f"was removed because {news.cause}")

    def _stalled(self, waiter: Member, session: Session, stall: messages.Stalled) -> list[Action]:
        membership = session.membership
        if waiter not in membership.view.members:
            kind = "replacement of" if self._restarts_used[waiter.rank] else "newcomer"
            notice = f"the {kind} rank {waiter.rank} has waited {stall.seconds:g} s"
            return (
                [] if stall.overdue else [Say(f"{notice} for the others to call {stall.operation}")]
            )
        # A change ends every wait for peers, and the one to blame may be gone already.
        if stall.view != membership.view.number or (stall.absent and membership.is_changing):
            return []
        absent: Sequence[Member] = membership.unreported
        if stall.absent:
            named = [member for member in membership.remaining if member.rank in stall.absent]
            absent = session.stalls.blame(waiter, stall, named)
        if stall.overdue:
            cause = f"was removed for keeping {stall.operation} waiting {stall.seconds:g} s"
            cause += " (op_timeout)"
            return [action for member in absent for action in self.condemn(member, cause)]
        if not absent or not session.stalls.is_news(stall):
            return []
        who = name_ranks(member.rank for member in absent)
        return [Say(f"{stall.operation} has waited {stall.seconds:g} s for {who}", is_warning=True)]
