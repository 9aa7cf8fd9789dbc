"""The nodes of a job: who is in it, when it starts and ends, and which node does what."""

import signal
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import groupby

from actorcomm.errors import count_of, name_ranks
from actorcomm.protocol import events
from actorcomm.protocol.actions import Action, Kill, Say, Send, Spawn, Terminate
from actorcomm.protocol.failures import last_words, name_signal
from actorcomm.protocol.job import Job
from actorcomm.protocol.joining import FOUNDER, NodeTerms
from actorcomm.protocol.messages import DEFAULT_FAILURE_TIMEOUT_S
from actorcomm.protocol.orders import (
    FAILED,
    REFUSED,
    Accept,
    Attempt,
    Deliver,
    Directory,
    End,
    Lineup,
    Order,
    Reject,
    Ruling,
    Signal,
)

# With these, a view and a directory each fit in one control message.
MAX_RANKS = 8192
MAX_NODES = 1024
SHORTEST_NODE_TIMEOUT_S = 1.0


class Coordinator:
    """A deterministic state machine: copies that apply the same events give the same orders.

    Every node has a copy, in a job on one host too.
    """

    def __init__(self, terms: NodeTerms, start_ranks: int, restarts: int, floor: int = 0) -> None:
        """The job starts with `start_ranks`, and waits whenever it has fewer than `floor`."""
        self.terms, self._start_ranks, self._restarts = terms, start_ranks, restarts
        self._floor = floor
        self.next_node = FOUNDER
        self.job: Job | None = None  # until enough ranks have gathered
        self._nodes: dict[int, events.Joining] = {}  # those that take orders
        self._directory: dict[int, events.Joining] = {}  # and those that a view may name
        self._leaving: dict[int, int] = {}  # the signal that each got
        self._stopped_by: int | None = None
        self._interrupted: set[int] = set()
        self._failure_timeout: float | None = None  # the longest of any rank
        self._is_fragile = False
        self._attempt = Attempt()
        self._restarts_used = 0  # of all ranks together, after a failure
        self._is_growing = False  # All ranks are to start again, with those of a new node.
        self._has_advised = False
        self._outbox: dict[int, list[Order | Send]] = {}

    @property
    def nodes(self) -> Collection[int]:
        """Those that take orders. There are none once the job has ended."""
        return self._nodes.keys()

    @property
    def node_timeout(self) -> float:
        chosen = self.terms.node_timeout or self._failure_timeout or DEFAULT_FAILURE_TIMEOUT_S
        return max(chosen, SHORTEST_NODE_TIMEOUT_S)

    @property
    def is_gathering(self) -> bool:
        """Whether it waits for more ranks, to start or to go on."""
        return self.job is None or self.job.is_waiting

    @property
    def needs_nodes(self) -> bool:
        """Whether replacements alone cannot end that wait."""
        return self.job is None or self.job.process_count < self._floor

    def objection(self, joining: events.Joining) -> str | None:
        """Why this node may not join, if there is a reason."""
        here, there = joining.terms, self.terms
        if here.tls != there.tls:
            has, lacks = ("joining node", "job") if here.tls else ("job", "joining node")
            return f"the {has} has --tls and the {lacks} does not; give it to all nodes or none"
        if here.arbiter != there.arbiter:
            has, lacks = ("joining node", "job") if here.arbiter else ("job", "joining node")
            return f"the {has} uses etcd and the {lacks} does not; give all nodes the same --join"
        if here.restart_all != there.restart_all:
            has, lacks = ("joining node", "job") if here.restart_all else ("job", "joining node")
            return (
                f"the {has} has --restart-all and the {lacks} does not; "
                "give it to all nodes or none"
            )
        if here.node_timeout != there.node_timeout:
            given = [
                f"{t:g}" if (t := each.node_timeout) else "not given" for each in (here, there)
            ]
            return (
                f"--node-timeout is {given[0]} on the joining node but {given[1]} in the job; "
                "give all nodes the same"
            )
        if (self.next_node != FOUNDER and not self._nodes) or self._stopped_by is not None:
            return "the job is ending; start a new one"
        if joining.first_rank is not None and self.job is not None:
            return "its ranks are another launcher's, and cannot start again"
        if joining.ranks and (job := self.job) is not None and not job.stopping:
            if not job.can_admit:
                return (
                    "the job's ranks have left connect(), so none could admit more; start a new job"
                )
            if self._changes_by_restart(job) and job.process_count < job.size:
                return "some of the job's ranks have come to their end; start a new job"
        if len(self._nodes) >= MAX_NODES or self._size + joining.ranks > MAX_RANKS:
            return (
                f"a job has at most {MAX_NODES} nodes and {MAX_RANKS} ranks, counting ranks that "
                "have gone; start fewer, or start a new job from a checkpoint"
            )
        return None

    def apply(self, node: int, event: events.Event) -> dict[int, list[Order]]:
        """The orders for each node. A `Joining` must come as `next_node`."""
        if isinstance(event, events.Joining) and node == self.next_node:
            self._join(node, event)
        elif node in self._nodes:
            self._react(node, event)
        self._abandon_if_due()
        self._dismiss_finished_nodes()
        outbox, self._outbox = self._outbox, {}
        return {node: _bundle(orders) for node, orders in outbox.items()}

    @property
    def _size(self) -> int:
        return self.job.size if self.job else sum(node.ranks for node in self._nodes.values())

    @property
    def _start_flag(self) -> str:
        return "--min-ranks" if self._floor == self._start_ranks else "--start-ranks"

    def _react(self, node: int, event: events.Event) -> None:
        job = self.job
        match event:
            case events.Interrupted(number):
                self._interrupt(node, number)
            case events.Lost():
                self._lose(node)
            case events.GaveUp(seconds) if job is None:
                why = (
                    f"only {self._size} of {self._start_ranks} ranks came in {seconds:g} s; start "
                    f"the other nodes, lower {self._start_flag}, or raise --join-timeout"
                )
                self._end(End(FAILED, (why,)))
            case events.GaveUp(seconds) if job is not None and job.is_waiting:
                self._give_up_waiting(job, seconds)
            case events.Calling(call, member, terms, failure_timeout) if job is not None:
                self._failure_timeout = max(failure_timeout, self._failure_timeout or 0)
                if (objection := job.objection(member, terms)) is not None:
                    self._tell(node, Reject(call, objection))
                else:
                    self._tell(node, Accept(call))
                    self._route(job, job.connect(member, terms))
            case events.Heard(member, message) if job is not None:
                self._route(job, job.receive(member, message))
                if node in self._leaving and job.has_drained:  # That is no success elsewhere.
                    self._stopped_by = self._stopped_by or self._leaving[node]
            case events.Silent(member, seconds) if job is not None:
                cause = f"was removed for giving no sign of life for {seconds:g} s"
                self._route(job, job.condemn(member, f"{cause} (failure_timeout)"))
            case events.Recall(call, member) if job is not None:
                objection = job.why_irreplaceable(member)
                self._tell(node, Ruling(call, objection))
                if objection is None:
                    self._route(job, job.condemn(member, "was killed by `actorcomm restart`"))
            case events.Exited(member, code) if job is not None:
                self._route(job, job.exited(member, code))
            case events.Lingering() if job is not None:
                self._advise_restarting_all(job)

    def _advise_restarting_all(self, job: Job) -> None:
        """torch would let the others wait for as long as its timeout."""
        if job.is_unconnected and not (job.stopping or self._has_advised):
            self._has_advised = True
            advice = (
                "the other ranks have not called connect(), and may be waiting for the failed one. "
                "For a script that was written for torchrun, add --restart-all, or "
                "in Python restart_all=True"
            )
            self._tell_all(Say(advice, is_warning=True))

    def _join(self, node: int, joining: events.Joining) -> None:
        objection = self.objection(joining)
        self.next_node += 1
        if objection is not None:  # It has come up since the node was let in.
            self._tell(node, End(REFUSED, (f"the job refused this node: {objection}",)))
            return
        self._is_fragile |= joining.fragile
        self._nodes[node] = self._directory[node] = joining
        if node != FOUNDER:
            count = count_of(joining.ranks, "rank")
            self._tell_all(Say(f"{self._name(node)} joined with {count}"))
        if (job := self.job) is None:
            self._start_if_enough()
            return
        self._publish_directory()
        if not joining.ranks:
            return
        if self._changes_by_restart(job):
            self._is_growing = True
            return
        first, spawns = job.size, job.add_ranks(node, joining.ranks)
        who = name_ranks(range(first, job.size))
        self._tell_all(Say(f"the job is running, so {who} will come in at a sync(state)"))
        self._publish_lineup(job)
        self._route(job, spawns)

    def _changes_by_restart(self, job: Job) -> bool:
        return self.terms.restart_all and (job.stopping or not job.heals_in_place)

    def _start_if_enough(self) -> None:
        if self._size < self._start_ranks:
            self._say_who_is_missing()
            return
        nodes = sorted(self._nodes.items(), key=lambda item: item[1].first_rank or 0)
        places = [number for number, each in nodes for _ in range(each.ranks)]
        self.job = Job(len(places), self._restarts, places, self._floor, self._attempt)
        self._publish_directory()
        self._publish_lineup(self.job)
        self._route(self.job, self.job.start())

    def _abandon_if_due(self) -> None:
        job = self.job
        if not self.terms.restart_all or job is None or job.stopping:
            return
        if job.is_beyond_healing or self._is_growing:
            if not job.ended:
                why = "" if job.is_beyond_healing else ", to start them again with the new node's"
                self._tell_all(Say(f"stopping all ranks{why}"))
            self._route(job, job.abandon())

    def _start_again(self, job: Job) -> bool:
        """False if the job is over."""
        if job.exit_code:
            if self._restarts_used >= self._restarts:
                notice = f"the ranks do not start again: --restarts is {self._restarts}"
                self._tell_all(Say(notice, is_warning=True))
                return False
            self._restarts_used += 1
            count = f"{self._restarts_used} of {self._restarts}"
            self._tell_all(Say(f"starting all ranks again (restart {count})"))
        elif not self._is_growing:
            return False
        self.job, self._attempt, self._is_growing = None, job.next_attempt, False
        self._start_ranks = self._floor or self._start_ranks
        self._directory = dict(self._nodes)
        self._start_if_enough()
        return True

    def _is_last(self, node: int) -> bool:
        """Whether the job has no future without this node."""
        others = [each for each in self._nodes if each != node and each not in self._leaving]
        if self.job is None or self._is_fragile:
            return self._is_fragile or not others
        if self._changes_by_restart(self.job):
            return not any(self._nodes[each].ranks for each in others)
        return not any(map(self.job.has_processes_on, others))

    def _lose(self, node: int) -> None:
        notice = (
            f"{self._name(node)} is lost: it has ended, or was silent for {self.node_timeout:g} s"
        )
        self._remove(node)
        self._tell_all(Say(notice, is_warning=True))
        if self.job is None:
            self._say_who_is_missing()
        else:
            self._route(self.job, self.job.lose_node(node))

    def _interrupt(self, node: int, number: int) -> None:
        """Only a node's own second signal kills, since one signal often reaches all nodes."""
        job, is_second = self.job, node in self._interrupted
        self._interrupted.add(node)
        if self._is_last(node):
            self._stopped_by = self._stopped_by or number
            if job is not None:
                job.stopping = True
                self._tell_all(Signal(int(signal.SIGKILL) if is_second else number))
        elif node not in self._leaving:
            self._leaving[node] = number
            self._tell_all(Say(f"{self._name(node)} got {name_signal(number)}, and leaves"))
            if job is not None:
                job.close_node(node)

    def _give_up_waiting(self, job: Job, seconds: float) -> None:
        has_failed = not all(failure.replaced for failure in job.failures)
        if seconds:
            why = f"none came in {seconds:g} s; raise --join-timeout"
        elif has_failed:
            why = "none can be replaced; raise --restarts"
        else:
            why = "one that drains or leaves is not replaced; let nodes join with --listen"
        why = f"the job has fewer than {self._floor} ranks, and {why} or lower --min-ranks"
        self._end(End(FAILED, (*(last_words(job.failures) if has_failed else ()), why)))

    def _dismiss_finished_nodes(self) -> None:
        job = self.job
        if self._stopped_by is not None and (job is None or job.ended):
            why = f"the job was stopped by {name_signal(self._stopped_by)}"
            self._end(End(128 + self._stopped_by, (why,)))
        for node, number in list(self._leaving.items()):
            if job is None or not job.has_processes_on(node):
                why = f"this node was stopped by {name_signal(number)}, and has left the job"
                self._tell(node, End(128 + number, (why,)))
                self._remove(node)
                if job is None:
                    self._say_who_is_missing()
        if job is not None and job.ended:
            if not (self.terms.restart_all and self._nodes and self._start_again(job)):
                self._end(End(job.exit_code, last_words(job.failures) if job.exit_code else ()))
        elif job is not None and self._is_fragile and any(each.code for each in job.failures):
            self._end(End(FAILED, last_words(job.failures)))
        elif job is not None:
            # A launcher may kill what outlives its ranks, which must not cost the rest a quorum.
            for node, joining in list(self._nodes.items()):
                if joining.first_rank is not None and not job.has_processes_on(node):
                    self._tell(node, End(0))
                    self._remove(node)

    def _remove(self, node: int) -> None:
        self._leaving.pop(node, None)
        self._interrupted.discard(node)
        if not self._nodes.pop(node).ranks or self.job is None:
            del self._directory[node]

    def _end(self, end: End) -> None:
        self._tell_all(end)
        self._nodes.clear()
        self._leaving.clear()

    def _route(self, job: Job, actions: Iterable[Action]) -> None:
        for action in actions:
            if not isinstance(action, Send | Spawn | Kill | Terminate):
                self._tell_all(action)
            elif (node := job.nodes[action.member.rank]) in self._nodes:
                self._tell(node, action)

    def _tell(self, node: int, order: Order | Send) -> None:
        self._outbox.setdefault(node, []).append(order)

    def _tell_all(self, order: Order) -> None:
        for node in self._nodes:
            self._tell(node, order)

    def _publish_directory(self) -> None:
        addresses = tuple((node, joining.address) for node, joining in self._directory.items())
        for node in self._nodes:
            self._tell(node, Directory(node, addresses))

    def _publish_lineup(self, job: Job) -> None:
        sizes, master, first = Counter(job.nodes), job.nodes[0], 0
        port = self._directory[master].master_port
        restarts = self._restarts if self.terms.restart_all else 0
        for index, (node, size) in enumerate(sizes.items()):
            if node in self._nodes:
                place = job.size, first, size, index, len(sizes)
                self._tell(node, Lineup(job.attempt, *place, master, port, restarts))
            first += size

    def _say_who_is_missing(self) -> None:
        count = f"{self._size} of {self._start_ranks} ranks ({self._start_flag})"
        self._tell_all(Say(f"waiting for more nodes: the job has {count}"))

    def _name(self, node: int) -> str:
        host = self._nodes[node].address.host
        return f"node {node} at {host}" if host else f"node {node} on the founder's host"


def _bundle(orders: list[Order | Send]) -> list[Order]:
    bundled: list[Order] = []
    for message, run in groupby(orders, lambda o: o.message if isinstance(o, Send) else None):
        if message is None:
            bundled += (order for order in run if not isinstance(order, Send))
        else:
            members = tuple(order.member for order in run if isinstance(order, Send))
            bundled.append(Deliver(members, message))
    return bundled
