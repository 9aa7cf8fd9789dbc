"""The actor that runs a node's ranks: it feeds the protocol events, and acts on its answers."""

import asyncio
import os
import secrets
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from actorcomm.actors import Actor, Reason
from actorcomm.cluster import liveness
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.secret import Keys
from actorcomm.cluster.switchboard import Switchboard
from actorcomm.node.console import Console
from actorcomm.node.patchbay import Patchbay
from actorcomm.node.process import RankProcess
from actorcomm.protocol import actions, messages
from actorcomm.protocol.job import Job
from actorcomm.protocol.messages import Member
from actorcomm.transports.broker import Broker

GRACE_S = 5.0  # between passing a signal on to the ranks and killing them
HEAD_START_S = 0.1
CANNOT_EXECUTE = 126


@dataclass(frozen=True, slots=True)
class Interrupt:
    """Pass this signal on to the ranks. A second one kills them at once."""

    number: int


@dataclass(frozen=True, slots=True)
class _Heard:
    caller: bytes
    message: messages.ToNode


@dataclass(frozen=True, slots=True)
class _Silent:
    member: Member
    seconds: float


@dataclass(frozen=True, slots=True)
class _Exited:
    member: Member
    code: int


Event = Interrupt | _Heard | _Silent | _Exited


class Ranks(Actor[Event]):
    """Stops by itself when the job has ended. It cannot be restarted, since ranks die with it."""

    def __init__(
        self,
        name: str,
        job: Job,
        command: Sequence[str],
        secret: str,
        console: Console,
        on_end: Callable[[Reason], None],
    ) -> None:
        self._on_end = on_end
        self._name, self._job, self._command, self._console = name, job, command, console
        self._keys = Keys(secret)
        self._id = secrets.token_hex(12)
        self._processes: dict[int, RankProcess] = {}  # the latest one of each rank
        self._callers: dict[Member, bytes] = {}
        self._members: dict[bytes, Member] = {}
        self._watches: dict[Member, asyncio.Task[object]] = {}

    async def on_start(self) -> None:
        self._self = self.lookup(self._name)
        self._switchboard = Switchboard(self._keys, self._job.size)
        self._broker = Broker(self._id, self._keys.broker_token)
        listener = socket.create_server(("127.0.0.1", 0))
        self._patchbay = Patchbay(self._keys, self._id, self._broker, listener, tls=False)
        self._patchbay.set_directory(0, {0: listener.getsockname()})
        self.spawn(self._listen())
        self._act(self._job.start())

    async def handle(self, event: Event) -> None:
        match event:
            case _Heard(caller, messages.Hello() as hello):
                self._greet(caller, hello)
            case _Heard(caller, message) if caller in self._members:
                member = self._members[caller]
                if isinstance(message, messages.Leave):
                    self._stop_watching(member)
                self._act(self._job.receive(member, message))
            case _Silent(member, seconds) if member in self._watches:
                cause = (
                    f"was removed for giving no sign of life for {seconds:g} s (failure_timeout)"
                )
                self._act(self._job.condemn(member, cause))
            case _Exited(member, code):
                self._stop_watching(member)
                self._hang_up(member)
                self._act(self._job.exited(member, code))
                if self._job.ended:
                    self.stop()
            case Interrupt(number):
                self._signal_all(signal.SIGKILL if self._job.stopping else number)
                self._job.stopping = True
                self.spawn(self._kill_after_grace())

    async def on_stop(self, reason: Reason) -> None:
        self._on_end(reason)
        self._signal_all(signal.SIGKILL)
        await asyncio.sleep(0)  # The cancelled watches close their sockets.
        self._switchboard.close()
        self._patchbay.close()
        self._broker.close()

    def _greet(self, caller: bytes, hello: messages.Hello) -> None:
        member = hello.member
        if hello.version != messages.PROTOCOL_VERSION:
            objection: str | None = "it runs another version of actorcomm; install the node's"
        elif hello.job != self._id:
            objection = "it belongs to another job, whose node has ended"
        else:
            objection = self._job.objection(member, hello.terms)
        if objection is not None:
            self._switchboard.send(caller, messages.Rejected(objection))
            return
        self._hang_up(member)
        self._callers[member], self._members[caller] = caller, member
        self._watches[member] = self.spawn(self._watch(hello))
        self._act(self._job.connect(member, hello.terms))

    def _act(self, todo: Sequence[actions.Action]) -> None:
        for action in todo:
            match action:
                case actions.Send(member, message) if member in self._callers:
                    self._switchboard.send(self._callers[member], message)
                case actions.Spawn(member):
                    self._spawn(member)
                case actions.Kill(member) if member.rank in self._processes:
                    self._processes[member.rank].signal_group(signal.SIGKILL)
                case actions.Say(text):
                    self._console.say(text)
                case actions.Retire(session, view):
                    self._broker.retire(session, view)

    def _spawn(self, member: Member) -> None:
        ticket = Ticket(self._switchboard.endpoint, self._id, member, self._keys.secret)
        threads = max(1, len(os.sched_getaffinity(0)) // self._job.size)
        defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)}
        environment = defaults | os.environ | ticket.to_environment()

        def exited(code: int) -> None:
            self._self.cast(_Exited(member, code))

        try:
            process = RankProcess(self._command, environment, member.rank, self._console, exited)
        except OSError as error:
            self._console.say(f"cannot start rank {member.rank}: {error}")
            exited(CANNOT_EXECUTE)
        else:
            self._processes[member.rank] = process
            if member.incarnation:
                self.spawn(_hold_back(process))

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            process.signal_group(number)

    def _hang_up(self, member: Member) -> None:
        self._members.pop(self._callers.pop(member, b""), None)

    def _stop_watching(self, member: Member) -> None:
        if (watch := self._watches.pop(member, None)) is not None:
            watch.cancel()

    async def _listen(self) -> None:
        async for caller, message in self._switchboard.messages():
            self._self.cast(_Heard(caller, message))
            await asyncio.sleep(0)  # A message that is ready at once does not yield.

    async def _watch(self, hello: messages.Hello) -> None:
        context, timeout = self._switchboard.context, hello.failure_timeout
        await liveness.until_silent(context, self._keys, hello.liveness_port, timeout)
        self._self.cast(_Silent(hello.member, timeout))

    async def _kill_after_grace(self) -> None:
        await asyncio.sleep(GRACE_S)
        self._signal_all(signal.SIGKILL)


async def _hold_back(replacement: RankProcess) -> None:
    """Leave the cores to the survivors while they fill the new view's memory."""
    replacement.signal_group(signal.SIGSTOP)
    await asyncio.sleep(HEAD_START_S)
    replacement.signal_group(signal.SIGCONT)
