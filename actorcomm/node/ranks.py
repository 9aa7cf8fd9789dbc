"""A node's own ranks: their processes, from start to end, and the services that they use."""

import asyncio
import secrets
import signal
import socket
from collections.abc import Callable

from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.secret import Keys
from actorcomm.node.console import Console
from actorcomm.node.control_links import ControlLinks
from actorcomm.node.fuse import Spawn
from actorcomm.node.options import NodeOptions
from actorcomm.node.patchbay import Patchbay
from actorcomm.node.process import Process, Starter
from actorcomm.node.tally import Tally
from actorcomm.node.torchrun import torchrun_variables
from actorcomm.node.trace_desk import TraceDesk
from actorcomm.protocol import actions, events, messages, orders
from actorcomm.protocol.failures import describe_exit
from actorcomm.protocol.joining import Address
from actorcomm.protocol.messages import Member
from actorcomm.transports.broker import Broker

HEAD_START_S = 0.1
LINGERING_S = 10.0
FREEING_LIMIT_S, FREEING_POLL_S = 30.0, 0.005  # for the kernel to clear a killed rank away
CANNOT_EXECUTE = 126


class Ranks:
    """Decides nothing: it reports events, and carries out orders.

    Any thread may call `report`. `spawn` runs a task that ends with the job.
    """

    def __init__(
        self,
        options: NodeOptions,
        job: str,
        keys: Keys,
        payload_listener: socket.socket,
        host: str,
        start: Starter,
        console: Console,
        traces: TraceDesk,
        tally: Tally,
        report: Callable[[events.Event], None],
        spawn: Spawn,
    ) -> None:
        self._options, self._job, self._keys, self._console = options, job, keys, console
        self._traces, self._tally = traces, tally
        self._host, self._start, self._report, self._run = host, start, report, spawn
        # It names the broker's socket, so nodes that share a host cannot use the job's.
        self._id = secrets.token_hex(12)
        self._broker = Broker(self._id, keys.broker_token)
        self._patchbay = Patchbay(keys, job, self._broker, payload_listener, options.terms.tls)
        self._processes: dict[Member, Process] = {}
        self._held_back: dict[Member, Callable[[], None]] = {}  # replacements, and their starts
        self._dead: list[Process] = []  # but perhaps not gone
        self._lineup: orders.Lineup | None = None
        self._addresses: dict[int, Address] = {}
        self._stopped_by: int | None = None
        self._dismissed: set[Member] = set()  # How they end is no failure of theirs.
        self._changed = asyncio.Event()
        self._links = ControlLinks(
            self._id, keys, options.ranks, self._processes, traces, report, spawn
        )
        self.roster = self._links.roster

    def obey(self, order: orders.Order) -> None:
        if isinstance(order, actions.Kill | actions.Terminate):
            self._start_held_back(order.member)
        match order:
            case orders.Deliver(members, message):
                for member in members:
                    self._links.send(member, message)
            case orders.Ruling():
                self.roster.settle(order)
            case orders.Accept(call):
                self._links.accept(call)
            case orders.Reject(call, reason):
                self._links.reject(call, reason)
            case orders.Directory(own_node, addresses):
                self._addresses = dict(addresses)
                self._patchbay.set_directory(own_node, self._addresses)
            case orders.Lineup():
                if self._lineup is not None and self._lineup.attempt != order.attempt:
                    self.roster.entries.clear()  # The ranks may have other numbers now.
                self._lineup = order
            case orders.Signal(number):
                self._stop(number)
            case actions.Spawn(member):
                self._spawn(member)
            case actions.Kill(member) if member in self._processes:
                self._processes[member].signal_group(signal.SIGKILL)
            case actions.Terminate(member, is_exiting) if member in self._processes:
                if not is_exiting:
                    self._dismissed.add(member)
                    self._processes[member].signal_group(signal.SIGTERM)
                self._run(_kill_after(self._options.grace, self._processes[member]))
            case actions.Retire(session, view):
                self._broker.retire(session, view)

    def forget(self, member: Member, code: int) -> None:
        """Its process has exited."""
        self.roster.note_exit(member, code)
        if code and self._stopped_by is None and member not in self._dismissed:
            self._tally.note_failure(member.rank)
        self._dismissed.discard(member)
        self._links.forget(member)
        if (process := self._processes.pop(member, None)) is not None and code:
            self._dead = [each for each in [*self._dead, process] if not each.is_gone]
            self._traces.tracer.mark(
                member, process.pid, f"rank {member.rank} {describe_exit(code)}"
            )
        self._changed.set()
        if code and self._options.command and not self._options.terms.restart_all:
            self._run(self._report_lingering())

    def cut_off(self, news: messages.CutOff) -> None:
        """Their operations raise. Those that have not ended after the grace are killed."""
        self._start_held_back(*self._held_back)
        self._links.cut_off(news)
        for process in self._processes.values():
            self._run(_kill_after(self._options.grace, process))

    async def until_none_is_left(self) -> None:
        while self._processes:
            self._changed.clear()
            await self._changed.wait()

    async def until_dead_are_gone(self) -> None:
        for _ in range(round(FREEING_LIMIT_S / FREEING_POLL_S)):
            if all(process.is_gone for process in self._dead):
                return
            await asyncio.sleep(FREEING_POLL_S)
        stuck, self._dead = [process.pid for process in self._dead if not process.is_gone], []
        for pid in stuck:
            self._console.warn(
                f"process {pid} is still there {FREEING_LIMIT_S:g} s after SIGKILL, and may hold "
                "memory or a GPU; look for a hung disk or driver"
            )

    def close(self) -> None:
        self._held_back.clear()
        self._signal_all(signal.SIGKILL)
        self._links.close()
        self._patchbay.close()
        self._broker.close()

    def _spawn(self, member: Member) -> None:
        def exited(code: int) -> None:
            self._report(events.Exited(member, code))

        if self._stopped_by is not None:  # The order crossed the news of the signal.
            exited(-self._stopped_by)
            return
        lineup = self._lineup
        assert lineup is not None
        local_rank, master = member.rank - lineup.first_rank, self._addresses[lineup.master_node]
        device = self._options.devices[local_rank] if self._options.devices else None
        endpoint, secret = self._links.endpoint, self._keys.secret
        ticket = Ticket(endpoint, self._id, member, secret, local_rank, device, self._host)
        variables = torchrun_variables(lineup, member.rank, master.host, self._job)

        def start() -> None:
            self._tally.note_start(member.rank, local_rank)
            try:
                self._processes[member] = self._start(ticket, variables, exited)
            except OSError as error:
                self._console.warn(f"cannot start rank {member.rank}: {error}")
                exited(CANNOT_EXECUTE)
            else:
                self.roster.note_start(member, self._processes[member].pid)

        if member.incarnation > lineup.attempt.incarnation:
            self._held_back[member] = start
            self._run(self._start_later(member))
        else:
            start()

    async def _start_later(self, member: Member) -> None:
        """The survivors' recovery gets the cores first, and the dead give up their memory."""
        await asyncio.sleep(HEAD_START_S)
        await self.until_dead_are_gone()
        self._start_held_back(member)

    def _start_held_back(self, *members: Member) -> None:
        """One that is to be stopped starts too, so that it ends as any other rank does."""
        for member in members:
            if (start := self._held_back.pop(member, None)) is not None:
                start()

    async def _report_lingering(self) -> None:
        await asyncio.sleep(LINGERING_S)
        self._report(events.Lingering())

    def _stop(self, number: int) -> None:
        """A signal that reaches all nodes comes as an order too, and must count once."""
        if self._stopped_by is not None:
            if number == signal.SIGKILL:
                self._signal_all(number)
            return
        self._stopped_by = number
        self._start_held_back(*self._held_back)
        for member, process in self._processes.items():
            drains = self._drains(member)
            if drains:
                self._links.send(member, messages.Drain(is_sigterm=True))
            else:
                process.signal_group(number)
            self._run(self._limit_stop(member, process, drains))

    def _drains(self, member: Member) -> bool:
        return self._stopped_by == signal.SIGTERM and self.roster.can_drain(member)

    async def _limit_stop(self, member: Member, process: Process, drains: bool) -> None:
        seconds, waited = self._options.drain_grace, 0.0
        if not drains:
            waited = self._options.grace
            await asyncio.sleep(waited)
            if not self._drains(member):  # Word of its first sync may have crossed the signal.
                process.signal_group(signal.SIGKILL)
                return
        await asyncio.sleep((seconds - waited) / 2)
        self._links.send(member, messages.Hurry())
        await asyncio.sleep((seconds - waited) / 2)
        if member in self._processes:
            self._console.warn(
                f"killing rank {member.rank}, which has not ended {seconds:g} s after SIGTERM; "
                "raise --shutdown to give it longer to drain"
            )
        process.signal_group(signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            process.signal_group(number)


async def _kill_after(seconds: float, process: Process) -> None:
    await asyncio.sleep(seconds)
    process.signal_group(signal.SIGKILL)
