"""A node as the child of a Python program."""

import contextlib
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec

from actorcomm.cluster.listeners import address_of, listen_for_nodes
from actorcomm.node.log_lines import STDERR, STDOUT
from actorcomm.node.options import DEFAULT_GRACE_S
from actorcomm.protocol.failures import describe_exit
from actorcomm.protocol.joining import Address
from actorcomm.spawning.command import command_for
from actorcomm.spawning.papers import Charter, Exit, Handoff, Phase, Verdict, new_file, read_exits

READ_BYTES = 1 << 20
POLL_S = 0.1
STOP_S = DEFAULT_GRACE_S + 5.0  # The node kills its ranks before this, unless it is stuck.


class Output(NamedTuple):
    stream: int  # STDOUT or STDERR
    lines: bytes


class Report(NamedTuple):
    verdict: Verdict
    exits: list[Exit]


class ChildNode:
    """It dies with the thread that made it. With a `host`, other nodes can join at `address`.

    It writes straight to those streams that it `inherits`, and the others must be `read`.
    """

    def __init__(
        self,
        charter: Charter,
        task: bytes,
        variables: Mapping[str, str],
        host: str | None = None,
        inherits: Collection[int] = (),
    ) -> None:
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as lent:
            self._exits, self._phase, self._verdict = (
                stack.enter_context(new_file()) for _ in range(3)
            )
            task_file = lent.enter_context(new_file())
            task_file.write(task)
            task_file.flush()
            files = [each.fileno() for each in (task_file, self._exits, self._phase, self._verdict)]
            gate = None
            if host is not None:
                listener = lent.enter_context(listen_for_nodes(Address(host, 0), None, print))
                gate, self.address = listener.fileno(), address_of(listener)
            handoff = Handoff(charter, os.getpid(), files[0], files[1], files[2], files[3], gate)
            # Ranks must find the modules that this process does, which may include actorcomm.
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            self._process = subprocess.Popen(
                [*command_for("node_main"), msgspec.json.encode(handoff)],
                bufsize=0,
                env={**os.environ, "PYTHONPATH": path, **variables},
                stdin=subprocess.PIPE,
                stdout=None if STDOUT in inherits else subprocess.PIPE,
                stderr=None if STDERR in inherits else subprocess.PIPE,
                pass_fds=files if gate is None else [*files, gate],
            )
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self._pipes = stack.enter_context(selectors.PollSelector())
            for stream, pipe in ((STDOUT, self._process.stdout), (STDERR, self._process.stderr)):
                if pipe is not None:
                    self._pipes.register(pipe, selectors.EVENT_READ, stream)
            self._unfinished = {STDOUT: b"", STDERR: b""}
            self._kill_at: float | None = None
            self.has_ended = False  # and all of its output has been read
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Kills it if it still runs, and then the kernel kills its ranks."""
        self._stack.close()

    @property
    def phase(self) -> Phase:
        return Phase(int.from_bytes(os.pread(self._phase.fileno(), 1, 0)))

    def stop(self) -> None:
        """As Ctrl-C does. Go on reading until it `has_ended`."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + STOP_S
            assert self._process.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")

    def read(self, timeout: float = POLL_S) -> list[Output]:
        """Whole lines, so that those of several nodes can be shown together."""
        if self._kill_at is not None and time.monotonic() > self._kill_at:
            self._process.kill()
        if not self._pipes.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
                self.has_ended = True
            return []
        has_exited = self._process.poll() is not None
        ready = self._pipes.select(0 if has_exited else timeout)
        self.has_ended = has_exited and not ready  # A fork of ours may hold the pipes open.
        outputs = []
        for key, _ in ready:
            if not (chunk := os.read(key.fd, READ_BYTES)):
                self._pipes.unregister(key.fd)
            lines, end, rest = (self._unfinished[key.data] + chunk).rpartition(b"\n")
            self._unfinished[key.data] = rest
            if end:
                outputs.append(Output(key.data, lines + end))
        return outputs

    def report(self) -> Report:
        """Once it `has_ended`."""
        self._verdict.seek(0)
        try:
            verdict = msgspec.msgpack.decode(self._verdict.read(), type=Verdict)
        except msgspec.DecodeError:
            code = self._process.returncode
            verdict = Verdict(code or 1, (f"the node {describe_exit(code)}",))
        return Report(verdict, list(read_exits(self._exits)))


def terminals() -> list[int]:
    """The streams that a node may inherit, and so draw progress bars on."""
    pairs = {STDOUT: (sys.stdout, sys.__stdout__), STDERR: (sys.stderr, sys.__stderr__)}
    return [stream for stream, (now, first) in pairs.items() if now is first and os.isatty(stream)]


def show(outputs: Iterable[Output]) -> None:
    """Through Python's streams, which a notebook has replaced with its own."""
    for stream, lines in outputs:
        if (file := sys.stdout if stream == STDOUT else sys.stderr) is not None:
            encoding = getattr(file, "encoding", None) or "utf-8"
            text = lines.decode(errors="replace").encode(encoding, "backslashreplace")
            with contextlib.suppress(OSError):  # Whoever read our output has gone.
                file.write(text.decode(encoding))
                file.flush()
