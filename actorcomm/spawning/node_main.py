"""The process of a node that a Python program has started. It is that of `actorcomm run`.

It keeps what each rank leaves without looking inside, so it never runs the user's code.
"""

import ctypes
import dataclasses
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from actorcomm.actors import Supervisor
from actorcomm.cluster.environment import Ticket
from actorcomm.cluster.listeners import address_of
from actorcomm.cluster.secret import find_secret
from actorcomm.errors import ActorcommError
from actorcomm.node.console import Console
from actorcomm.node.job import JobRunner
from actorcomm.node.launch import (
    JOB_NAME,
    default_name,
    listen_for_commands,
    serve,
    stopping_signals,
)
from actorcomm.node.life import Setup
from actorcomm.node.options import DEFAULT_JOIN_TIMEOUT_S, NodeOptions
from actorcomm.node.process import Process, spawn_rank
from actorcomm.protocol.coordinator import Coordinator
from actorcomm.protocol.failures import Failure
from actorcomm.protocol.joining import NodeTerms
from actorcomm.protocol.orders import REFUSED
from actorcomm.spawning.command import command_for
from actorcomm.spawning.papers import Handoff, Loss, Phase, Verdict, append_exit, new_file

PR_SET_PDEATHSIG = 1
PHASE_POLL_S = 0.05
SAME_CTRL_C_S = 0.1
STDIN = 0


class QuietConsole(Console):
    def show(self, text: str, level: str, logger: str) -> None:
        pass


class Runner(JobRunner):
    """Tells its parent how the job stands, and stops when that writes to its standard input."""

    def __init__(self, handoff: Handoff, options: NodeOptions, console: Console) -> None:
        super().__init__(options, console, self._start_rank)
        self._handoff, self._appending = handoff, threading.Lock()

    def open(self, *arguments: Any) -> None:
        super().open(*arguments)
        self.loop.add_reader(STDIN, self._hear_stop)
        self._publish_phase()

    def verdict(self, code: int) -> Verdict:
        words = () if self.end is None else self.end.last_words
        if (coordinator := self._coordinator) is None:
            return Verdict(code, words)
        if (job := coordinator.job) is None:
            return Verdict(code, words, not coordinator.nodes)
        losses = tuple(map(self._as_loss, job.failures))
        return Verdict(code, words, not coordinator.nodes, losses, job.attempt.incarnation)

    def _as_loss(self, failure: Failure) -> Loss:
        is_fatal = not (failure.forgiven or self.was_cut_short)  # A signal is no rank's fault.
        terms = failure.session.terms
        shrinks = terms is not None and terms.on_failure == "shrink"
        return Loss(failure.member, failure.cause, is_fatal, failure.session.stateful or shrinks)

    @property
    def _coordinator(self) -> Coordinator | None:
        return None if self.delegate is None else self.delegate.coordinator

    def _start_rank(
        self, ticket: Ticket, variables: Mapping[str, str], on_exit: Callable[[int], None]
    ) -> Process:
        outbox = new_file()

        def keep(code: int) -> None:
            try:
                with self._appending, outbox:
                    append_exit(self._handoff.exits, ticket.member, code, outbox.fileno())
            finally:
                on_exit(code)

        files = self._handoff.task, outbox.fileno()
        command = [*self.options.command, *map(str, files)]
        options = dataclasses.replace(self.options, command=command)
        return spawn_rank(options, self._console, ticket, variables, keep, files)

    def _publish_phase(self) -> None:
        job = None if self._coordinator is None else self._coordinator.job
        if job is not None:
            phase = Phase.HEALING if job.heals_in_place else Phase.RUNNING
            os.pwrite(self._handoff.phase, bytes([phase]), 0)
        if job is None or not job.heals_in_place:
            self.loop.call_later(PHASE_POLL_S, self._publish_phase)

    def _hear_stop(self) -> None:
        """A terminal's Ctrl-C reaches this node as well as its parent, and must count once."""
        self.loop.remove_reader(STDIN)
        self.loop.call_later(SAME_CTRL_C_S, self._interrupt_once)

    def _interrupt_once(self) -> None:
        if self.stopping_with is None:
            os.kill(os.getpid(), signal.SIGINT)


def main(handoff: str) -> int:
    try:
        return _serve(msgspec.json.decode(handoff, type=Handoff))
    except KeyboardInterrupt:  # No rank runs while the loop has no handler for it.
        return 128 + signal.SIGINT


def _serve(handoff: Handoff) -> int:
    # Unlike a pipe, this is not kept open by a child that the parent has forked.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != handoff.parent:
        return 1
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT, and children inherit that.
    charter = handoff.charter
    gate = None if handoff.gate is None else socket.socket(fileno=handoff.gate)
    try:
        options = NodeOptions(
            command_for("rank_main"),
            charter.ranks,
            charter.restarts,
            listen=None if gate is None else address_of(gate),
            join=charter.join,
            min_ranks=charter.min_ranks,
            start_ranks=charter.start_ranks,
            join_timeout=charter.join_timeout or DEFAULT_JOIN_TIMEOUT_S,
            terms=NodeTerms(tls=charter.tls, restart_all=charter.restart_all),
            devices=charter.devices,
        )
        console = QuietConsole() if charter.is_quiet else Console()
        job = Runner(handoff, options, console)
        setup = Setup(
            default_name(), options, find_secret(), gate or listen_for_commands(), console
        )
        code = serve(setup, Supervisor([job.child(JOB_NAME)]), job, stopping_signals())
        verdict = job.verdict(code)
    except ActorcommError as error:
        verdict = Verdict(REFUSED, (str(error),))
    with open(handoff.verdict, "wb") as file:
        file.write(msgspec.msgpack.encode(verdict))
    return verdict.code
