"""One rank's process, and everything that it starts."""

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from actorcomm.cluster.environment import LODGING_VARIABLE, Ticket
from actorcomm.cluster.log_pipe import LOG_PIPE_VARIABLE, describe_pipe
from actorcomm.node.console import Console, start_thread
from actorcomm.node.demise import await_kill
from actorcomm.node.log_lines import STDERR, STDOUT
from actorcomm.node.options import NodeOptions
from actorcomm.protocol.messages import Member

LAST_WORDS_S = 0.2


class Process(Protocol):
    pid: int
    is_gone: bool  # Its death may be reported while the kernel still frees its memory and ports.

    def signal_group(self, number: int) -> None: ...


# Gets a ticket to its process, with more variables if it starts that one, and has any thread
# report the exit. Raises OSError.
Starter = Callable[[Ticket, Mapping[str, str], Callable[[int], None]], Process]


def spawn_rank(
    options: NodeOptions,
    console: Console,
    ticket: Ticket,
    variables: Mapping[str, str],
    on_exit: Callable[[int], None],
    descriptors: Sequence[int] = (),
) -> Process:
    threads = max(1, len(os.sched_getaffinity(0)) // options.ranks)
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(threads)}
    given = dict(os.environ)
    for name in LODGING_VARIABLE, LOG_PIPE_VARIABLE:
        given.pop(name, None)  # of another node, whose rank has started this one
    given |= {**variables, **options.env}
    environment, member = defaults | given | ticket.to_environment(), ticket.member
    with contextlib.ExitStack() as stack:
        if console.is_json:
            reading, writing = os.pipe()
            stack.callback(os.close, writing)
            console.relay_records(os.fdopen(reading, "rb"), member)
            environment[LOG_PIPE_VARIABLE] = describe_pipe(writing)
            descriptors = [*descriptors, writing]
        return RankProcess(options, environment, member, console, on_exit, descriptors)


class RankProcess:
    """Runs in a process group of its own, which dies with the rank and with the node.

    `on_exit` is called from another thread with the exit code, or minus the signal. The rank
    inherits the `descriptors`.
    """

    def __init__(
        self,
        options: NodeOptions,
        environment: Mapping[str, str],
        member: Member,
        console: Console,
        on_exit: Callable[[int], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        lifeline, self._lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                options.command,
                cwd=options.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[lifeline, *descriptors],
                start_new_session=True,
            )
            arm(lifeline, -self._process.pid)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(lifeline)
        self.pid, self.is_gone = self._process.pid, False
        self._reaping = threading.Lock()
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        console.note_start(member, self.pid)
        console.relay(self._process.stdout, STDOUT, member)
        self._last_words = console.relay(self._process.stderr, STDERR, member)
        # The next attempt starts on all nodes at once, and must find the old one's ports closed.
        start_thread(self._watch, on_exit, not options.terms.restart_all)

    def signal_group(self, number: int) -> None:
        # Until the rank is reaped, its number cannot belong to anybody else.
        with self._reaping, contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process.returncode is None:
                os.killpg(self.pid, number)

    def _watch(self, on_exit: Callable[[int], None], may_tell_early: bool) -> None:
        if may_tell_early and await_kill(self.pid):
            self.signal_group(signal.SIGKILL)
            on_exit(-signal.SIGKILL)
            self._reap()
            return
        if (code := self._reap()) > 0:
            # Its traceback should be read before the errors that it causes in others.
            self._last_words.join(LAST_WORDS_S)
        on_exit(code)

    def _reap(self) -> int:
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self.signal_group(signal.SIGKILL)
        with self._reaping:
            code = self._process.wait()
        os.close(self._lifeline)
        self.is_gone = True
        return code


def arm(lifeline: int, owner: int) -> None:
    """Have the kernel kill `owner` when the pipe's other end closes, as it does if we are killed.

    A negative one is a group. A parent-death signal would reach the rank but not its children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, owner)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
